"""Inferring the types and shapes of one node's outputs from those of its inputs.

ONNX's whole-model inference is not used: it needs the model serialised, trusts stale annotations and stops at
a custom op.
"""

import math
from collections import Counter

import onnx
import onnx_ir as ir

from planforge.graph.nodes import (
    Dimension,
    attribute,
    describe,
    dimensions,
    formal_type,
    is_standard,
    schema,
    show,
    static_shape,
    subgraphs,
)
from planforge.graph.passes.evaluate import Constants
from planforge.runtime.errors import InputError

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_LARGEST_OPERAND = 64  # elements; inference needs the values of axes, pads and scales, never of weights
_PLUGIN_INTEGER_OUTPUTS = {  # which outputs of TensorRT's own plugins are INT32
    "BatchedNMS_TRT": (0,),
    "BatchedNMSDynamic_TRT": (0,),
    "EfficientNMS_TRT": (0, 3),
    "EfficientNMS_ONNX_TRT": (0,),
    "NMS_TRT": (1,),
    "NMSDynamic_TRT": (1,),
}


class ShapeError(InputError):
    """A node cannot take inputs of these shapes."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        shapes = ", ".join(show(dimensions(value)) for value in node.inputs if value is not None)
        self.cause = f"{describe(node)}, given {shapes}: {reason}"
        super().__init__(f"The model is not valid: {self.cause}. Export it again.")


class OperandTypeError(ShapeError):
    """A node cannot take inputs of these types."""


def infer_node(node: ir.Node, opset: int, constants: Constants) -> None:
    definition = schema(node.op_type, opset) if is_standard(node) else None
    if definition is None:
        for index, value in enumerate(node.outputs):
            value.type = value.type or ir.TensorType(_likely_type(node, index, opset))
    elif subgraphs(node):
        _infer_control_flow(node)
    else:
        for value in node.outputs:
            value.shape = None
        if all(value is None or value.type is not None for value in node.inputs):
            _infer_standard(node, definition, opset, constants)
            _refine(node, constants)


def _infer_standard(node: ir.Node, definition: onnx.defs.OpSchema, opset: int, constants: Constants) -> None:
    types, data = {}, {}
    for value in node.inputs:
        if value is not None and value.name:
            types[value.name] = ir.serde.serialize_value(value).type
            is_small = math.prod(static_shape(value) or ()) <= _LARGEST_OPERAND
            if is_small and (array := constants.value_of(value)) is not None:
                data[value.name] = ir.serde.serialize_tensor(ir.tensor(array))
    proto, opsets = ir.serde.serialize_node(node), [onnx.helper.make_opsetid("", opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(definition, proto, types, data, None, opsets)
    except onnx.shape_inference.InferenceError as error:
        raise ShapeError(node, str(error).split("] ", 1)[-1].strip(" .")) from None
    except onnx.checker.ValidationError as error:
        raise OperandTypeError(node, str(error).strip(" .")) from None
    for value in node.outputs:
        if value.name in found:
            value.type = ir.serde.deserialize_type_proto_for_type(found[value.name]) or value.type
            value.shape = ir.serde.deserialize_type_proto_for_shape(found[value.name])
    if not definition.has_type_and_shape_inference_function:
        node.outputs[0].type = node.outputs[0].type or ir.TensorType(_likely_type(node, 0, opset))


def _refine(node: ir.Node, constants: Constants) -> None:
    """Infer more from shape operands that are only partly known, which ONNX's own rules ignore."""
    output = node.outputs[0]
    given = dimensions(node.inputs[0]) if node.inputs else None
    shape: list[Dimension] | None = None
    if node.op_type == "Reshape" and (target := constants.sizes(node.inputs[1])) is not None:
        shape = _reshaped(node, given, target)
    elif output.shape is not None and output.shape.is_static():
        return
    elif node.op_type == "ConstantOfShape":
        shape = constants.sizes(node.inputs[0])
    elif node.op_type == "Expand" and given is not None:
        target = constants.sizes(node.inputs[1])
        shape = None if target is None else _broadcast(given, target)
    elif node.op_type == "Resize" and len(node.inputs) == 4 and "axes" not in node.attributes:
        stretched = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        shape = constants.sizes(node.inputs[3]) if stretched else None
    elif node.op_type == "Slice" and given is not None and len(node.inputs) > 3:
        axes = constants.value_of(node.inputs[3])
        if axes is not None and not any(dimensions(output) or ()):
            shape = [None if axis in axes % len(given) else size for axis, size in enumerate(given)]
    if shape is not None:
        output.shape = ir.Shape(shape)


def _reshaped(node: ir.Node, given: list[Dimension] | None, target: list[Dimension]) -> list[Dimension]:
    shape = list(target)
    if not attribute(node, "allowzero"):
        shape = [(given[axis] if given else None) if size == 0 else size for axis, size in enumerate(shape)]
    rest = [size for size in shape if size != -1]
    missing: Dimension = None
    if given is not None and None not in given and None not in rest:
        (have, names), (used, used_names) = _factors(given), _factors(rest)
        if names == used_names and used:
            if have % used or (-1 not in shape and have != used):
                raise ShapeError(node, f"it has the shape {show(target)} baked in")
            missing = have // used
        elif have == used and not used_names - names and (names - used_names).total() == 1:
            [missing] = names - used_names
    return [missing if size == -1 else size for size in shape]


def _factors(shape: list[Dimension]) -> tuple[int, Counter[str]]:
    product = math.prod(size for size in shape if isinstance(size, int))
    return product, Counter(size for size in shape if isinstance(size, str))


def _broadcast(first: list[Dimension], second: list[Dimension]) -> list[Dimension]:
    rank = max(len(first), len(second))
    shape: list[Dimension] = []
    for pair in zip([1] * (rank - len(first)) + first, [1] * (rank - len(second)) + second, strict=True):
        sizes = set(pair) - {1} or {1}
        fixed = [size for size in sizes if isinstance(size, int)]
        shape.append(fixed[0] if fixed else sizes.pop() if len(sizes) == 1 else None)
    return shape


def _infer_control_flow(node: ir.Node) -> None:
    bodies = subgraphs(node)
    skipped = 1 if node.op_type == "Loop" else 0  # its body returns the condition first
    for index, value in enumerate(node.outputs):
        results = [body.outputs[index + skipped] for body in bodies]
        if node.op_type != "SequenceMap":
            value.type = next((result.type for result in results if result.type), value.type)
        shapes = [dimensions(result) for result in results]
        if node.op_type == "If" and shapes[0] and shapes[1] and len(shapes[0]) == len(shapes[1]):
            value.shape = ir.Shape([a if a == b else None for a, b in zip(shapes[0], shapes[1], strict=True)])
        elif value.shape is not None:
            value.shape = ir.Shape([None] * value.shape.rank())


def _likely_type(node: ir.Node, index: int, opset: int) -> ir.DataType:
    """Guess the type of a custom op's output: what its readers demand, else that of its float input."""
    if index in _PLUGIN_INTEGER_OUTPUTS.get(node.op_type, ()):
        return _INT32
    given = [value.dtype for value in node.inputs if value is not None and value.dtype is not None]
    choices = [*(dtype for dtype in given if dtype.is_floating_point()), _FLOAT, _INT32]
    choices += [ir.DataType.INT64, ir.DataType.BOOL]
    for reader, position in node.outputs[index].uses():
        if is_standard(reader) and (definition := schema(reader.op_type, opset)):
            variable, allowed = formal_type(definition.inputs, position)
            for other, value in enumerate(reader.inputs):
                if value is not None and value.dtype and formal_type(definition.inputs, other)[0] == variable:
                    return value.dtype
            choices = [dtype for dtype in choices if dtype in allowed] or choices
    return choices[0]
