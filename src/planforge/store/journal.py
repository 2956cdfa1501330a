"""An append-only file of JSON lines that shows if it was edited.

Each line holds the SHA-256 of the one before it, and a seal beside the file holds that of the last. A line
counts once it is whole, and the seal follows it, so a kill at any point loses at most the line under way.
"""

import getpass
import hashlib
import json
import os
import socket
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from planforge.runtime.files import read_or_empty, sync, write_atomically
from planforge.store.documents import encode
from planforge.store.manifest import timestamp

_START = "0" * 64
# Read off the raw line, so that checking the chain parses no JSON. `_previous` sorts before other keys.
_LINK = slice(len('{"_previous":"'), len('{"_previous":"') + 64)
_ACCEPTED = b'"accepted_edits":'


def whoami() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class JournalSnapshot:
    """A journal as it was at one moment."""

    path: Path
    lines: list[bytes]
    seal: str

    def entries(self) -> list[dict[str, Any]]:
        """The entries, oldest first. Garbled lines are left out."""
        lines = [line for line in self.lines if _ACCEPTED not in line]
        try:
            parsed = json.loads(b"[%b]" % b",".join(lines))  # twice as quick as line by line
        except ValueError:
            parsed = map(_parsed, lines)
        return [entry for entry in parsed if isinstance(entry, dict) and entry.pop("_previous", None)]

    def identified(self) -> dict[str, dict[str, Any]]:
        """The same entries, by the digests of their lines."""
        parsed = zip(self.digests[1:], self.lines, map(_parsed, self.lines), strict=True)
        return {
            digest: entry
            for digest, line, entry in parsed
            if _ACCEPTED not in line and isinstance(entry, dict) and entry.pop("_previous", None)
        }

    @cached_property
    def digests(self) -> list[str]:
        return [_START, *map(_digest, self.lines)]

    @property
    def is_sealed(self) -> bool:
        """Whether the seal matches a line. Later lines are from writers that were killed or are at work."""
        return self.seal in self.digests if self.seal else not self.lines

    @cached_property
    def damage(self) -> str | None:
        """Why the journal looks edited, or None. Edits that were accepted do not count."""
        for index in range(self._accepted_up_to, len(self.lines)):
            if self.lines[index][_LINK] != self.digests[index].encode():
                return f"{self.path} was edited: line {index + 1} does not follow from the one before it"
        return None if self.is_sealed else f"{self.path} was edited: its last lines were changed or removed"

    @property
    def was_edited(self) -> bool:
        """Whether it was ever edited, even if the edits were accepted."""
        return bool(self.damage or self._accepted_up_to)

    @cached_property
    def _accepted_up_to(self) -> int:
        for index in reversed(range(len(self.lines))):
            claim = self.lines[index].partition(_ACCEPTED + b'"')[2][:64]
            if claim and claim == _digest(b"\n".join(self.lines[:index])).encode():
                return index + 1
        return 0


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


@dataclass(frozen=True)
class Journal:
    path: Path

    def read(self) -> JournalSnapshot:
        seal = read_or_empty(self._seal).decode(errors="replace").strip()  # first, so it cannot be newer
        *lines, tail = read_or_empty(self.path).split(b"\n")  # an editor may drop the last newline
        return JournalSnapshot(self.path, [*lines, tail] if _parsed(tail) else lines, seal)

    def append(self, *entries: dict[str, Any]) -> None:
        """Add entries, with who and when."""
        with self._lock():
            self._append(self.read(), *entries)

    def accept_edits(self) -> None:
        """Put on record that the journal, as it now stands, is to be believed."""
        with self._lock():
            snapshot = self.read()
            if snapshot.damage:
                digest = _digest(b"\n".join(snapshot.lines))
                self._append(snapshot, {"accepted_edits": digest, "was": snapshot.damage})

    def _append(self, snapshot: JournalSnapshot, *entries: dict[str, Any]) -> None:
        if not (snapshot.seal or snapshot.lines):
            write_atomically(self._seal, _START.encode())
        # After an edit at the end, chain to what the seal remembers: a new line must not hide the gap.
        previous = snapshot.digests[-1] if snapshot.is_sealed else _digest(snapshot.seal.encode())
        by = whoami()
        with self.path.open("ab") as file:
            whole = sum(map(len, snapshot.lines)) + len(snapshot.lines)
            if file.tell() < whole:
                file.write(b"\n")
            else:
                file.truncate(whole)  # half a line that a kill left
            for entry in entries:
                line = encode({"_previous": previous, "time": timestamp(), "by": by, **entry})
                file.write(line + b"\n")
                previous = _digest(line)
        sync(self.path)
        write_atomically(self._seal, previous.encode())

    @property
    def _seal(self) -> Path:
        return self.path.with_suffix(".seal")

    def _lock(self) -> FileLock:
        return FileLock(self.path.parent / "locks" / self.path.name)
