"""INT8 from a calibration cache, where TensorRT may quantize any node that is not pinned."""

from collections.abc import Callable, Collection, Iterable, Mapping

import onnx_ir as ir

from planforge.graph.nodes import name_of
from planforge.precision import ops
from planforge.precision.plan import PrecisionPlan, usable


def outside_int8(graph: ir.Graph, plan: PrecisionPlan) -> set[str]:
    """The nodes to hold out of INT8: all but the quantized layers and what lies between two of them.

    That spares a detector's head, where one scale over boxes and scores would zero the scores.
    """
    nodes = list(graph.all_nodes())
    between = _reached(nodes, plan, ir.Node.predecessors) & _reached(
        reversed(nodes), plan, ir.Node.successors
    )
    return {name_of(node) for node in nodes if node not in between}


def float_tensors(graph: ir.Graph, lifted: Collection[str]) -> set[str]:
    """The tensors that a cache must give no range, for TensorRT to keep those same nodes out of INT8."""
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
    """The usable ranges, with the gaps filled where the graph or the observations allow it."""
    known = {name: amax for name, amax in ranges.items() if usable(amax)}
    for node in graph.all_nodes():
        sources = [known.get(name_of(value)) for value in ops.activations(node)]
        carried = (
            max(filter(None, sources)) if node.op_type in ops.MOVES and sources and all(sources) else None
        )
        for name in map(name_of, ops.float_outputs(node)):
            if name not in known and (amax := carried or observed.get(name)) and usable(amax):
                known[name] = amax
    return known


def unranged(graph: ir.Graph, ranges: Mapping[str, float]) -> list[str]:
    values = (value for node in graph for value in (*ops.activations(node), *ops.float_outputs(node)))
    return list(dict.fromkeys(name_of(v) for v in values if v.name not in ranges and not ops.is_constant(v)))
