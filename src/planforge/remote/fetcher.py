"""Taking files from the remote into the store. Each is checked by its hash before it gets its name there."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from planforge.remote.files import RemoteError, RemoteFiles
from planforge.remote.layout import (
    FINDINGS,
    JOURNALS,
    OBJECTS,
    RECORDS,
    RESULTS,
    ReleaseContents,
    is_entry,
    manifest_from,
    pointed_at,
    records_of,
)
from planforge.store.blobs import is_digest
from planforge.store.documents import typed
from planforge.store.journals import LEDGER, Journals, Segment
from planforge.store.manifest import Manifest
from planforge.store.store import Store

HEALING = (
    "To replace a file on the remote, delete it there and run `planforge push` on a machine that has it."
)


class Fetcher:
    """A record that is missing or unsound on the remote is left out and listed in `problems`."""

    def __init__(self, files: RemoteFiles, store: Store) -> None:
        self.files, self._store = files, store
        self.problems: list[str] = []
        self.objects = self.bytes = self.records = self.entries = 0
        """How much has been fetched."""
        self._manifests: dict[str, Manifest | None] = {}
        self._complete: dict[str, bool] = {}

    def journal(self, name: str) -> None:
        """Fetch the segments that the store lacks. One that is unsound raises, once the others are in."""
        journals, folder = Journals(self._store.root, name), f"{JOURNALS}/{name}"
        listed = filter(is_digest, self.files.finished(folder))
        wanted = [digest for digest in listed if journals.segments.whole(digest) is None]
        found = self._checked(folder, wanted)
        sound = {digest: segment for digest, data in found.items() if (segment := _segment(name, data))}
        if name == LEDGER:
            known = journals.read().segments
            lines = (line for segment in (known | sound).values() for line in segment.lines)
            records = {record for line in lines if (record := line.entry.get("record"))}
            self.releases([each for each in records if not self._store.records.path(each).exists()])
        for digest, segment in sound.items():
            with self._writing():
                journals.segments.put_bytes(found[digest])
            self.entries += len(segment.lines)
        if unsound := [f"{self.files.url}/{folder}/{digest}" for digest in wanted if digest not in sound]:
            raise RemoteError(
                f"Part of the {name} on the remote is damaged, or is from a later planforge: "
                f"{', '.join(unsound)}. Run `planforge push` on a machine that has pulled it before. If none "
                "has, delete it there, and its entries are lost."
            )

    def releases(self, record_ids: Collection[str]) -> None:
        """Their records, provenance and lineage. A release's record comes last, to vouch for the rest."""
        found, contents = self._read(record_ids), {}
        for record_id, data in found.items():
            try:
                contents[record_id] = ReleaseContents.model_validate_json(data)
            except ValueError:
                self.problems.append(f"{self._url(RECORDS, record_id)} does not describe a release")
        if not contents:
            return
        steps = {step for release in contents.values() for step in release.manifests}
        findings = pointed_at(self.files.listing(FINDINGS))
        self.lineage(steps | {finding for engine, finding in findings if engine in steps})
        files = {digest for release in contents.values() for digest in release.files.values()}
        self._keep(self._read(files, are_optional=True))
        whole = (
            each for each, release in contents.items() if all(map(self._complete.get, release.manifests))
        )
        self._keep({record_id: found[record_id] for record_id in whole})

    def all_lineage(self) -> None:
        self.lineage({step for _, step in pointed_at(self.files.listing(RESULTS))})

    def listed(self, index: str, subject: str) -> Iterator[Manifest]:
        """The steps that an index lists for a subject, newest first, each with its lineage fetched."""
        for _, record_id in pointed_at(self.files.listing(f"{index}/{subject}")):
            yield from self.lineage([record_id])

    def lineage(self, record_ids: Collection[str]) -> list[Manifest]:
        """Fetch steps with all that they descend from. Those whose lineage is whole join the store's."""
        data, wanted = dict[str, bytes](), set(record_ids)
        while wanted := wanted - self._manifests.keys():
            data |= self._read(wanted)
            self._manifests |= {each: self._parsed(each, data.get(each)) for each in wanted}
            steps = filter(None, map(self._manifests.get, wanted))
            wanted = {parent for step in steps for parent in step.parents.values()}
        new = [step for each in data if (step := self._manifests[each])]
        own = {step.id for step in new if self._store.records.path(step.id).exists()}
        self._keep(others := self._read({record for step in new for record in records_of(step)}))

        def adopt(record_id: str) -> bool:
            if record_id not in self._complete:
                step = self._manifests[record_id]
                is_whole = (
                    step and records_of(step) <= others.keys() and all(map(adopt, step.parents.values()))
                )
                if step and is_whole:
                    self._keep({record_id: data[record_id]})
                    with self._writing():
                        self._store.index(step)
                self._complete[record_id] = bool(is_whole)
            return self._complete[record_id]

        self.files.notes.shared.add([step.id for step in new if adopt(step.id) and step.id not in own])
        return [step for each in record_ids if adopt(each) and (step := self._manifests[each])]

    def fetch_objects(self, digests: Iterable[str]) -> set[str]:
        """Returns those that the store still lacks."""
        lacking = {digest for digest in digests if is_digest(digest) and not self._store.holds(digest)}
        if not lacking:
            return lacking
        with self._writing(), self._store.scratch() as scratch:
            self.files.download({f"{OBJECTS}/{digest}": scratch / digest for digest in lacking})
            for path in [scratch / digest for digest in sorted(lacking) if (scratch / digest).exists()]:
                size = path.stat().st_size
                if self._store.objects.take_if(path, path.name):
                    lacking.remove(path.name)
                    self.objects, self.bytes = self.objects + 1, self.bytes + size
                else:
                    self._damaged(OBJECTS, path.name)
        return lacking

    def documents(self, digests: Collection[str]) -> dict[str, bytes]:
        """Records that the store has no use for keeping."""
        return self._checked(RECORDS, digests)

    def _read(self, digests: Collection[str], are_optional: bool = False) -> dict[str, bytes]:
        own = {digest: data for digest in digests if (data := self._store.records.whole(digest)) is not None}
        return own | self._checked(RECORDS, set(digests) - own.keys(), are_optional)

    def _checked(self, folder: str, digests: Collection[str], are_optional: bool = False) -> dict[str, bytes]:
        found, whole = self.files.read([f"{folder}/{digest}" for digest in digests]), {}
        for digest, data in zip(digests, found.values(), strict=True):
            if data is None:
                self.problems += [] if are_optional else [f"{self._url(folder, digest)} is missing"]
            elif hashlib.sha256(data).hexdigest() == digest:
                whole[digest] = data
            else:
                self._damaged(folder, digest)
        return whole

    def _parsed(self, record_id: str, data: bytes | None) -> Manifest | None:
        try:
            return None if data is None else manifest_from(record_id, json.loads(data))
        except ValueError:
            self.problems.append(f"{self._url(RECORDS, record_id)} is no manifest that this planforge reads")
            return None

    def _keep(self, records: dict[str, bytes]) -> None:
        for digest, data in records.items():
            if self._store.records.whole(digest) is None:
                with self._writing():
                    self._store.records.put_bytes(data)
                self.records += 1

    def _damaged(self, folder: str, digest: str) -> None:
        self.problems.append(f"{self._url(folder, digest)} is damaged: it does not have that SHA-256")
        self.files.notes.damaged.add([f"{folder}/{digest}"])

    def _url(self, folder: str, digest: str) -> str:
        return f"{self.files.url}/{folder}/{digest}"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._store.create()
            with self._store.reading():
                yield
        except OSError as error:
            raise RemoteError(
                f"What {self.files.url} has cannot be kept in the store ({error}). Check that "
                f"{self._store.root} can be written and has room."
            ) from None


def _segment(journal: str, data: bytes) -> Segment | None:
    with suppress(ValueError):
        segment = typed(Segment, json.loads(data))
        is_sound = "~" in segment.writer.machine and all(
            is_entry(journal, each.entry) for each in segment.lines
        )
        return segment if is_sound else None
    return None
