"""Each layer's share of a model's compute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph.nodes import name_of, static_shape, weight_bytes
from planforge.graph.passes.fold import Folding, fold
from planforge.precision import ops
from planforge.runtime.messages import Shape

_ASSUMED_SIZE = 32  # for a dimension that stays unknown; an unknown batch counts as 1


@dataclass(frozen=True)
class Costs:
    shares: dict[str, float]
    """Each layer's share of the multiply-adds. If there are none, all nodes on floats count equally."""
    multiply_adds: int
    activations: int
    """Elements that all nodes together write for one sample."""
    weights: int
    nodes: int


def count_costs(model: ir.Model, shapes: Mapping[str, Shape] | None) -> Costs:
    nodes = list(_with_shapes(model, shapes or {}).graph.all_nodes())
    costs = {name_of(node): _multiply_adds(node) for node in nodes if node.op_type in ops.LAYERS}
    multiply_adds = sum(costs.values())
    if not multiply_adds:
        costs = {name_of(node): 1 for node in nodes if ops.activations(node) and ops.float_outputs(node)}
    total = sum(costs.values())
    return Costs(
        shares={name: cost / total for name, cost in costs.items()},
        multiply_adds=multiply_adds,
        activations=sum(math.prod(_sizes(value)) for node in nodes for value in ops.float_outputs(node)),
        weights=weight_bytes(model) // 4,
        nodes=len(nodes),
    )


def _with_shapes(model: ir.Model, shapes: Mapping[str, Shape]) -> ir.Model:
    if not shapes or all(map(static_shape, model.graph.inputs)):
        return model
    model = model.clone()
    for value in model.graph.inputs:
        if shape := shapes.get(name_of(value)):
            value.shape = ir.Shape(shape)
    fold(model, Folding.NOTHING)
    return model


def _multiply_adds(layer: ir.Node) -> int:
    data, weights = map(_sizes, ops.operands(layer))
    result = _sizes(layer.outputs[0])
    if layer.op_type == "ConvTranspose":
        return math.prod(data) * math.prod(weights[1:])
    if layer.op_type == "Conv":
        return math.prod(result) * math.prod(weights[1:])
    if layer.op_type == "Gemm":
        return math.prod(result) * weights[1 - ops.channel_axis(layer)]
    return math.prod(result) * weights[-2:][0]


def _sizes(value: ir.Value) -> list[int]:
    dimensions = [None, None] if value.shape is None else list(value.shape)
    return [
        size if isinstance(size, int) else _ASSUMED_SIZE if axis else 1
        for axis, size in enumerate(dimensions)
    ]
