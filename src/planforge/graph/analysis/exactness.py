"""Finding where a float input must arrive exactly.

Floats carry ids, counts, coordinates and times too. FP16 holds whole numbers only up to 2048 and nothing
beyond 65504, and noise between -3 and 3 shows neither limit.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from planforge.graph.nodes import attribute, constant

EXACT_UP_TO = 2048

# What comes out of these is no longer the input's value.
_TRANSFORMS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_TRANSFORMS |= {"Erf", "HardSigmoid", "Shape", "Sigmoid", "Size", "Softsign", "Tanh"}
_STEPS = {"Ceil", "Equal", "Floor", "Mod", "OneHot", "Range", "Round"}
_PERIODIC = {"Cos", "Sin", "Tan"}
_COORDINATES = {"GridSample": 1, "NonMaxSuppression": 0, "Resize": 2, "RoiAlign": 1}
# These take masks and activations too, so they count only if nothing but inputs leads to them.
_COMPARING = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual", "TopK"}
_COMPARING |= {"Log", "LogSoftmax", "Softmax"}


def exact_paths(graph: ir.Graph, inputs: Iterable[ir.Value]) -> dict[ir.Node, str]:
    """The nodes from one of the float `inputs` to an op that needs its exact values, with the reason."""
    origins = {
        value: value.name for value in inputs if value.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    }
    mixed: set[ir.Value] = set()
    reasons = {}
    for node in graph.all_nodes():
        given = [value for value in node.inputs if value is not None]
        origin = next((origins[value] for value in given if value in origins), None)
        is_mixed = not mixed.isdisjoint(given)
        if origin and _needs_exact(node, origins, is_mixed):
            reasons[node] = f"{node.op_type} needs the exact values of input {origin}"
        if node.op_type in ("Shape", "Size"):
            continue
        transforms = node.op_type in _TRANSFORMS or node.op_type.endswith("Normalization")
        if transforms or is_mixed:
            mixed.update(node.outputs)
        if origin and not transforms and node not in reasons:
            origins.update(dict.fromkeys(node.outputs, origin))
    for node in reversed(list(graph.all_nodes())):
        for value in node.inputs if node in reasons else ():
            if value in origins and (producer := value.producer()):
                reasons.setdefault(producer, reasons[node])
    return reasons


def _needs_exact(node: ir.Node, origins: dict[ir.Value, str | None], is_mixed: bool) -> bool:
    if node.op_type == "Cast":
        return ir.DataType(attribute(node, "to", 1)).is_integer()
    if node.op_type in _COORDINATES:
        return any(value in origins for value in node.inputs[_COORDINATES[node.op_type] :][:1])
    if node.op_type in _STEPS | _PERIODIC:
        return True
    return not is_mixed and (node.op_type in _COMPARING or _shrinks_large(node))


def _shrinks_large(node: ir.Node) -> bool:
    """Whether its constant shows that what it reads is large."""
    array = constant(node.inputs[-1]) if node.op_type in ("Add", "Div", "Mul", "Sub") else None
    if array is None or array.dtype.kind != "f" or not array.any():
        return False
    sizes = np.abs(array[array != 0])
    return bool(sizes.min() < 1 / EXACT_UP_TO if node.op_type == "Mul" else sizes.max() > EXACT_UP_TO)
