"""Turning ShuffleNet's channel shuffles into convolutions.

A shuffle is exported as reshapes, a Transpose and a split. TensorRT runs a kernel for each, and has to leave
the layout of its convolutions and come back. But all they do is pick channels. A 1x1 convolution that reads
the result can pick them by its weights, and for other readers one with weights of 0 and 1 does. That
is exact, unless a channel holds an infinity, which then spreads as it would through any convolution.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from planforge.graph import edit
from planforge.graph.nodes import attribute, constant, name_of, static_shape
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
            for result, channels in picks.items():
                _read_directly(editor, source, result, channels, among)
    if shuffles:
        editor.remove_unused()
    return added


def _picked_channels(model: ir.Model, source: ir.Value, among: Collection[str]) -> dict[ir.Value, np.ndarray]:
    """For each result of a shuffle of `source`, which channels it holds. Empty if there is no shuffle."""
    shape, results = static_shape(source) or (), _shuffled(source, among)
    if len(shape) != 4 or shape[1] > _MOST_CHANNELS or not results:
        return {}
    if any(each[:1] + each[2:] != shape[:1] + shape[2:] for each in (static_shape(v) or () for v in results)):
        return {}
    # Exporters write a shuffle in many ways, so it is known by what it does to noise. One pixel of the noise
    # holds the channels' numbers.
    noise = np.random.default_rng(0).random(shape, np.float32)
    noise[0, :, 0, 0] = range(shape[1])
    alone = ir.Model(ir.convenience.extract(model.graph, [source], results), ir_version=model.ir_version)
    moved = Session(alone, optimise=False, threads=1).run({name_of(source): noise})
    picks = {value: moved[name_of(value)][0, :, 0, 0].astype(int) for value in results}
    only_picks = all(np.array_equal(moved[name_of(value)], noise[:, picks[value]]) for value in results)
    is_mixed = any((np.diff(each) != 1).any() for each in picks.values())
    return picks if only_picks and is_mixed else {}


def _shuffled(source: ir.Value, among: Collection[str]) -> list[ir.Value]:
    """What other nodes read of a transposed `source`. Nothing, unless all the nodes on the way can go."""
    nodes = list(_rearrangements(source, among))
    values = [value for node in nodes for value in node.outputs]
    readers = {reader for value in values for reader in value.consumers()}.difference(nodes)
    is_whole = not any(reader.op_type in _REARRANGING for reader in readers)
    is_inner = not any(map(ir.Value.is_graph_output, values))
    if is_whole and is_inner and any(node.op_type == "Transpose" for node in nodes):
        return [value for value in values if readers.intersection(value.consumers())]
    return []


def _rearrangements(source: ir.Value, among: Collection[str]) -> Iterator[ir.Node]:
    """The nodes whose results are made from `source` alone, by moving its values."""
    for node in source.consumers():
        may_go = node.op_type in _REARRANGING and name_of(node) in among and node.graph is source.graph
        if may_go and all(constant(each) is not None for each in node.inputs[1:] if each):
            yield node
            for value in node.outputs:
                yield from _rearrangements(value, among)


def _read_directly(
    editor: edit.Editor, source: ir.Value, result: ir.Value, picks: np.ndarray, among: Collection[str]
) -> None:
    selection = np.eye((static_shape(source) or ())[1], dtype=np.float32)[picks]
    for conv in result.consumers():
        if name_of(conv) in among and (weights := _dense_weights(conv)) is not None:
            editor.replace_constant(conv, 1, (weights @ selection)[:, :, None, None])
            conv.replace_input_with(0, source)
    if result.uses() and (last := result.producer()):
        picked = editor.op(last, "Conv", source, selection[:, :, None, None], kernel_shape=[1, 1])
        picked.type, picked.shape = result.type, result.shape
        result.replace_all_uses_with(picked)


def _dense_weights(node: ir.Node) -> np.ndarray | None:
    """The matrix of a 1x1 convolution, unless it is pruned: moving its columns would spoil a 2:4 pattern."""
    if node.op_type != "Conv" or attribute(node, "group", 1) != 1:
        return None
    weights = constant(node.inputs[1])
    if weights is None or weights.shape[2:] != (1, 1) or np.count_nonzero(weights) <= weights.size / 2:
        return None
    return weights[:, :, 0, 0]
