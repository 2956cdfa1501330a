"""Changing the floating-point type that nodes run in, with one Cast wherever two types meet."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from planforge.graph import edit
from planforge.graph.edit import Editor
from planforge.graph.nodes import constant, is_standard, name_of, opset_of, required, schema, subgraphs
from planforge.graph.passes.quirks import RECURRENT
from planforge.precision.ops import FLOAT, HALVES, float_inputs, float_outputs, is_float, made_by

ANY_TYPE = {"Cast", "Shape", "Size"}
"""These ops accept any type, so their inputs never need a Cast."""
_TYPE_IN_ATTRIBUTE = {"Bernoulli", "EyeLike", "Multinomial", "RandomNormalLike", "RandomUniformLike"}
_ONLY_FIRST_INPUT = {"Resize", "Upsample"}  # TensorRT needs their other operands in FP32


def is_retypable(node: ir.Node, opset: int) -> bool:
    """Whether a node computes on floats, and could do so in another float type."""
    if not is_standard(node) or node.op_type in _TYPE_IN_ATTRIBUTE or subgraphs(node):
        return False
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return False
    if node.op_type == "Cast":
        return bool(float_outputs(node)) and not node.outputs[0].is_graph_output()
    return node.op_type not in ANY_TYPE and bool(float_inputs(node)) and _takes_halves(node.op_type, opset)


def _takes_halves(op_type: str, opset: int) -> bool:
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        return opset >= 19
    if op_type == "Range" or (definition := schema(op_type, opset)) is None:
        return False
    return "tensor(float16)" in {*definition.inputs[0].types, *definition.inputs[-1].types}


def retype(model: ir.Model, wanted: Mapping[str, ir.DataType]) -> None:
    """Run the named nodes in the given types. Other nodes, and graph inputs and outputs, keep theirs."""
    _Retyping(model).run(wanted)


def widen(model: ir.Model) -> dict[ir.Node, ir.DataType]:
    """Run every node in FP32, and return the type that each of the narrower ones had."""
    narrow = {
        node: dtype
        for node in model.graph.all_nodes()
        if (dtype := _type_of(node)) in HALVES.values() and is_retypable(node, opset_of(model))
    }
    if narrow:
        retype(model, {name_of(node): FLOAT for node in narrow})
    return narrow


def drop_redundant_casts(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.op_type == "Cast" and is_float(source := required(node)):
            result = node.outputs[0]
            may_rename = source.producer() and source.graph is node.graph and not source.is_graph_output()
            if source.dtype == result.dtype and not result.is_graph_output():
                result.replace_all_uses_with(source)
            elif source.dtype == result.dtype and may_rename:  # the source takes over the output's name
                edit.replace(node, [source])
    Editor(model).remove_unused()


def separate_casts_from_recurrences(model: ir.Model) -> None:
    """Add 0 between a widening Cast and a recurrent layer: TensorRT-RTX 1.7 fails on the bare pair."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type in RECURRENT and (data := required(node)).dtype == FLOAT and made_by(data) == "Cast":
            zero = editor.constant(data, "zero", np.zeros((), np.float32))
            node.replace_input_with(0, editor.apply("Add", [data, zero], FLOAT, "parted"))


def _converted(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """Convert without overflow: TensorRT refuses a Clip whose bound of 3e38 has become infinite."""
    wide = array.astype(np.float32)
    if np.abs(wide).max(initial=0) > dtype.max:
        wide = np.where(np.isinf(wide), wide, wide.clip(-float(dtype.max), float(dtype.max)))
    return wide.astype(dtype.numpy())


def _type_of(node: ir.Node) -> ir.DataType:
    values = float_outputs(node) or float_inputs(node)
    return (values[0].dtype if values else None) or FLOAT


class _Retyping:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._editor = Editor(model)
        self._original: dict[ir.Value, ir.DataType | None] = {}
        self._copies: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def run(self, wanted: Mapping[str, ir.DataType]) -> None:
        for node in list(self._model.graph.all_nodes()):
            dtype = wanted.get(name_of(node))
            if node.op_type not in ANY_TYPE:
                self._convert_inputs(node, dtype)
            if dtype is not None:
                self._convert_outputs(node, dtype)
        self._editor.remove_unused()

    def _convert_inputs(self, node: ir.Node, dtype: ir.DataType | None) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and is_float(value):
                fixed = dtype is None or (index > 0 and node.op_type in _ONLY_FIRST_INPUT)
                needed = self._original.get(value, value.dtype) if fixed else dtype
                if needed is not None and needed != value.dtype:
                    node.replace_input_with(index, self._copy(value, needed))

    def _copy(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in self._copies:
            if (array := constant(value)) is None:
                copy = self._editor.cast(value, dtype)
            else:
                copy = self._editor.constant(value, dtype.short_name(), _converted(array, dtype))
            self._copies[value, dtype] = copy
        return self._copies[value, dtype]

    def _convert_outputs(self, node: ir.Node, dtype: ir.DataType) -> None:
        for attribute in ("to", "output_dtype"):
            if attribute in node.attributes and float_outputs(node):
                node.attributes[attribute] = ir.AttrInt64(attribute, int(dtype))
        for value in float_outputs(node):
            before = self._original[value] = value.dtype
            # Assigning to `dtype` would change a type that a clone shares with its original.
            value.type = ir.TensorType(dtype)
            if value.is_graph_output() and before is not None and before != dtype:
                self._restore_output(value, before)

    def _restore_output(self, value: ir.Value, dtype: ir.DataType) -> None:
        restored = self._copy(value, dtype)
        restored.name, value.name = value.name, self._editor.name(f"{value.name}_before_cast")
        outputs = edit.graph_of(value).outputs
        for index in [index for index, output in enumerate(outputs) if output is value]:
            outputs[index] = restored
