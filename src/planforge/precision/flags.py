"""Telling a weakly typed TensorRT of a plan: flags that allow a precision, and pins that forbid it."""

import onnx_ir as ir

from planforge.graph.nodes import is_custom, subgraphs
from planforge.precision import ops
from planforge.precision.float import casts
from planforge.precision.formats import WITH_QDQ
from planforge.precision.plan import PrecisionPlan
from planforge.precision.quantize.implicit import outside_int8
from planforge.runtime.messages import Typing


def flags_and_pins(model: ir.Model, plan: PrecisionPlan, floats: str, by_cache: bool) -> Typing:
    nodes = list(model.graph.all_nodes())
    flags = {floats, *plan.quantized.values()} - {"fp32"}
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
    if any(value.dtype == ops.DTYPES["fp16"] for value in values):
        flags.add("fp16")  # without it TensorRT 8 refuses even an input of that type
    if flags.isdisjoint(WITH_QDQ) and any(node.op_type in ops.QDQ for node in nodes):
        flags.add("int8")
    names = [ops.name_of(node) for node in nodes if _is_pinnable(node)]
    held = outside_int8(model.graph, plan) if by_cache else set()
    if flags & set(ops.HALVES):  # a pin would take a quantized layer out of INT8
        fp32 = set(names) - plan.lowered - set(plan.quantized)
    else:
        fp32 = held | plan.kept if by_cache else set()
    return Typing(
        strong=False,
        flags=tuple(sorted(flags)),
        fp32_nodes=tuple(name for name in names if name in fp32),
        fp16_nodes=tuple(name for name in names if name in held and name not in fp32),
    )


def _is_pinnable(node: ir.Node) -> bool:
    if node.op_type in ops.QDQ | casts.ANY_TYPE or subgraphs(node):
        return False
    return bool(ops.activations(node)) or is_custom(node)
