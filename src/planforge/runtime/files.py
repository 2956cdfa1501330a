"""Hashing a file, and writing one so that a crash leaves either the old contents or the new."""

from __future__ import annotations

import hashlib
import os
import secrets
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

TEMPORARY_PREFIX = ".partial-"
_ABANDONED_SECONDS = 600
LFS_POINTER = b"version https://git-lfs"


def expanded(path: os.PathLike[str] | str) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this leaves an unknown user's `~name` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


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
