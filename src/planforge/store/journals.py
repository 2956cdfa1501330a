"""A store's own journal together with those of the other stores that share its remote.

A store appends only to its own. What it shares are segments: runs of its lines, each a document named by its
SHA-256. No writer ever replaces another's file, and a line counts once however many segments hold it. So
writers need no names of their own, and a copy of a store may go its own way.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from planforge.store.blobs import DamagedRecordError, Records
from planforge.store.documents import digest_of, typed
from planforge.store.journal import Journal, JournalSnapshot
from planforge.store.manifest import timestamp

LEDGER, REVOCATIONS = "ledger", "revocations"

Clock = tuple[str, int]
"""A hybrid logical clock: the latest time that a writer had seen, and how many lines have followed it."""


@dataclass(frozen=True)
class Writer:
    """Where a store was when it shared a segment."""

    machine: str
    """Its host name, `~` and a hash. No SSH host has such a name, so it is never contacted."""
    store: str
    project: str = field(default="", compare=False)
    """The project's folder."""


@dataclass(frozen=True)
class SharedLine:
    id: str
    clock: Clock
    entry: dict[str, Any]


@dataclass(frozen=True)
class Segment:
    writer: Writer
    lines: list[SharedLine]


@dataclass(frozen=True)
class MergedSnapshot:
    """All writers' journals as they were at one moment."""

    own: JournalSnapshot
    segments: dict[str, Segment]
    damaged: list[Path]
    """Segments that are not what was fetched."""

    def entries(self) -> list[dict[str, Any]]:
        return [entry for entry, _ in self.written]

    @cached_property
    def written(self) -> list[tuple[dict[str, Any], Writer | None]]:
        """Each entry with its writer, which is None for this store. None precedes one that its writer saw."""
        if not self.segments:
            return [(entry, None) for entry in self.own.entries()]
        lines: dict[str, tuple[SharedLine, Writer | None]] = {
            line.id: (line, segment.writer) for segment in self.segments.values() for line in segment.lines
        }
        lines |= {line.id: (line, None) for line in self._own_lines()}
        ordered = sorted(lines.values(), key=lambda pair: (pair[0].clock, pair[0].id))
        return [(line.entry, writer) for line, writer in ordered]

    @property
    def unshared(self) -> list[SharedLine]:
        """This store's lines that no segment holds."""
        shared = {line.id for segment in self.segments.values() for line in segment.lines}
        return [line for line in self._own_lines() if line.id not in shared]

    @property
    def damage(self) -> str | None:
        """Why a journal looks edited, or None."""
        edited = (f"{path} was edited: `planforge pull` fetches it again" for path in self.damaged)
        return self.own.damage or next(edited, None)

    def _own_lines(self) -> Iterator[SharedLine]:
        clock: Clock = ("", 0)
        for digest, entry in self.own.identified().items():
            match entry:
                case {"after": [str(time), int(count)]}:
                    clock = max(clock, (time, count))
                case {"time": str(time)}:
                    clock = max((clock[0], clock[1] + 1), (time, 0))
                    yield SharedLine(digest, clock, entry)


class Journals:
    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        self.path = root / f"{name}.jsonl"
        self.segments = Records(root / "journals" / name)
        self._own = Journal(self.path)

    @cached_property
    def writer(self) -> Writer:
        """This store."""
        return Writer(_machine(), str(self.path.parent.resolve()))

    def read(self) -> MergedSnapshot:
        return MergedSnapshot(self._own.read(), *self._read_segments())

    def append(self, entry: dict[str, Any]) -> None:
        """If this machine's clock is behind another writer's, a line first says what the entry follows."""
        segments, _ = self._read_segments()
        latest = max((line.clock for each in segments.values() for line in each.lines), default=("", 0))
        self._own.append(*([{"after": latest}] if latest[0] >= timestamp() else []), entry)

    def accept_edits(self) -> None:
        """An edited segment cannot be believed, so it is dropped. The next pull fetches it again."""
        self._own.accept_edits()
        for path in self._read_segments()[1]:
            self._own.append({"dropped_segment": path.name})
            path.unlink(missing_ok=True)

    def _read_segments(self) -> tuple[dict[str, Segment], list[Path]]:
        segments, damaged = {}, []
        for digest in sorted(self.segments.digests()):
            try:
                segments[digest] = typed(Segment, self.segments.get(digest))
            except (DamagedRecordError, ValueError):
                damaged.append(self.segments.path(digest))
        return segments, damaged


def _machine() -> str:
    """Boards flashed from one image share a host name, and containers of one image share a machine ID."""
    name, machine_id = socket.gethostname(), ""
    with suppress(OSError, ValueError):
        machine_id = Path("/etc/machine-id").read_text()
    return f"{name}~{digest_of([name, machine_id])[:6]}"
