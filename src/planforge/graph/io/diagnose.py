"""Saying what a file is when it was given as an ONNX model and is not one."""

import zipfile
from pathlib import Path

from planforge.runtime.errors import InputError
from planforge.runtime.files import LFS_POINTER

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
