"""What exporters write that TensorRT cannot take, and the small rewrites that mend it."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from planforge.graph.analysis.numerics import exact_paths
from planforge.graph.edit import Editor, replace, replace_with_constants
from planforge.graph.nodes import all_nodes, attribute, constant, describe, dimensions, operand, required
from planforge.runtime.errors import InputError

NO_BF16 = {"DeformConv", "GridSample", "NonMaxSuppression"}
"""Early releases of TensorRT 10 have no BF16 form of these."""

RECURRENT = ("GRU", "LSTM", "RNN")

_UINT8 = ir.DataType.UINT8
_MOVES = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_SEQUENCE_MAKERS = ("SequenceConstruct", "SplitToSequence")
_QDQ = ("QuantizeLinear", "DequantizeLinear")


def find_quirks(model: ir.Model) -> tuple[str, ...]:
    nodes = list(all_nodes(model))
    found = {name for name, has in _SIGNS.items() if any(map(has, nodes))}
    if any(map(_uncast_bytes, model.graph.inputs)):
        found.add("byte_casts")
    if exact_paths(model.graph, model.graph.inputs):
        found.add("exact_values")
    return tuple(sorted(found))


def mend_quirks(model: ir.Model) -> bool:
    """In place, in a folded model. Returns whether anything changed."""
    editor, changed = Editor(model), False
    for node in list(model.graph.all_nodes()):
        for has, mend in _MENDS:
            if node.graph is not None and has(node):
                mend(node, editor)
                changed = True
    for value in filter(_uncast_bytes, model.graph.inputs):
        _cast_bytes_first(value, editor)
        changed = True
    return changed


def require_unrolled(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.op_type in _SEQUENCE_MAKERS:
            raise InputError(
                f"{describe(node)} makes a list whose length is not fixed, and TensorRT has no lists. "
                "Give that axis one size, or export the model without it."
            )


def has_lengths(node: ir.Node) -> bool:
    """For these the parser adds FP32 constants of its own, whatever the layer's type."""
    return node.op_type in RECURRENT and operand(node, 4) is not None


def dequantized(node: ir.Node) -> np.ndarray | None:
    """What a DequantizeLinear makes of a constant, per tensor or per channel."""
    stored, scale, zero = (constant(operand(node, index)) for index in range(3))
    if stored is None or scale is None or scale.ndim > 1 or (zero is None and operand(node, 2) is not None):
        return None
    along = [-1 if axis == attribute(node, "axis", 1) % stored.ndim else 1 for axis in range(stored.ndim)]
    steps = stored.astype(np.float64) - (0 if zero is None else zero.reshape(along))
    return np.asarray(steps * scale.reshape(along), scale.dtype)


def _reduction(node: ir.Node) -> str | None:
    return attribute(node, "reduction") if node.op_type in ("ScatterElements", "ScatterND") else None


def _stored_type(node: ir.Node) -> np.dtype | None:
    stored = constant(operand(node, 0)) if node.op_type == "DequantizeLinear" else None
    return None if stored is None else stored.dtype


def _is_foreign_qdq(node: ir.Node) -> bool:
    """TensorRT quantizes about zero, and keeps biases as floats."""
    zero = constant(operand(node, 2)) if node.op_type in _QDQ else None
    return _stored_type(node) == np.int32 or (
        zero is not None and zero.dtype.kind in "iu" and bool(zero.any())
    )


def _mend_qdq(node: ir.Node, editor: Editor) -> None:
    zero = constant(operand(node, 2))
    weights = dequantized(node) if node.op_type == "DequantizeLinear" else None
    if zero is not None and _is_centred(zero) and not _crosses_interface(node):
        stored = constant(node.inputs[0])
        data = node.inputs[0] if weights is None or stored is None else (stored ^ np.uint8(128)).view(np.int8)
        editor.set_inputs(node, data, node.inputs[1], np.zeros(zero.shape, np.int8))
    elif weights is not None:
        replace_with_constants(node, [weights])
    else:
        raise InputError(
            f"{describe(node)} has a zero point other than 0, and TensorRT quantizes only symmetrically. "
            "Give planforge the float model to calibrate, or quantize with ONNX Runtime's "
            "ActivationSymmetric option."
        )


def _crosses_interface(node: ir.Node) -> bool:
    """Whether its 8-bit side is an input or an output, whose type must stay."""
    return (
        node.outputs[0].is_graph_output()
        if node.op_type == "QuantizeLinear"
        else required(node).is_graph_input()
    )


def _is_centred(zero: np.ndarray) -> bool:
    """UINT8 about 128 is INT8 about 0."""
    return bool(zero.dtype == np.uint8 and (zero == 128).all())


def _is_live_sequence(node: ir.Node) -> bool:
    """One that cannot be written as plain tensors, because the data decides what is taken from it."""
    if node.op_type not in ("SequenceAt", "SequenceLength", "ConcatFromSequence"):
        return False
    maker = required(node).producer()
    is_plain = maker is not None and maker.op_type in _SEQUENCE_MAKERS
    return not is_plain or (node.op_type == "SequenceAt" and constant(node.inputs[1]) is None)


def _unroll_sequence(maker: ir.Node, editor: Editor) -> None:
    parts = _parts(maker, editor)
    for reader in maker.outputs[0].consumers() if parts else ():
        if reader.op_type == "SequenceAt" and (index := constant(reader.inputs[1])) is not None:
            replace(reader, [editor.op(reader, "Identity", parts[index.item()])])
        elif reader.op_type == "SequenceLength":
            replace(reader, [editor.op(reader, "Identity", np.array(len(parts), np.int64))])
        elif reader.op_type == "ConcatFromSequence":
            axis, stacks = attribute(reader, "axis"), attribute(reader, "new_axis")
            joined = [editor.op(reader, "Unsqueeze", part, [axis]) if stacks else part for part in parts]
            replace(reader, [editor.op(reader, "Concat", *joined, axis=axis)])


def _parts(maker: ir.Node, editor: Editor) -> list[ir.Value]:
    """None where their number is not known ahead."""
    if maker.op_type == "SequenceConstruct":
        return [required(maker, index) for index in range(len(maker.inputs))]
    axis, split, shape = attribute(maker, "axis", 0), constant(operand(maker, 1)), dimensions(maker.inputs[0])
    length = shape[axis] if shape else None
    if split is not None and split.ndim:
        edges = [0, *np.cumsum(split).tolist()]
    elif isinstance(length, int) and (split is not None or operand(maker, 1) is None):
        edges = [*range(0, length, 1 if split is None else split.item()), length]
    else:
        return []
    parts = [
        editor.op(maker, "Slice", maker.inputs[0], [start], [end], [axis]) for start, end in pairwise(edges)
    ]
    drops_axis = split is None and not attribute(maker, "keepdims", 1)
    return [editor.op(maker, "Squeeze", part, [axis]) if drops_axis else part for part in parts]


def _uncast_bytes(value: ir.Value) -> bool:
    """TensorRT does nothing with a UINT8 input but cast it to a float."""
    readers = value.consumers() if value.dtype == _UINT8 else ()
    return not all(map(_casts_to_float, readers)) and _ends_in_casts(value)


def _casts_to_float(node: ir.Node) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _ends_in_casts(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        node.op_type in ("Cast", "Shape")
        or (node.op_type in _MOVES and index == 0 and all(map(_ends_in_casts, node.outputs)))
        for node, index in value.uses()
    )


def _cast_bytes_first(value: ir.Value, editor: Editor) -> None:
    assert value.graph is not None
    uses = list(value.uses())
    floats = editor.op(value.graph[0], "Cast", value, to=ir.DataType.FLOAT.value)
    for node, index in uses:
        node.replace_input_with(index, floats)


_SIGNS: dict[str, Callable[[ir.Node], bool]] = {
    "bf16_ops": lambda node: node.op_type in NO_BF16,
    "foreign_qdq": _is_foreign_qdq,
    "group_normalisation": lambda node: node.op_type == "GroupNormalization",
    "int8_weights": lambda node: _stored_type(node) == np.int8,
    "live_sequence": _is_live_sequence,
    "plain_scatter": lambda node: _reduction(node) == "none",
    "reducing_scatter": lambda node: _reduction(node) not in (None, "none"),
    "sequence_lengths": has_lengths,
}
_MENDS: list[tuple[Callable[[ir.Node], bool], Callable[[ir.Node, Editor], object]]] = [
    (_is_foreign_qdq, _mend_qdq),
    # Before 10.9 the parser refuses the attribute even at its default.
    (_SIGNS["plain_scatter"], lambda node, _: node.attributes.pop("reduction")),
    (lambda node: node.op_type in _SEQUENCE_MAKERS, _unroll_sequence),
]
