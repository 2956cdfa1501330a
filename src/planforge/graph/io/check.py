"""Refusing a file that is not ONNX, and a graph that breaks ONNX's rules, with an error that says why.

onnx.checker.check_model is too strict: it refuses plugins in the default domain, outputs without a shape, and
any model above 2 GB, all of which TensorRT accepts.
"""

import zipfile
from pathlib import Path

import onnx
import onnx_ir as ir

from planforge.graph.nodes import all_nodes, describe, is_standard, opset_of, schema, subgraphs
from planforge.runtime.errors import InputError
from planforge.runtime.files import LFS_POINTER

OLDEST_OPSET = 7

_EXPORT = "Export it to ONNX first, with torch.onnx.export or optimum-cli"
_PYTORCH = f"a PyTorch checkpoint. {_EXPORT}"
_PLAN = "a TensorRT engine (a plan). Name the ONNX file that it was built from"
_BY_FIRST_BYTES = {
    (b"ftrt", b"ptrt", b"vtrt"): _PLAN,
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        f"a Python pickle, such as an old PyTorch checkpoint, which is never loaded. {_EXPORT}"
    ),
    (b"\x89HDF",): "an HDF5 file, such as a Keras model. Convert it with tf2onnx first",
    (b"GGUF",): f"a GGUF file. {_EXPORT}",
    (b"\x1f\x8b",): "a gzip archive. Unpack it first",
    (b"TRT-",): "a TensorRT calibration cache. Name the model that it was made for",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, as a failed download leaves. Download it again",
}
_BY_FILE_IDENTIFIER = {
    b"TFL3": "a TensorFlow Lite model. Convert it with tf2onnx first",
    b"ORTM": "in ONNX Runtime's own .ort format. Name the ONNX file that it was made from",
}


def refuse_placeholder(path: Path) -> None:
    """Refuse a model or weights file that is absent, unreadable or only a pointer to the real one."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; expected a file. Name the .onnx file itself.")
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which does not exist. Restore that file.")
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a regular file. Check the path.")
    if _head(path).startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def not_onnx(path: Path) -> InputError:
    """The error for a file that did not parse as a whole ONNX model."""
    head = _head(path)
    if not head:
        return InputError(f"{path} is empty; expected an ONNX model. Export or copy it again.")
    if kind := _recognise(path, head):
        return InputError(f"{path} is not an ONNX model but {kind}.")
    # Every model starts with field 1, its IR version.
    state = "a truncated or damaged ONNX model" if head[0] == 0x08 else "not an ONNX model"
    return InputError(f"{path} is {state} ({path.stat().st_size:,} bytes). Export or copy it again.")


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1 << 16)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error


def _recognise(path: Path, head: bytes) -> str | None:
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < 1 << 32:
        return f"a safetensors file, which holds weights and no graph. {_EXPORT}"
    if head[4:5] == b"{":  # Ultralytics puts a length and that much JSON before the plan
        head = head[4 + int.from_bytes(head[:4], "little") :]
    if head.startswith(b"PK\x03\x04"):
        return _PYTORCH if _holds_pickle(path) else "a ZIP archive. Unpack it first"
    by_start = (kind for starts, kind in _BY_FIRST_BYTES.items() if head.startswith(starts))
    return next(by_start, _BY_FILE_IDENTIFIER.get(head[4:8]))


def _holds_pickle(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return b"data.pkl" in _head(path)


def sort_and_check_wiring(model: ir.Model) -> None:
    """Sort the nodes topologically, in place. Refuse undefined tensors and cycles."""
    for node in all_nodes(model):
        for value in node.inputs:
            if value is not None and not _is_defined(value):
                raise _invalid(f"{describe(node)} reads {value.name!r}, which nothing produces")
    for value in model.graph.outputs:
        if not _is_defined(value):
            raise _invalid(f"nothing produces its output {value.name!r}")
    try:
        model.graph.sort()
    except ValueError:
        raise _invalid("its nodes form a cycle") from None


def check_nodes(model: ir.Model) -> None:
    opset, newest = opset_of(model), onnx.defs.onnx_opset_version()
    for node in filter(is_standard, model.graph.all_nodes()):
        if not OLDEST_OPSET <= opset <= newest:
            raise InputError(
                f"The model uses opset {opset}; expected {OLDEST_OPSET} to {newest}. Export it with opset 17."
            )
        if node.op_type != "Constant" and not subgraphs(node):
            _check_node(node, opset)


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _check_node(node: ir.Node, opset: int) -> None:
    # TensorRT accepts an op that is newer than the model's opset, such as LayerNormalization in opset 13.
    while schema(node.op_type, opset) is None:
        opset += 1
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(ir.serde.serialize_node(node), context)
    except onnx.checker.ValidationError as error:
        raise _invalid(f"{describe(node)}: {str(error).splitlines()[0].strip(' .')}") from None


def _invalid(reason: str) -> InputError:
    return InputError(f"The model is not valid: {reason}. Export it again.")
