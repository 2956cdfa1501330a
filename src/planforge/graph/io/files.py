"""Reading and writing ONNX files."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from planforge.graph.io import external
from planforge.graph.io.check import not_onnx, refuse_placeholder, sort_and_check_wiring
from planforge.graph.nodes import (
    RANDOM_OPS,
    all_nodes,
    attribute,
    constant,
    is_custom,
    is_standard,
    opset_of,
    sources,
    weight_bytes,
)
from planforge.graph.passes.quirks import find_quirks
from planforge.graph.signature import Signature
from planforge.runtime.errors import InputError
from planforge.runtime.files import write_atomically
from planforge.runtime.messages import CustomOp, Graph, TensorSpec

ONE_FILE_BYTES = 1 << 30
"""Weights above this size go in a file of their own: protobuf copies all its data, and stops at 2 GiB."""
_PROTOBUF_BYTES = 1 << 31
_NOT_NAMES = {"", "?", "None", "none", "-1"}  # exporters give these to dimensions that are unrelated

# onnx_ir logs warnings for faults that this module reports as errors.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load(path: Path) -> ir.Model:
    """Read a model. Its nodes are sorted, its external weights mapped, and initializers are not inputs."""
    return _read(path)[0]


def read_signature(path: Path) -> Signature:
    return signature_of(*_read(path))


def external_files(path: Path) -> list[str]:
    """The names of a model's files of external data, which need not be there yet."""
    return external.locations(_deserialised(path))


def signature_of(model: ir.Model, external_files: tuple[str, ...] = ()) -> Signature:
    nodes = [node for node in all_nodes(model) if node.op_identifier() not in model.functions]
    names = (f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes if not is_custom(node))
    return Signature(
        inputs=tuple(map(_spec, model.graph.inputs)),
        outputs=tuple(map(_spec, model.graph.outputs)),
        opset=opset_of(model),
        operators=dict(sorted(Counter(names).items())),
        custom_ops=tuple(dict.fromkeys(_custom_op(node) for node in nodes if is_custom(node))),
        external_files=external_files,
        foldable=_foldable(model),
        quirks=find_quirks(model),
        scaled_inputs=tuple(value.name or "" for value in model.graph.inputs if _is_scaled(value)),
        metadata=dict(model.metadata_props),
    )


def save(model: ir.Model, folder: Path) -> Graph:
    """Write `model.onnx`, and a big model's weights beside it. The same model gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = None
    if is_big(model):
        model = model.clone()
        weights = external.detach(model, folder)
    write_atomically(folder / "model.onnx", to_bytes(model))
    return Graph(folder / "model.onnx", weights)


def is_big(model: ir.Model) -> bool:
    return weight_bytes(model) > ONE_FILE_BYTES


def to_bytes(model: ir.Model) -> bytes:
    data: bytes = ir.serde.serialize_model(model).SerializeToString(deterministic=True)
    return data


def _deserialised(path: Path) -> ir.Model:
    proto = _parse(path)
    try:
        return ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise InputError(f"{path} is not a valid ONNX model: {error}. Export it again.") from error


def _read(path: Path) -> tuple[ir.Model, tuple[str, ...]]:
    model = _deserialised(path)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _normalise_interface(model, path)
    try:
        sort_and_check_wiring(model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return model, external.attach(model, path)


def _parse(path: Path) -> onnx.ModelProto:
    refuse_placeholder(path)
    if path.stat().st_size >= _PROTOBUF_BYTES:
        raise not_onnx(path)
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise not_onnx(path) from None
    # A file cut between two fields still parses. The opsets are written after the graph.
    if not proto.graph.output or not proto.opset_import or not _is_intact(proto):
        raise not_onnx(path)
    return proto


def _is_intact(message: Message) -> bool:
    """Catch damage that protobuf lets through: names that are not UTF-8, and tensors of the wrong size."""
    if isinstance(message, onnx.TensorProto):
        has_name = isinstance(message.name, str)
        return has_name and _is_valid_tensor(message) and all(map(_is_intact, message.external_data))
    if isinstance(message, onnx.AttributeProto) and not message.type:
        return False
    for field, value in message.ListFields():
        items = (value,) if isinstance(value, Message | str | bytes | int | float) else value
        if field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in items):
            return False
        if field.type == field.TYPE_MESSAGE and not all(map(_is_intact, items)):
            return False
    return True


def _is_valid_tensor(tensor: onnx.TensorProto) -> bool:
    if not tensor.data_type or tensor.data_type not in onnx.TensorProto.DataType.values():
        return False
    if tensor.data_location == tensor.EXTERNAL:
        return min(tensor.dims, default=0) >= 0
    try:
        ir.serde.TensorProtoTensor(tensor).numpy()
    except ValueError:
        return False
    return True


def _normalise_interface(model: ir.Model, path: Path) -> None:
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # earlier versions list initializers as inputs
    for value in (*graph.inputs, *graph.outputs):
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            raise InputError(
                f"{path}: {value.name!r} is a {value.type}, and TensorRT takes and returns only tensors. "
                "Export the model with tensors as its inputs and outputs."
            )
        if value.shape is not None:
            value.shape = ir.Shape([_dimension(size) for size in value.shape])
    for value in graph.inputs:
        if value.dtype is None or value.shape is None:
            raise InputError(
                f"{path}: input {value.name!r} has no type or no rank, and TensorRT needs both. "
                "Export the model with a shape for it; its dimensions may be dynamic."
            )


def _dimension(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size if size > 0 else None
    return None if size.value in _NOT_NAMES else size.value


def _spec(value: ir.Value) -> TensorSpec:
    # An output of a custom op often has no declared type. TensorRT takes it for FP32.
    dtype = (value.dtype or ir.DataType.FLOAT).numpy().name
    return TensorSpec(value.name or "", dtype, tuple(map(_dimension, value.shape or ())))


def _foldable(model: ir.Model) -> tuple[str, ...]:
    """The op types whose every node reads only constants and shapes."""
    dynamic = {value for graph in model.graphs() for value in graph.inputs}
    dynamic.update(value for function in model.functions.values() for value in function.inputs)
    every, needed = set(), set()
    for node in all_nodes(model):
        every.add(node.op_type)
        reads_data = node.op_type not in ("Shape", "Size") and not dynamic.isdisjoint(sources(node))
        if reads_data or not is_standard(node) or node.op_type in RANDOM_OPS:
            dynamic.update(node.outputs)
            needed.add(node.op_type)
    return tuple(sorted(every - needed))


def _is_scaled(value: ir.Value) -> bool:
    """Whether the graph divides this input by 255."""
    for reader in value.consumers():
        if reader.op_type in ("Cast", "Transpose", "Gather", "Identity"):
            return _is_scaled(reader.outputs[0])
        factors = [array for array in map(constant, reader.inputs) if array is not None and array.size <= 3]
        wanted = {"Div": 255, "Mul": 1 / 255}.get(reader.op_type)
        if wanted and factors and np.allclose(factors[0], wanted, rtol=0.01):
            return True
    return False


def _custom_op(node: ir.Node) -> CustomOp:
    version, namespace = attribute(node, "plugin_version", "1"), attribute(node, "plugin_namespace", "")
    return CustomOp(node.op_type, str(version), str(namespace), node.domain)
