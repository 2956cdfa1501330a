"""Where Q/DQ pairs go, so that TensorRT fuses them into its layers and leaves none to run alone."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from planforge.calibration.cache import usable
from planforge.graph.nodes import name_of
from planforge.precision import ops
from planforge.precision.plan import PrecisionPlan
from planforge.precision.recipe import Recipe

Readers = dict[ir.Value, list[ir.Node]]
"""Each tensor to quantize, with the nodes that are to read it quantized."""

_WIDEST_SHARING = 4.0  # a range may widen by this factor (two bits) to share a scale
_READ_QUANTIZED = {"MaxPool", "Resize", "Split", "Slice"}


@dataclass(frozen=True)
class Pair:
    """A Q node and its DQ node."""

    value: ir.Value
    amax: float
    readers: list[ir.Node]


def place(graph: ir.Graph, plan: PrecisionPlan, recipe: Recipe) -> list[Pair]:
    ranges = recipe.ranges or {}
    readers: Readers = defaultdict(list)
    depths: dict[ir.Value, int] = {}
    for node in graph.all_nodes():
        depth = max((depths.get(value, 0) for value in ops.activations(node)), default=0)
        depths.update(dict.fromkeys(node.outputs, depth + (node.op_type in ops.LAYERS)))
        if (value := _quantized_input(node, plan, depths)) is not None:
            readers[value].append(node)
    if recipe.placement == "fused":
        _quantize_between_layers(graph, plan, readers)
    ranged = [value for value in readers if usable(ranges.get(name_of(value)))]
    return [Pair(value, amax, readers[value]) for value, amax in _shared_ranges(ranged, ranges).items()]


def _quantize_between_layers(graph: ir.Graph, plan: PrecisionPlan, readers: Readers) -> None:
    """Add the pairs that let an op run quantized, where nothing needs its result in floats."""
    nodes = [node for node in graph.all_nodes() if name_of(node) not in plan.kept]
    selecting: set[ir.Node] = set()

    def is_read_quantized(value: ir.Value) -> bool:
        users = set(value.consumers()) - selecting
        return not value.is_graph_output() and users.issubset(readers.get(value, ()))

    for node in reversed(nodes):
        if not all(map(is_read_quantized, node.outputs)):
            continue
        if _selects(node):
            selecting.add(node)
        elif node.op_type == "Add" and (main := _activated_branch(node, readers)):
            readers[main].append(node)
    for node in nodes:
        if node in selecting and node.op_type in _READ_QUANTIZED:
            # TensorRT moves a DQ node down through these, so the first of a chain is enough.
            for value in ops.activations(node):
                if ops.made_by(value) not in _READ_QUANTIZED:
                    readers[value].append(node)


def _activated_branch(residual: ir.Node, readers: Readers) -> ir.Value | None:
    """A sum cannot join a convolution that has its activation, so it must read that branch quantized too."""
    inputs = ops.activations(residual)
    floats = [value for value in inputs if residual not in readers.get(value, ())]
    is_half_done = len(inputs) == 2 and len(floats) == 1
    return floats[0] if is_half_done and ops.made_by(floats[0]) in ops.ACTIVATIONS | {"Mul"} else None


def _selects(node: ir.Node) -> bool:
    """Whether it only picks among its input's values, which then keep their scale."""
    is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return is_nearest or node.op_type in ops.COMMUTING


def _quantized_input(node: ir.Node, plan: PrecisionPlan, depths: Mapping[ir.Value, int]) -> ir.Value | None:
    """The input of this node that needs a Q/DQ pair, if any."""
    inputs = ops.activations(node)
    if name_of(node) in plan.quantized:
        return inputs[0]
    if name_of(node) in plan.kept:
        return None
    if node.op_type == "Add" and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
        # TensorRT fuses a residual Add into the convolution only if the skip branch is INT8 too.
        skip, main = sorted(inputs, key=lambda value: depths.get(value, 0))
        if depths.get(skip, 0) < depths.get(main, 0) and _follows_convolution(main, plan.quantized):
            return skip
    # Between two quantized layers, pooling in floats would cost a reformat on each side.
    pools = node.op_type in ops.AVERAGES and _feeds_layer(node, plan.quantized)
    return inputs[0] if pools and _follows_convolution(inputs[0], plan.quantized) else None


def _follows_convolution(value: ir.Value, quantized: Collection[str], reach: int = 4) -> bool:
    node = value.producer()
    if node is None or node.op_type not in ops.EPILOGUE or not reach:
        return node is not None and node.op_type == "Conv" and name_of(node) in quantized
    return any(_follows_convolution(source, quantized, reach - 1) for source in ops.activations(node))


def _feeds_layer(node: ir.Node, quantized: Collection[str]) -> bool:
    return any(
        name_of(user) in quantized or (user.op_type in ops.COMMUTING and _feeds_layer(user, quantized))
        for user in node.successors()
    )


def _shared_ranges(values: Collection[ir.Value], ranges: Mapping[str, float]) -> dict[ir.Value, float]:
    """Give one range to tensors that hold the same values, such as a Concat's input and output.

    With two scales, their producer would have to write floats, and each Q node would run as its own kernel.
    """
    sharing: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for value in values:
        for origin in _origins(value):
            sharing[origin].append(value)
    own = {value: ranges[name_of(value)] for value in values}
    chosen = dict(own)
    settled = False
    while not settled:
        settled = True
        for group in sharing.values():
            widest = max(chosen[value] for value in group)
            for value in group:
                if chosen[value] < widest <= own[value] * _WIDEST_SHARING:
                    chosen[value], settled = widest, False
    return chosen


def _origins(value: ir.Value) -> Iterator[ir.Value]:
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or not _selects(node):
            yield value
        else:
            pending += [source for source in ops.activations(node) if source not in seen]
            seen.update(pending)
