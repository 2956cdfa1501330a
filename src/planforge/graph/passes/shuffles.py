"""Turning ShuffleNet's channel shuffles into convolutions.

A shuffle is exported as reshapes, a Transpose and a split. TensorRT runs a kernel for each, and has to leave
the layout of its convolutions and come back. But all they do is pick channels. A 1x1 convolution that reads
the result can pick them by its weights, and for other readers one with weights of 0 and 1 does.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from planforge.graph import edit
from planforge.graph.nodes import attribute, constant, name_of, operand, static_shape
from planforge.graph.session import Session

_REARRANGING = {"Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_MOST_CHANNELS = 256
"""The multiply-adds grow with the square of this, and the copies that they replace only in proportion."""


def fold_shuffles(model: ir.Model, among: Collection[str]) -> list[ir.Node]:
    """Edit in place, and return the new nodes. Only nodes `among` these, with fixed shapes, change."""
    editor, graph = edit.Editor(model), model.graph
    shuffles = [
        (source, picks)
        for node in graph
        if node.op_type not in _REARRANGING and name_of(node) in among
        for source in node.outputs
        if (picks := _picked_channels(model, source, among))
    ]
    with editor.recording() as added:
        for source, picks in shuffles:
            for result, selection in picks.items():
                _read_directly(editor, source, result, selection, among)
    if shuffles:
        editor.remove_unused()
    return added


def _picked_channels(model: ir.Model, source: ir.Value, among: Collection[str]) -> dict[ir.Value, np.ndarray]:
    """For each result of a shuffle of `source`, its matrix of 0 and 1: [its channels, those of `source`]."""
    shape, nodes = static_shape(source) or (), _rearrangements(source, among)
    if len(shape) != 4 or shape[1] > _MOST_CHANNELS or all(node.op_type != "Transpose" for node in nodes):
        return {}
    values = [value for node in nodes for value in node.outputs]
    results = [value for value in values if not set(value.consumers()) <= set(nodes)]
    but_channels = {(*sizes[:1], *sizes[2:]) for sizes in (static_shape(value) or () for value in results)}
    if but_channels != {(shape[0], *shape[2:])} or any(map(ir.Value.is_graph_output, values)):
        return {}
    # Exporters write a shuffle in many ways, so it is known by what it does to a tensor of noise.
    noise = np.random.default_rng(0).random(shape, np.float32)
    noise[0, :, 0, 0] = -np.arange(1, shape[1] + 1)
    alone = ir.Model(ir.convenience.extract(model.graph, [source], results), ir_version=model.ir_version)
    moved = Session(alone, optimise=False, threads=1).run({name_of(source): noise})
    picks = {value: moved[name_of(value)][0, :, 0, 0, None] == noise[0, :, 0, 0] for value in results}
    is_exact = (np.array_equal(moved[name_of(value)], noise[:, picks[value].argmax(1)]) for value in results)
    return {value: each.astype(np.float32) for value, each in picks.items()} if all(is_exact) else {}


def _rearrangements(source: ir.Value, among: Collection[str]) -> list[ir.Node]:
    """The nodes whose results are made from `source` alone, by moving its values."""
    readers = (
        node
        for node in source.consumers()
        if node.op_type in _REARRANGING and name_of(node) in among and node.graph is source.graph
        if all(constant(each) is not None for each in node.inputs[1:] if each)
    )
    return [
        each
        for node in readers
        for each in (node, *(later for value in node.outputs for later in _rearrangements(value, among)))
    ]


def _read_directly(
    editor: edit.Editor, source: ir.Value, result: ir.Value, selection: np.ndarray, among: Collection[str]
) -> None:
    for conv in result.consumers():
        weights = constant(operand(conv, 1)) if conv.op_type == "Conv" and name_of(conv) in among else None
        if weights is not None and weights.shape[2:] == (1, 1) and attribute(conv, "group", 1) == 1:
            editor.replace_constant(conv, 1, (weights[:, :, 0, 0] @ selection)[:, :, None, None])
            conv.replace_input_with(0, source)
    if result.uses() and (last := result.producer()):
        picked = editor.op(last, "Conv", source, selection[:, :, None, None], kernel_shape=[1, 1])
        picked.type, picked.shape = result.type, result.shape
        result.replace_all_uses_with(picked)
