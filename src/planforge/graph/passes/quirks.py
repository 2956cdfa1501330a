"""Quirks: valid ONNX that some TensorRT version or precision mishandles, and the rewrites that fix it."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from planforge.graph.analysis.numerics import exact_paths
from planforge.graph.edit import Editor, graph_of, replace, replace_with_constants
from planforge.graph.nodes import all_nodes, attribute, constant, describe, dimensions, operand, required
from planforge.runtime.errors import InputError

NO_BF16 = {"DeformConv", "GridSample", "NonMaxSuppression"}
"""Early releases of TensorRT 10 have no BF16 form of these."""

RECURRENT = ("GRU", "LSTM", "RNN")

_UINT8 = ir.DataType.UINT8
_MOVES = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_SEQUENCE_SOURCES = ("SequenceConstruct", "SplitToSequence")
_QDQ = ("QuantizeLinear", "DequantizeLinear")


def find_quirks(model: ir.Model) -> tuple[str, ...]:
    """Name the quirks that a model has. The names are stored in its signature, so they must not change."""
    nodes = list(all_nodes(model))
    found = {name for name, has in _DETECTORS.items() if any(map(has, nodes))}
    if any(map(_uncast_bytes, model.graph.inputs)):
        found.add("byte_casts")
    if exact_paths(model.graph, model.graph.inputs):
        found.add("exact_values")
    return tuple(sorted(found))


def fix_quirks(model: ir.Model) -> bool:
    """Rewrite a folded model in place. Returns whether anything changed."""
    editor, changed = Editor(model), False
    for node in list(model.graph.all_nodes()):
        for has, fix in _FIXES:
            if node.graph is not None and has(node):
                fix(node, editor)
                changed = True
    for value in filter(_uncast_bytes, model.graph.inputs):
        _cast_bytes_first(value, editor)
        changed = True
    return changed


def require_unrolled(model: ir.Model) -> None:
    """Refuse a model that still has ONNX sequences after `fix_quirks`."""
    for node in model.graph.all_nodes():
        if node.op_type in _SEQUENCE_SOURCES:
            raise InputError(
                f"{describe(node)} makes a list whose length is not fixed, and TensorRT has no lists. "
                "Give that axis one size, or export the model without it."
            )


def has_lengths(node: ir.Node) -> bool:
    """Whether it is a recurrent layer with `sequence_lens`, which TensorRT parses only in FP32."""
    return node.op_type in RECURRENT and operand(node, 4) is not None


def dequantized(node: ir.Node) -> np.ndarray | None:
    """The output of a DequantizeLinear on a constant, with per-tensor or per-channel scales."""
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


def _is_unsupported_qdq(node: ir.Node) -> bool:
    """TensorRT supports neither a zero point other than 0 nor quantized (INT32) biases."""
    zero = constant(operand(node, 2)) if node.op_type in _QDQ else None
    is_asymmetric = zero is not None and zero.dtype.kind in "iu" and bool(zero.any())
    return is_asymmetric or _stored_type(node) == np.int32


def _fix_qdq(node: ir.Node, editor: Editor) -> None:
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
    """Whether a Q or DQ node's 8-bit tensor is an input or output of the model, whose type must stay."""
    if node.op_type == "QuantizeLinear":
        return node.outputs[0].is_graph_output()
    return required(node).is_graph_input()


def _is_centred(zero: np.ndarray) -> bool:
    """UINT8 with a zero point of 128 is equivalent to INT8 with a zero point of 0."""
    return bool(zero.dtype == np.uint8 and (zero == 128).all())


def _is_dynamic_sequence(node: ir.Node) -> bool:
    """Whether the node reads a sequence that cannot be unrolled, since its index or source is dynamic."""
    if node.op_type not in ("SequenceAt", "SequenceLength", "ConcatFromSequence"):
        return False
    source = required(node).producer()
    is_plain = source is not None and source.op_type in _SEQUENCE_SOURCES
    return not is_plain or (node.op_type == "SequenceAt" and constant(node.inputs[1]) is None)


def _unroll_sequence(source: ir.Node, editor: Editor) -> None:
    parts = _parts(source, editor)
    for reader in source.outputs[0].consumers() if parts else ():
        if reader.op_type == "SequenceAt" and (index := constant(reader.inputs[1])) is not None:
            replace(reader, [editor.op(reader, "Identity", parts[index.item()])])
        elif reader.op_type == "SequenceLength":
            replace(reader, [editor.op(reader, "Identity", np.array(len(parts), np.int64))])
        elif reader.op_type == "ConcatFromSequence":
            axis, stacks = attribute(reader, "axis"), attribute(reader, "new_axis")
            joined = [editor.op(reader, "Unsqueeze", part, [axis]) if stacks else part for part in parts]
            replace(reader, [editor.op(reader, "Concat", *joined, axis=axis)])


def _parts(source: ir.Node, editor: Editor) -> list[ir.Value]:
    """The tensors of a sequence, or an empty list if their number is dynamic."""
    if source.op_type == "SequenceConstruct":
        return [required(source, index) for index in range(len(source.inputs))]
    axis, split = attribute(source, "axis", 0), constant(operand(source, 1))
    data, shape = source.inputs[0], dimensions(source.inputs[0])
    length = shape[axis] if shape else None
    if split is not None and split.ndim:
        edges = [0, *np.cumsum(split).tolist()]
    elif isinstance(length, int) and (split is not None or operand(source, 1) is None):
        edges = [*range(0, length, 1 if split is None else split.item()), length]
    else:
        return []
    parts = [editor.op(source, "Slice", data, [start], [end], [axis]) for start, end in pairwise(edges)]
    drops_axis = split is None and not attribute(source, "keepdims", 1)
    return [editor.op(source, "Squeeze", part, [axis]) if drops_axis else part for part in parts]


def _uncast_bytes(value: ir.Value) -> bool:
    """Whether a UINT8 input is rearranged before its Cast. TensorRT needs the cast to come first."""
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
    uses = list(value.uses())
    floats = editor.op(graph_of(value)[0], "Cast", value, to=ir.DataType.FLOAT.value)
    for node, index in uses:
        node.replace_input_with(index, floats)


_DETECTORS: dict[str, Callable[[ir.Node], bool]] = {
    "bf16_ops": lambda node: node.op_type in NO_BF16,
    "foreign_qdq": _is_unsupported_qdq,
    "group_normalisation": lambda node: node.op_type == "GroupNormalization",
    "int8_weights": lambda node: _stored_type(node) == np.int8,
    "live_sequence": _is_dynamic_sequence,
    "plain_scatter": lambda node: _reduction(node) == "none",
    "reducing_scatter": lambda node: _reduction(node) not in (None, "none"),
    "sequence_lengths": has_lengths,
}
_FIXES: list[tuple[Callable[[ir.Node], bool], Callable[[ir.Node, Editor], object]]] = [
    (_is_unsupported_qdq, _fix_qdq),
    # Before 10.9 the parser refuses the attribute even at its default.
    (_DETECTORS["plain_scatter"], lambda node, _: node.attributes.pop("reduction")),
    (lambda node: node.op_type in _SEQUENCE_SOURCES, _unroll_sequence),
]
