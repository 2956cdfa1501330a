"""Which files were revoked, and which steps' results descend from them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property

from planforge.lineage.ancestry import Ancestry, products, title_of
from planforge.store.blobs import DamagedRecordError
from planforge.store.journals import REVOCATIONS, Journals, MergedSnapshot
from planforge.store.manifest import Manifest
from planforge.store.store import Store


@dataclass(frozen=True)
class Revocation:
    sha256: str
    reason: str
    steps: list[str]
    """The manifests that had made these bytes when they were revoked. Each such step is run again once."""
    time: str
    by: str

    def came_after(self, step: Manifest) -> bool:
        """The store that revoked may not have known of a step that ran elsewhere."""
        return step.id in self.steps or step.created < self.time

    def about(self, what: str) -> str:
        why = f": {self.reason}" if self.reason else ""
        return f"{what} ({self.sha256[:12]}) was revoked on {self.time[:10]} by {self.by}{why}"


class Revocations:
    """All writers' revocations, read once. While there are none, no method reads a manifest."""

    def __init__(self, store: Store) -> None:
        self.journal = Journals(store.root, REVOCATIONS)
        self._ancestry = Ancestry(store)
        self._behind: dict[str, dict[str, str]] = {}

    @cached_property
    def snapshot(self) -> MergedSnapshot:
        return self.journal.read()

    @cached_property
    def by_digest(self) -> dict[str, Revocation]:
        found: dict[str, Revocation] = {}
        for entry in self.snapshot.entries():
            with suppress(TypeError, KeyError):  # edited, which `snapshot.damage` tells
                own = Revocation(*(entry[each.name] for each in fields(Revocation)))
                first = found.get(own.sha256)
                found[own.sha256] = replace(first, steps=first.steps + own.steps) if first else own
        return found

    @property
    def makers(self) -> dict[str, list[str]]:
        return {digest: revocation.steps for digest, revocation in self.by_digest.items()}

    def reread(self) -> None:
        self._behind.clear()
        for stale in ("snapshot", "by_digest"):
            self.__dict__.pop(stale, None)

    def revoke(self, digest: str, reason: str, makers: Iterable[Manifest]) -> None:
        if digest not in self.by_digest:
            self.journal.append({"sha256": digest, "reason": reason, "steps": [step.id for step in makers]})

    def behind(self, step: Manifest) -> dict[str, str]:
        """Each revoked digest that a step made or descends from, with a sentence that says so."""
        if not self.by_digest:
            return {}
        if step.id not in self._behind:
            self._behind[step.id] = self._inherited(self._ancestry.parents(step).values()) | {
                digest: self.by_digest[digest].about(what)
                for digest, what in self._touched(step)
                if digest in self.by_digest
            }
        return self._behind[step.id]

    def spoil(self, step: Manifest, parents: Iterable[Manifest] = ()) -> list[str]:
        """The revocations that forbid reusing a result, except those that a new run would meet again."""
        if not self.by_digest:
            return []
        try:
            behind = self.behind(step)
            candidates = (
                each for role, each in self._ancestry.parents(step).items() if role not in step.needed
            )
            repeated = {
                digest
                for maker in (step, *candidates)
                for digest in behind.keys() & products(maker).values()
                if not self.by_digest[digest].came_after(maker)
            }
            unavoidable = repeated | self._inherited(parents).keys()
        except DamagedRecordError:
            return ["its lineage is damaged, so it may rest on something revoked"]
        return [sentence for digest, sentence in behind.items() if digest not in unavoidable]

    def _inherited(self, parents: Iterable[Manifest]) -> dict[str, str]:
        return {digest: sentence for parent in parents for digest, sentence in self.behind(parent).items()}

    def _touched(self, step: Manifest) -> Iterator[tuple[str, str]]:
        for role, digest in products(step).items():
            yield digest, title_of(role)
        for source in self._ancestry.sources(step):
            yield source.sha256, source.title
