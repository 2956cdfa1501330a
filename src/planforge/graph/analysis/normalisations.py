"""Counting a model's normalisation layers, whether they are single ops or written out by hand."""

import onnx_ir as ir

from planforge.graph.nodes import constant

_MEANS = ("ReduceMean", "ReduceSum")
_BETWEEN = {"Add", "Cast", "Clip", "Div", "Max", "Mul", "Sub"}  # epsilon, a count, a squared mean


def count_normalisations(model: ir.Model) -> int:
    """Layers that divide by a spread measured on the data, in a prepared model.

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
    if source is None or source.op_type not in _MEANS:
        return source is not None and source.op_type == "ReduceSumSquare"
    square = _upstream(source)
    if square is None:
        return False
    return _is_power(square, 2) or (square.op_type == "Mul" and square.inputs[0] is square.inputs[1])


def _is_power(node: ir.Node, *exponents: float) -> bool:
    exponent = constant(node.inputs[1]) if node.op_type == "Pow" else None
    return exponent is not None and exponent.size == 1 and exponent.item() in exponents


def _upstream(node: ir.Node) -> ir.Node | None:
    """The producer of the first input that is not a constant."""
    computed = (value for value in node.inputs if value is not None and constant(value) is None)
    return next((value.producer() for value in computed), None)
