"""Reading and hashing a file, and writing one so that a crash leaves either the old contents or the new."""

from __future__ import annotations

import codecs
import hashlib
import os
import secrets
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from planforge.runtime.errors import InputError

TEMPORARY_PREFIX = ".partial-"
_ABANDONED_SECONDS = 600
LFS_POINTER = b"version https://git-lfs"


def expanded(path: os.PathLike[str] | str) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this leaves an unknown user's `~name` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path | str) -> str:
    """A text file of the user's, however their editor saved it."""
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


def sha256(path: Path | str, offset: int = 0) -> str:
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        file.seek(offset)
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary name to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def read_or_empty(path: Path) -> bytes:
    """A file's content, or no bytes if there is no such file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def abandoned_partials(folder: Path) -> Iterator[Path]:
    """The temporary files of killed writers. A recent one is left out, since its writer may be at work."""
    for path in folder.glob(TEMPORARY_PREFIX + "*"):
        with suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS:
                yield path
