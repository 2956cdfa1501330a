"""Queries on the nodes and values of a graph."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

# ONNX Runtime runs these although the standard has no such op, or no longer has.
_CONTRIB_DOMAINS = ("com.microsoft", "com.ms.", "ai.onnx.ml", "ai.onnx.preview")
_CONTRIB_OPS = {"Affine", "Crop", "ImageScaler", "ParametricSoftplus", "ScaledTanh"}
_CONTRIB_OPS |= {"SimplifiedLayerNormalization"}

RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
RANDOM_OPS |= {"RandomUniform", "RandomUniformLike"}

Dimension = int | str | None
_Formal = onnx.defs.OpSchema.FormalParameter


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, in subgraphs and functions too. The caller may replace nodes while iterating."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in initializers(model) if value.const_value is not None)


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def is_standard(node: ir.Node) -> bool:
    return node.domain == "" and onnx.defs.has(node.op_type) and node.op_type not in _CONTRIB_OPS


def is_contrib(node: ir.Node) -> bool:
    return node.domain.startswith(_CONTRIB_DOMAINS) or (node.domain == "" and node.op_type in _CONTRIB_OPS)


def is_custom(node: ir.Node) -> bool:
    """Whether the node needs a TensorRT plugin. Inline the model's functions first: calls look custom."""
    return not is_standard(node) and not is_contrib(node)


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 1)


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input, or None where an optional one is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The contents of an initializer or of a Constant node's output."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name or node.outputs[0].name!r}"


def required(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that is not optional. `check_nodes` has already refused a model that lacks one."""
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [item.value for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def sources(node: ir.Node) -> Iterator[ir.Value]:
    """The values that a node reads, including those that its subgraphs read."""
    return (value for reader in (node, *inner_nodes(node)) for value in reader.inputs if value is not None)


def dimensions(value: ir.Value | None) -> list[Dimension] | None:
    """A value's shape as numbers, names and Nones, or None if even its rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else size.value for size in value.shape]


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    known = value is not None and value.shape is not None and value.shape.is_static()
    return value.shape.numpy() if known else None  # type: ignore[union-attr]


def show(shape: Sequence[Dimension] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


@functools.cache
def schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The definition of a standard op, or None in an opset from before it existed."""
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def formal_type(formals: Sequence[_Formal], index: int) -> tuple[str, set[ir.DataType]]:
    """The type variable of an input or output, and the types that it allows. The last may be variadic."""
    formal = formals[min(index, len(formals) - 1)]
    allowed = formal.types
    return formal.type_str, {dtype for dtype in ir.DataType if f"tensor({dtype.name.lower()})" in allowed}
