"""Folders of read-only files named by their SHA-256."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import read_or_empty, replacing, sha256, sync
from planforge.store.documents import encode

_READ_ONLY = 0o444
is_digest = re.compile("[0-9a-f]{64}").fullmatch


class DamagedRecordError(PlanforgeError):
    """A record is gone, or is not what was written."""


@dataclass(frozen=True)
class Blobs:
    """The folder is flat, so that a stored ONNX file finds its weights beside it under their digest.

    Putting a file always replaces the one there, which is how a damaged one heals.
    """

    folder: Path

    def path(self, digest: str) -> Path:
        if not is_digest(digest):  # a record from a remote may name any path
            raise DamagedRecordError(f"A record names the file {digest!r}, which is no SHA-256.")
        return self.folder / digest

    def digests(self) -> Iterator[str]:
        return (path.name for path in self.folder.glob("[0-9a-f]" * 64))

    def put_bytes(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        with replacing(self.path(digest)) as temporary:
            temporary.write_bytes(data)
            temporary.chmod(_READ_ONLY)
        return digest


class Objects(Blobs):
    """What steps make: graphs, caches, engines. `gc` frees those that nothing needs."""

    def take(self, path: Path) -> str:
        """Move in a file from the store's own scratch space."""
        digest = sha256(path)
        self._move_in(path, digest)
        return digest

    def take_if(self, path: Path, digest: str) -> bool:
        """The same, but only if it has this digest."""
        if is_right := sha256(path) == digest:
            self._move_in(path, digest)
        return is_right

    def _move_in(self, path: Path, digest: str) -> None:
        path.chmod(_READ_ONLY)
        sync(path)
        self.folder.mkdir(exist_ok=True)
        path.replace(self.path(digest))
        sync(self.folder)

    def copy_out(self, digest: str, destination: Path) -> None:
        """Write an object somewhere else, whole and verified or not at all."""
        with replacing(destination) as temporary:
            if self.path(digest).exists():
                shutil.copyfile(self.path(digest), temporary)
            if not temporary.exists() or sha256(temporary) != digest:
                raise PlanforgeError(
                    f"The store's copy of {destination.name} ({digest[:12]}) is missing or damaged. "
                    "Run `planforge verify`, then `planforge build`."
                )


class Records(Blobs):
    """JSON documents that lineage rests on: manifests, dataset listings. They are kept for ever."""

    def put(self, value: Any) -> str:
        return self.put_bytes(encode(value))

    def whole(self, digest: str) -> bytes | None:
        """A record's bytes, or None if it is missing or damaged."""
        data = read_or_empty(self.path(digest))
        return data if hashlib.sha256(data).hexdigest() == digest else None

    def get(self, digest: str) -> Any:
        if (data := self.whole(digest)) is None:
            raise DamagedRecordError(
                f"The record {self.path(digest)} is missing or damaged. Restore it from a backup, "
                "or run `planforge build` to make again what is current."
            )
        return json.loads(data)
