"""Decomposing an op into simpler ones, for an opset or a target that lacks it."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from planforge.graph.edit import Editor, replace
from planforge.graph.nodes import attribute, operand, required, schema
from planforge.graph.opset.adapters import Unconvertible, rank_of

_FLOAT = ir.DataType.FLOAT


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
