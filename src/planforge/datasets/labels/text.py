"""Label files as text, however the user's editor saved them."""

import codecs
from pathlib import Path

from planforge.runtime.errors import InputError
from planforge.runtime.files import LFS_POINTER


def read_text(path: Path | str) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its path") from None
    if data.startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8 text") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes; unpack it if it is packed, or save it as UTF-8 text")
    return text
