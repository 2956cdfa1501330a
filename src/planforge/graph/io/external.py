"""ONNX external data: reading weights from files beside a model, and writing a big model's weights."""

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.graph.io.check import refuse_placeholder
from planforge.graph.nodes import all_nodes, initializers
from planforge.runtime.errors import InputError
from planforge.runtime.files import TEMPORARY_PREFIX, sha256, sync

_INLINE_BYTES = 1024  # smaller tensors stay in the ONNX file, where shape inference can read them
_MAPPED_BYTES = 1 << 20  # smaller files are read: a mapping holds a descriptor, and there may be thousands
_ALIGNMENT = 4096


def locations(model: ir.Model) -> list[str]:
    """The files that `attach` would read, as the model names them."""
    tensors: list[object] = [value.const_value for value in initializers(model)]
    tensors += [attribute.value for node in all_nodes(model) for attribute in node.attributes.values()]
    return sorted(
        {os.path.normpath(each.location) for each in tensors if isinstance(each, ir.ExternalTensor)}
    )


def attach(model: ir.Model, path: Path) -> tuple[str, ...]:
    """Check and map the external weights of a model just read from `path`. Returns their files' names."""
    files: dict[str, np.ndarray] = {}

    def mapped(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        name = os.path.normpath(tensor.location)
        if name not in files:
            files[name] = _contents(_locate(name, path))
        return _view(tensor, files[name], path.parent / name)

    for value in initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = mapped(value.const_value)
    for node in all_nodes(model):
        for attribute in list(node.attributes.values()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, mapped(attribute.value))
    return tuple(sorted(files))


def detach(model: ir.Model, folder: Path) -> Path:
    """Move the model's weights to a file in `folder` that is named by its SHA-256."""
    places = {}
    partial = folder / f"{TEMPORARY_PREFIX}weights-{os.getpid()}"
    try:
        with partial.open("wb") as file:
            for value in initializers(model):
                tensor = value.const_value
                if tensor is not None and not tensor.dtype.is_string() and tensor.nbytes > _INLINE_BYTES:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    places[value] = tensor, file.tell()
                    tensor.tofile(file)  # type: ignore[attr-defined]
        sync(partial)
        weights = partial.replace(folder / sha256(partial))
    finally:
        partial.unlink(missing_ok=True)
    for value, (tensor, offset) in places.items():
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            weights.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
        )
    return weights


def _locate(name: str, model_path: Path) -> Path:
    path = model_path.parent / name
    # In a Hugging Face cache the model and its weights are both links into one folder of blobs.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    leaves = Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name
    if leaves or not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders):
        raise InputError(
            f"{model_path} keeps weights in {name!r}, which is outside its folder. "
            "Save the model again with its external data beside it."
        )
    if not path.exists():
        raise InputError(
            f"{model_path} keeps its weights in {name!r}, which is missing. Copy that file beside the model."
        )
    refuse_placeholder(path)
    return path


def _contents(path: Path) -> np.ndarray:
    if path.stat().st_size < _MAPPED_BYTES:
        return np.fromfile(path, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def _view(tensor: ir.ExternalTensor, contents: np.ndarray, path: Path) -> ir.TensorProtocol:
    start = tensor.offset or 0
    end = start + tensor.nbytes
    if start < 0 or end > contents.size:
        raise InputError(
            f"{path} is truncated or belongs to another model: it has {contents.size:,} bytes, and "
            f"{tensor.name!r} lies at {start:,} to {end:,}. Export or copy it again."
        )
    data = contents[start:end]
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape, name=tensor.name)
    return ir.Tensor(data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), name=tensor.name)
