"""Implicit quantization: INT8 from a calibration cache, where TensorRT may quantize any unpinned node."""

from collections.abc import Callable, Collection, Iterable, Mapping

import onnx_ir as ir

from planforge.calibration.cache import usable
from planforge.graph.nodes import name_of
from planforge.precision import ops
from planforge.precision.plan import PrecisionPlan


def outside_int8(graph: ir.Graph, plan: PrecisionPlan) -> set[str]:
    """The nodes to hold out of INT8: all but the quantized layers and what lies between two of them.

    That spares a detector's head, where one scale over boxes and scores would zero the scores.
    """
    nodes = list(graph.all_nodes())
    after = _reached(nodes, plan, ir.Node.predecessors)
    before = _reached(reversed(nodes), plan, ir.Node.successors)
    return {name_of(node) for node in set(nodes) - (after & before)}


def float_tensors(graph: ir.Graph, lifted: Collection[str]) -> set[str]:
    """The tensors to leave out of an exported cache, which keeps the nodes of `outside_int8` in floats."""
    nodes = list(graph.all_nodes())
    layers = [node for node in nodes if node.op_type in ops.LAYERS]
    plan = PrecisionPlan(quantized={name_of(node): "int8" for node in layers if name_of(node) not in lifted})
    held = outside_int8(graph, plan)
    written = {name_of(value) for node in nodes if name_of(node) in held for value in node.outputs}
    read = {name_of(value) for node in nodes if name_of(node) not in held for value in ops.activations(node)}
    return (written - read) | {name_of(ops.operands(node)[0]) for node in layers if name_of(node) in lifted}


def _reached(
    nodes: Iterable[ir.Node], plan: PrecisionPlan, neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> set[ir.Node]:
    reached: set[ir.Node] = set()
    for node in nodes:
        passes_on = node.op_type not in ops.LAYERS and not reached.isdisjoint(neighbours(node))
        if name_of(node) in plan.quantized or passes_on:
            reached.add(node)
    return reached


def complete_ranges(
    graph: ir.Graph, ranges: Mapping[str, float], observed: Mapping[str, float]
) -> dict[str, float]:
    """The usable ranges. A missing one comes from a rearranging node's inputs, or else from `observed`."""
    known = {name: amax for name, amax in ranges.items() if usable(amax)}
    for node in graph.all_nodes():
        sources = [known.get(name_of(value)) for value in ops.activations(node)]
        inherits = node.op_type in ops.MOVES and sources and all(sources)
        carried = max(filter(None, sources)) if inherits else None
        for name in map(name_of, ops.float_outputs(node)):
            if name not in known and (amax := carried or observed.get(name)) and usable(amax):
                known[name] = amax
    return known


def unranged(graph: ir.Graph, ranges: Mapping[str, float]) -> list[str]:
    values = (value for node in graph for value in (*ops.activations(node), *ops.float_outputs(node)))
    return list(dict.fromkeys(name_of(v) for v in values if v.name not in ranges and not ops.is_constant(v)))
