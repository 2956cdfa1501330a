"""Moving a model to another opset, and decomposing the ops that the opset or the target lacks.

onnx.version_converter is not used: it has no way down for most ops of 18 and later, refuses plugins in
the default domain, and needs the model serialised.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from planforge.graph.edit import Editor, replace
from planforge.graph.nodes import (
    attribute,
    describe,
    formal_type,
    inner_nodes,
    is_standard,
    operand,
    opset_of,
    required,
    schema,
)
from planforge.graph.opset.adapters import CHANGES, Unconvertible, rank_of
from planforge.graph.passes.fold import ConstantFolder, Folding, annotate
from planforge.graph.passes.infer import ShapeError
from planforge.graph.signature import DECOMPOSABLE
from planforge.runtime.errors import InputError

LOWEST_OPSET = 13
"""The first opset with per-channel Q/DQ. Every supported TensorRT parses it, so no model goes lower."""
_FLOAT = ir.DataType.FLOAT


def to_opset(model: ir.Model, version: int, operators: Collection[str] = ()) -> ir.Model:
    """Copy a model into another opset. Ops not among the target's `operators` are decomposed if possible."""
    if not LOWEST_OPSET <= version <= (newest := onnx.defs.onnx_opset_version()):
        raise InputError(f"Cannot move a model to opset {version}; choose {LOWEST_OPSET} to {newest}.")
    model = model.clone()
    annotate(model)
    converter = _OpsetConverter(model, version, operators)
    for node in list(model.graph.all_nodes()):
        try:
            converter.convert(node, opset_of(model))
        except (Unconvertible, ShapeError) as error:
            reason = error if isinstance(error, Unconvertible) else "it has no simpler form for these inputs"
            raise InputError(
                f"{describe(node)} cannot be moved from opset {opset_of(model)} to {version}, "
                f"because {reason}. Export the model with opset {version}, or use a newer TensorRT."
            ) from None
    model.opset_imports[""] = version
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    annotate(model)
    return model


class _OpsetConverter:
    def __init__(self, model: ir.Model, target: int, operators: Collection[str]) -> None:
        self._model = model
        self._editor = Editor(model)
        self._target = target
        self._operators = operators

    def convert(self, node: ir.Node, source: int) -> None:
        if not is_standard(node):
            return
        while schema(node.op_type, source) is None:  # TensorRT allows an op newer than the model's opset
            source += 1
        if self._must_decompose(node, source):
            with self._editor.recording() as parts:
                written_in = decompose(node, source, self._editor)
                # ONNX's definitions compute operands, such as axes, that older opsets need as constants.
                ConstantFolder(self._model, Folding.SHAPES, written_in, self._editor).visit(tuple(parts))
            for part in (part for part in parts if part.graph is not None):
                for inner in (part, *inner_nodes(part)):
                    self.convert(inner, written_in)
        elif source != self._target:
            self._adapt(node, source)

    def _must_decompose(self, node: ir.Node, source: int) -> bool:
        if node.op_type == "GroupNormalization" and min(source, self._target) < 21:
            return True  # ONNX withdrew the form from before opset 21
        lacking = bool(self._operators) and node.op_type not in self._operators
        return schema(node.op_type, self._target) is None or (lacking and node.op_type in DECOMPOSABLE)

    def _adapt(self, node: ir.Node, source: int) -> None:
        rising = source < self._target
        for change in CHANGES if rising else reversed(CHANGES):
            crossed = min(source, self._target) < change.opset <= max(source, self._target)
            if crossed and node.op_type in change.op_types:
                with self._editor.recording() as added:
                    (change.up if rising else change.down)(node, self._editor)
                for part in added:  # the rewrite's new nodes are in the opset that it led to
                    self.convert(part, change.opset if rising else change.opset - 1)
                if node.graph is None:
                    return
        self._conform(node, source)

    def _conform(self, node: ir.Node, source: int) -> None:
        """Drop attributes that the new opset lacks if they have their default value; refuse what is left."""
        old, new = schema(node.op_type, source), schema(node.op_type, self._target)
        if old is None or new is None or old.since_version == new.since_version:
            return
        for name in set(node.attributes) - set(new.attributes):
            given, default = node.attributes.pop(name), old.attributes[name].default_value
            if not default.name or given.value != ir.serde.deserialize_attribute(default).value:
                raise Unconvertible(f"it sets `{name}`")
        if len(node.inputs) > new.max_input or len(node.outputs) > new.max_output:
            raise Unconvertible("it has inputs or outputs that the op has not in that opset")
        for formals, values in ((new.inputs, node.inputs), (new.outputs, node.outputs)):
            for index, value in enumerate(values):
                kind = None if value is None else value.type
                allowed = formal_type(formals, index)[1]
                if isinstance(kind, ir.TensorType) and kind.dtype not in allowed:
                    raise Unconvertible(f"it works on {kind.dtype.name}")


def decompose(node: ir.Node, opset: int, editor: Editor) -> int:
    """Replace a node of `opset` with simpler ones. Returns the opset in which those are written."""
    if node.op_type == "GroupNormalization":
        replace(node, [_group_normalisation(node, opset, editor)])
        return 17
    if node.op_type == "LayerNormalization" and not any(value.name for value in node.outputs[1:]):
        replace(node, [_layer_normalisation(node, editor)])
        return 17
    function = _definition(node, opset)
    # The definition declares all optional outputs, but computes only those that this node has.
    function.output[:] = [
        name for name, value in zip(function.output, node.outputs, strict=False) if value.name
    ]
    body = ir.serde.deserialize_function(function)
    for inner in body.all_nodes():
        _bind_attributes(inner, node, opset)
    editor.splice(node, body.graph)
    return body.opset_imports.get("", opset)


def _layer_normalisation(node: ir.Node, editor: Editor) -> ir.Value:
    """Use the pattern that TensorRT fuses. ONNX's definition takes E[x^2] - E[x]^2, which cancels badly."""
    op = partial(editor.op, node)
    axis, dtype = attribute(node, "axis", -1), required(node).dtype or _FLOAT
    axes = list(range(axis if axis < 0 else axis - rank_of(node), 0))
    x = required(node) if dtype == _FLOAT else op("Cast", node.inputs[0], to=_FLOAT.value)
    centred = op("Sub", x, op("ReduceMean", x, axes=axes))
    variance = op("ReduceMean", op("Pow", centred, np.array(2, np.float32)), axes=axes)
    epsilon = np.array(attribute(node, "epsilon", 1e-5), np.float32)
    y = op("Div", centred, op("Sqrt", op("Add", variance, epsilon)))
    y = op("Mul", y if dtype == _FLOAT else op("Cast", y, to=dtype.value), node.inputs[1])
    return y if operand(node, 2) is None else op("Add", y, node.inputs[2])


def _group_normalisation(node: ir.Node, opset: int, editor: Editor) -> ir.Value:
    op = partial(editor.op, node)
    x, scale, bias = node.inputs
    groups, epsilon = attribute(node, "num_groups"), attribute(node, "epsilon", 1e-5)
    grouped = op("Reshape", x, [0, groups, -1])
    if opset < 21:  # scale and bias are per group before 21, and per channel from then on
        y = op("InstanceNormalization", grouped, scale, bias, epsilon=epsilon)
        return op("Reshape", y, op("Shape", x))
    ones = np.ones(groups, (required(node).dtype or _FLOAT).numpy())
    y = op("Reshape", op("InstanceNormalization", grouped, ones, 0 * ones, epsilon=epsilon), op("Shape", x))
    per_channel = [-1] + [1] * (rank_of(node) - 2)
    return op("Add", op("Mul", y, op("Reshape", scale, per_channel)), op("Reshape", bias, per_channel))


def _definition(node: ir.Node, opset: int) -> onnx.FunctionProto:
    """The standard's own definition of an op as a function of others."""
    definition: Any = schema(node.op_type, opset)
    data = b""
    if definition.has_context_dependent_function:
        if any(value is not None and value.type is None for value in node.inputs):
            raise Unconvertible("the types of its inputs are unknown")
        types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
        data = definition.get_context_dependent_function_with_opset_version(
            min(definition.context_dependent_function_opset_versions),
            ir.serde.serialize_node(node).SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    elif definition.has_function:
        data = definition.get_function_with_opset_version(min(definition.function_opset_versions))
    if not data:
        raise Unconvertible("that opset has no such op, and it has no simpler form")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return function


def _bind_attributes(inner: ir.Node, call: ir.Node, opset: int) -> None:
    definition: Any = schema(call.op_type, opset)
    for name, reference in list(inner.attributes.items()):
        if reference.ref_attr_name:
            del inner.attributes[name]
            default = definition.attributes[reference.ref_attr_name].default_value
            given = call.attributes.get(reference.ref_attr_name)
            if given is None and default.name:
                given = ir.serde.deserialize_attribute(default)
            if given is not None:
                inner.attributes[name] = ir.Attr(name, given.type, given.value)
