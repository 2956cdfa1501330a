"""Finding what is sensitive to rounding: float inputs whose exact values matter, and normalisations.

Float inputs also carry ids, counts, coordinates and times. FP16 holds whole numbers only up to 2048 and
nothing beyond 65504, and testing on generated inputs between -3 and 3 reveals neither limit.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from planforge.graph.nodes import attribute, constant, scalar

EXACT_UP_TO = 2048
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)

# After one of these ops, a tensor no longer holds the input's own values.
_TRANSFORMS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_TRANSFORMS |= {"Erf", "HardSigmoid", "Shape", "Sigmoid", "Size", "Softsign", "Tanh"}
_STEPS = {"Ceil", "Equal", "Floor", "Mod", "OneHot", "Range", "Round"}
_PERIODIC = {"Cos", "Sin", "Tan"}
_COORDINATES = {"GridSample": 1, "NonMaxSuppression": 0, "Resize": 2, "RoiAlign": 1}  # which input
# These also read ordinary activations, so they count only where no op of _TRANSFORMS comes before them.
_COMPARING = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual", "TopK"}
_COMPARING |= {"Log", "LogSoftmax", "Softmax"}

MEANS = ("ReduceMean", "ReduceSum")
_BETWEEN = {"Add", "Cast", "Clip", "Div", "Max", "Mul", "Sub"}  # may lie between a variance and its root


def exact_paths(graph: ir.Graph, inputs: Iterable[ir.Value]) -> dict[ir.Node, str]:
    """The nodes from one of the float `inputs` to an op that needs its exact values, with the reason."""
    origins = {value: value.name for value in inputs if value.dtype in _WIDE_FLOATS}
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
    return not is_mixed and (
        node.op_type in _COMPARING or _shrinks_large(node) or _is_difference(node, origins)
    )


def _is_difference(node: ir.Node, origins: dict[ir.Value, str | None]) -> bool:
    """Whether it subtracts an input from itself, as for a duration or a box's side."""
    first, *others = (origins.get(value) for value in node.inputs if value is not None)
    return node.op_type == "Sub" and first is not None and others == [first]


def _shrinks_large(node: ir.Node) -> bool:
    """Whether the node offsets or scales down by so large a constant that its input must be large."""
    operands = {"Add": node.inputs, "Div": node.inputs[1:], "Mul": node.inputs, "Sub": node.inputs}
    array = next((each for each in map(constant, operands.get(node.op_type, ())) if each is not None), None)
    if array is None or array.dtype.kind != "f" or not array.any():
        return False
    sizes = np.abs(array[array != 0])
    return bool(sizes.min() < 1 / EXACT_UP_TO if node.op_type == "Mul" else sizes.max() > EXACT_UP_TO)


def count_normalisations(model: ir.Model) -> int:
    """Count a prepared model's normalisation layers, whether single ops or spelled out in arithmetic.

    BatchNormalization does not count: at inference it is a fixed scale.
    """
    return sum(_is_named(node) or _is_root_of_mean_square(node) for node in model.graph.all_nodes())


def _is_named(node: ir.Node) -> bool:
    return node.op_type.endswith("Normalization") and node.op_type != "BatchNormalization"


def _is_root_of_mean_square(node: ir.Node) -> bool:
    if node.op_type != "Sqrt" and not _is_power(node, 0.5, -0.5):
        return False
    source = _upstream(node)
    while source is not None and source.op_type in _BETWEEN:
        source = _upstream(source)
    if source is None or source.op_type not in MEANS:
        return source is not None and source.op_type == "ReduceSumSquare"
    square = _upstream(source)
    if square is None:
        return False
    return _is_power(square, 2) or (square.op_type == "Mul" and square.inputs[0] is square.inputs[1])


def _is_power(node: ir.Node, *exponents: float) -> bool:
    return node.op_type == "Pow" and scalar(node.inputs[1]) in exponents


def _upstream(node: ir.Node) -> ir.Node | None:
    """The producer of the first input that is not a constant."""
    computed = (value for value in node.inputs if value is not None and constant(value) is None)
    return next((value.producer() for value in computed), None)
