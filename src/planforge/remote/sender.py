"""Giving the remote what it lacks. A file goes after all that it refers to, so a kill does no harm."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from planforge.remote.files import RemoteError, RemoteFiles
from planforge.remote.layout import (
    JOURNALS,
    OBJECTS,
    RECORDS,
    ReleaseContents,
    is_entry,
    pointers_to,
    records_of,
)
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import encode
from planforge.store.journals import LEDGER, Journals, Segment
from planforge.store.manifest import Manifest
from planforge.store.store import Store


class EditedJournalError(RemoteError):
    """A journal that looks edited is not shared."""


class Sender:
    """What is damaged in the store is left out and listed in `problems`. Hold `store.reading()` meanwhile."""

    def __init__(self, files: RemoteFiles, store: Store, project_folder: Path) -> None:
        self.files, self._store, self._project_folder = files, store, project_folder
        self.problems: list[str] = []
        self.objects = self.bytes = self.records = self.entries = 0
        """How much has been sent."""

    def journal(self, name: str, is_thorough: bool = False) -> None:
        """Send the store's new lines, and any segment that the remote has lost.

        With `is_thorough`, also what the remote has lost of the releases that it already lists.
        """
        journals, folder = Journals(self._store.root, name), f"{JOURNALS}/{name}"
        snapshot = journals.read()
        if snapshot.own.damage:
            raise EditedJournalError(
                f"{snapshot.own.damage}. Restore it from a backup, or run `planforge verify --accept-edits`."
            )
        segments = dict(snapshot.segments)
        contents: dict[str, Path | bytes] = {digest: journals.segments.path(digest) for digest in segments}
        lines = [line for line in snapshot.unshared if is_entry(name, line.entry)]
        new = Segment(replace(journals.writer, project=str(self._project_folder)), lines)
        if lines:
            digest = hashlib.sha256(encode(new)).hexdigest()
            segments[digest], contents[digest] = new, encode(new)
        wanted = self._lacking(folder, contents) | (self._altered(folder, contents) if is_thorough else set())
        if name == LEDGER:
            entries = (
                line.entry for each in (segments if is_thorough else wanted) for line in segments[each].lines
            )
            self._releases({record for entry in entries if (record := entry.get("record"))})
        self._upload(folder, {digest: contents[digest] for digest in wanted})
        self.entries += sum(len(segments[digest].lines) for digest in wanted)
        if lines:
            with suppress(OSError):  # a read-only store shares the same lines again, to no effect
                journals.segments.put(new)

    def steps(self, record_ids: Iterable[str], with_objects: bool = True) -> None:
        """Send steps and all that they descend from, with those of their objects that the store still has."""
        steps = self._with_ancestors(record_ids)
        if with_objects:
            self._objects({digest for step in steps for digest in (step.outputs | step.state).values()})
        self._records({record for step in steps for record in (step.id, *records_of(step))})
        self.point(pair for step in steps for pair in pointers_to(step))
        if with_objects:
            self.files.notes.shared.add(step.id for step in steps)

    def document(self, value: object) -> str:
        """Send a record that the store has no use for keeping. Returns its digest."""
        digest = hashlib.sha256(encode(value)).hexdigest()
        self._upload(RECORDS, dict.fromkeys(self._lacking(RECORDS, {digest: encode(value)}), encode(value)))
        return digest

    def point(self, pointers: Iterable[tuple[str, str]]) -> None:
        by_index: dict[str, dict[str, bytes]] = {}
        for index, name in pointers:
            by_index.setdefault(index, {})[name] = b""
        for index, contents in by_index.items():
            self._upload(index, dict.fromkeys(self._lacking(index, contents), b""))

    def _releases(self, record_ids: set[str]) -> None:
        releases = []
        for record_id in record_ids:
            with suppress(ValueError):  # `_records` tells of one that is lost
                releases.append(
                    ReleaseContents.model_validate_json(self._store.records.whole(record_id) or b"")
                )
        files = {digest for release in releases for digest in release.files.values()}
        steps = {step for release in releases for step in release.manifests}
        engines = filter(None, map(self._store.readable, steps))
        self._objects(files)
        self.steps(steps.union(*map(self._store.findings, engines)), with_objects=False)
        self._records({digest for digest in files if self._store.records.path(digest).exists()})
        self._records(record_ids)

    def _with_ancestors(self, record_ids: Iterable[str]) -> list[Manifest]:
        found: dict[str, Manifest | None] = {}
        waiting = list(record_ids)
        while waiting:
            if (record_id := waiting.pop()) not in found:
                try:
                    found[record_id] = step = self._store.manifest(record_id)
                    waiting += step.parents.values()
                except DamagedRecordError:
                    found[record_id] = None
                    self._lost(self._store.records.folder / record_id)
        return list(filter(None, found.values()))

    def _objects(self, digests: Iterable[str]) -> None:
        paths = {digest: path for digest in digests if (path := self._store.objects.path(digest)).exists()}
        whole = {}
        for digest in self._lacking(OBJECTS, paths):
            if self._store.holds(digest):
                whole[digest] = paths[digest]
            else:
                self._lost(paths[digest])
        self._upload(OBJECTS, whole)
        self.objects += len(whole)
        self.bytes += sum(map(_size, whole.values()))

    def _records(self, digests: Iterable[str]) -> None:
        whole = {}
        for digest in digests:
            if self._store.records.whole(digest) is None:
                self._lost(self._store.records.path(digest))
            else:
                whole[digest] = self._store.records.path(digest)
        wanted = self._lacking(RECORDS, whole)
        self._upload(RECORDS, {digest: whole[digest] for digest in wanted})
        self.records += len(wanted)

    def _lacking(self, folder: str, contents: Mapping[str, Path | bytes]) -> set[str]:
        damaged = self.files.notes.damaged.read()
        sizes = {name: _size(content) for name, content in contents.items()}
        return self.files.lacking(folder, sizes) | {
            name for name in contents if f"{folder}/{name}" in damaged
        }

    def _altered(self, folder: str, digests: Iterable[str]) -> set[str]:
        """A store that has a segment never fetches it again, so it would not otherwise see its damage."""
        found = self.files.read([f"{folder}/{digest}" for digest in digests])
        hashed = (hashlib.sha256(data or b"").hexdigest() for data in found.values())
        return {digest for digest, actual in zip(digests, hashed, strict=True) if digest != actual}

    def _upload(self, folder: str, contents: Mapping[str, Path | bytes]) -> None:
        if named := {f"{folder}/{name}": content for name, content in contents.items()}:
            self.files.upload(named)
            self.files.notes.damaged.discard(named)

    def _lost(self, path: Path) -> None:
        if (problem := f"{path} is missing or damaged, so it was not shared") not in self.problems:
            self.problems.append(problem)


def _size(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size
