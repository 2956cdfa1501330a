"""From a file, a digest or a release to its lineage, as far as the hosts that it is live on."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from planforge.lineage.revocations import Revocation, Revocations
from planforge.lineage.trees import LineageGraph, Node
from planforge.releases.catalogue import Place
from planforge.releases.ledger import Ledger
from planforge.releases.release import Release
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded, sha256
from planforge.runtime.tensorrt.header import read_header
from planforge.steps.core.step import REFERENCE_VARIANT
from planforge.steps.engine import EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.store import Store

_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{8,64})")


@dataclass(frozen=True)
class Deployed:
    host: str | None
    folder: str
    release: str
    live: bool
    """False if another release has replaced it."""


@dataclass(frozen=True)
class TracedEngine:
    """An engine that was made from the traced file, or is that file."""

    sha256: str | None
    model: str
    variant: str | None
    target: str | None
    releases: list[str]
    deployed: list[Deployed]


@dataclass(frozen=True)
class Trace:
    sha256: str
    what: str | None
    """None if the store has never seen it."""
    revoked: Revocation | None
    came_from: list[Node]
    went_into: list[Node]
    engines: list[TracedEngine]


class Tracer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._graph = LineageGraph(store)
        self._ledger = Ledger(store)
        self.problems = self._graph.problems
        self.problems.update(filter(None, [self._ledger.snapshot.damage]))
        self._releases: dict[str, list[Release]] = defaultdict(list)
        for release in self._readable_releases():
            for manifest in {member.engine_manifest for member in release.models.values()}:
                self._releases[manifest].append(release)

    def digests(self, reference: str) -> list[str]:
        """A file's SHA-256, a digest or the start of one, or for NAME@ID those of its engines."""
        path = expanded(reference)
        if path.is_file():
            plan = sha256(path, read_header(path).offset)  # it may lie behind a prefix, as Ultralytics writes
            return [plan if self._graph.makers(plan) else sha256(path)]
        if match := _DIGEST.fullmatch(reference.lower()):
            return [self._completed(match[1])]
        name, has_id, prefix = reference.partition("@")
        if has_id and "/" not in reference:
            return [member.sha256 for member in self._ledger.find(name, prefix).models.values()]
        problem = "is a folder" if path.is_dir() else "is no file"
        raise InputError(
            f"{reference} {problem}. Give a file, at least 8 digits of a SHA-256, or a release as NAME@ID."
        )

    def trace(self, digest: str) -> Trace:
        graph = self._graph
        makers, later = graph.makers(digest), graph.went_into(digest)
        own = [Node.of(step, ()) for step in makers if step.outputs.get("engine") == digest]
        engines = [*own, *(node for root in later for node in root.walk() if node.kind == EngineStep.kind)]
        return Trace(
            sha256=digest,
            what=graph.titles.get(digest) or next((f"made by {step.slot}" for step in makers), None),
            revoked=Revocations(self._store).by_digest.get(digest),
            came_from=graph.came_from(digest),
            went_into=[*map(self._shipped, later), *(each for node in own for each in self._shipments(node))],
            engines=[
                each
                for each in map(self._reached, engines)
                if each.variant != REFERENCE_VARIANT or each.sha256 == digest
            ],
        )

    def revoke(self, digest: str, reason: str) -> None:
        self._store.create()
        Revocations(self._store).revoke(digest, reason, self._graph.makers(digest))

    def _completed(self, prefix: str) -> str:
        if len(prefix) == 64:
            return prefix
        found = [each for each in self._graph.digests() if each.startswith(prefix)]
        if len(found) != 1:
            problem = "several digests" if found else "no digest"
            raise InputError(
                f"The store has {problem} starting with {prefix}. Give all 64 digits, or the file itself."
            )
        return found[0]

    def _readable_releases(self) -> Iterator[Release]:
        for release_id in self._ledger.published:
            try:
                yield self._ledger.release(release_id)
            except DamagedRecordError as error:
                self.problems.add(str(error))

    def _shipped(self, node: Node) -> Node:
        return replace(node, children=[*map(self._shipped, node.children), *self._shipments(node)])

    def _shipments(self, engine: Node) -> Iterator[Node]:
        for release in self._releases.get(engine.manifest or "", ()):
            places = [
                Node("deployment", f"{'live' if live else 'once live'} at {place}")
                for place, live in self._places.get(release.id, ())
            ]
            yield Node("release", f"release {release}", children=places)

    @cached_property
    def _places(self) -> dict[str, list[tuple[Place, bool]]]:
        """Where each release has been, and whether it still is live there."""
        places = defaultdict(list)
        for site in self._ledger.sites:
            live = site.kept(0)
            for release in live | {entry.release for entry in site.entries if entry.outcome == "done"}:
                places[release].append((site.place, release in live))
        return places

    def _reached(self, engine: Node) -> TracedEngine:
        assert engine.manifest
        slot = self._graph.ancestry.manifest(engine.manifest).slot
        releases = self._releases.get(engine.manifest, [])
        deployed = [
            Deployed(place.host, place.folder, str(release), live)
            for release in releases
            for place, live in self._places.get(release.id, ())
        ]
        return TracedEngine(
            engine.sha256, slot.model, slot.variant, slot.target, list(map(str, releases)), deployed
        )
