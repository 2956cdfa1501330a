"""Merging convolutions that read the same tensor and are each followed by SiLU, as in YOLOv5's C3 blocks.

TensorRT 8 merges such convolutions itself, but then runs each SiLU as a kernel of its own. One SiLU over all
their channels fuses with the convolution.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from planforge.graph import edit
from planforge.graph.nodes import attribute, constant, dimensions, name_of, operand
from planforge.runtime.builder.layers import SIDE_BY_SIDE

_VECTOR = 8  # channels in one of TensorRT's FP16 vectors. A part that starts inside one has to be copied


class _Layer(NamedTuple):
    conv: ir.Node
    product: ir.Node
    weights: np.ndarray
    bias: np.ndarray


def merge_siblings(model: ir.Model, among: Collection[str]) -> list[ir.Node]:
    """Edit in place, and return the new nodes. Only nodes `among` these merge."""
    families: dict[Hashable, list[_Layer]] = defaultdict(list)
    for node in model.graph:
        if node.op_type == "Conv" and (layer := _with_silu(node, among)):
            settings = sorted((name, str(each.value)) for name, each in node.attributes.items())
            families[node.inputs[0], layer.weights.shape[1:], *settings].append(layer)
    editor = edit.Editor(model)
    with editor.recording() as added:
        for layers in families.values():
            if len(layers) > 1:
                _merge(editor, layers)
    if added:
        editor.remove_unused()
    return added


def _with_silu(conv: ir.Node, among: Collection[str]) -> _Layer | None:
    weights, x = constant(conv.inputs[1]), conv.outputs[0]
    if weights is None or len(weights) % _VECTOR or attribute(conv, "group", 1) != 1:
        return None
    bias = constant(conv.inputs[2]) if operand(conv, 2) else np.zeros(len(weights), weights.dtype)
    readers = sorted(x.consumers(), key=lambda node: node.op_type)
    if bias is None or [node.op_type for node in readers] != ["Mul", "Sigmoid"]:
        return None
    product, gate = readers[0], readers[1].outputs[0]
    is_private = list(gate.consumers()) == [product] and not (x.is_graph_output() or gate.is_graph_output())
    may_change = all(name_of(each) in among and each.graph is conv.graph for each in (conv, *readers))
    return _Layer(conv, product, weights, bias) if is_private and may_change else None


def _merge(editor: edit.Editor, layers: Sequence[_Layer]) -> None:
    convs, products, weights, biases = zip(*layers, strict=True)
    first, edges = convs[0], [0, *accumulate(map(len, weights))]
    settings = {name: each.value for name, each in first.attributes.items()}
    with editor.recording() as nodes:
        x = editor.op(first, "Conv", first.inputs[0], *map(np.concatenate, (weights, biases)), **settings)
        whole = editor.op(first, "Mul", x, editor.op(first, "Sigmoid", x))
    nodes[0].name = editor.name(SIDE_BY_SIDE.join(map(name_of, convs)))
    shape = dimensions(first.outputs[0])
    for value in (node.outputs[0] for node in nodes):
        value.type = first.outputs[0].type
        value.shape = ir.Shape([shape[0], edges[-1], *shape[2:]]) if shape else None
    for product, (start, stop) in zip(products, pairwise(edges), strict=True):
        edit.replace(product, [editor.op(first, "Slice", whole, [start], [stop], [1])])
