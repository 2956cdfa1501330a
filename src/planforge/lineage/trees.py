"""Lineage both ways: what a file came from, and what it went into."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from planforge.datasets.sources import counted
from planforge.lineage.ancestry import Ancestry, SourceFile, files_of, products
from planforge.steps.registry import STEPS
from planforge.steps.timing_cache import READ
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest
from planforge.store.store import Store


@dataclass(frozen=True)
class Node:
    kind: str
    """A step's kind, or file, dataset, sample, release or deployment."""
    title: str
    sha256: str | None = None
    """The digest of the file, or of the step's main output."""
    manifest: str | None = None
    children: list["Node"] = field(default_factory=list)
    origin: str | None = None
    """The URL that a file was downloaded from."""

    @classmethod
    def of_file(cls, kind: str, file: SourceFile) -> "Node":
        return cls(kind, _titled(file), file.sha256, origin=file.origin)

    @classmethod
    def of(cls, step: Manifest, children: Iterable["Node"]) -> "Node":
        kind = STEPS[step.slot.kind]
        title = ": ".join(filter(None, [str(step.slot), kind.facts.of(step).outcome]))
        return cls(kind.kind, title, step.outputs.get(kind.output or ""), step.id, list(children))

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


class LineageGraph:
    """Every step on record. Unlike an audit, this reads all of the manifests."""

    def __init__(self, store: Store) -> None:
        self.ancestry = Ancestry(store)
        self.problems: set[str] = set()
        """Records that could not be read, and so are gaps in any answer."""
        self.titles: dict[str, str] = {}
        """What each of the user's files was read as, by digest."""
        self._makers: dict[str, list[Manifest]] = defaultdict(list)
        self._readers: dict[str, list[Manifest]] = defaultdict(list)
        self._listings: dict[str, set[str]] = defaultdict(set)
        self._children: dict[str, list[Manifest]] = defaultdict(list)
        for record_id in store.manifest_ids():
            try:
                self._add(self.ancestry.manifest(record_id))
            except DamagedRecordError as error:
                self.problems.add(str(error))

    def digests(self) -> set[str]:
        return self.titles.keys() | self._makers.keys()

    def makers(self, digest: str) -> list[Manifest]:
        return _by_age(self._makers.get(digest, ()))

    def came_from(self, digest: str) -> list[Node]:
        return [self._up(step, set()) for step in self.makers(digest)]

    def went_into(self, digest: str) -> list[Node]:
        """The steps that descend from a file. Each appears once, under the first of its parents."""
        read_as = (digest, *self._listings.get(digest, ()))
        readers = [step for each in read_as for step in self._readers.get(each, ())]
        later = [child for step in self.makers(digest) for child in self._children[step.id]]
        return self._down([*readers, *later], set())

    def _add(self, step: Manifest) -> None:
        for parent in step.parents.values():
            self._children[parent].append(step)
        for role, digest in products(step).items():
            (self._readers if role.startswith(READ) else self._makers)[digest].append(step)
        for source in self._files(step):
            self._name(source)
            self._readers[source.sha256].append(step)
        for role, listing in step.datasets.items():
            is_new = listing not in self._readers
            self._readers[listing].append(step)
            for file in chain(*self.ancestry.dataset(step, role)) if is_new else ():
                self._name(file)
                self._listings[file.sha256].add(listing)

    def _name(self, file: SourceFile) -> None:
        if file.origin or file.sha256 not in self.titles:
            self.titles[file.sha256] = _titled(file)

    def _files(self, step: Manifest) -> Iterator[SourceFile]:
        try:
            return self.ancestry.files(step)
        except DamagedRecordError as error:  # only their origins are lost
            self.problems.add(str(error))
            return files_of(step)

    def _up(self, step: Manifest, seen: set[str]) -> Node:
        if step.id in seen:
            return Node.of(step, ())
        seen.add(step.id)
        children = [Node.of_file("file", source) for source in self._files(step)]
        try:
            children += [node for role in step.datasets for node in self._dataset(step, role)]
            parents = {
                each.id: each for each in self.ancestry.parents(step).values()
            }  # candidates share some
            children += [self._up(parent, seen) for parent in _by_age(parents.values())]
        except DamagedRecordError as error:
            self.problems.add(str(error))
        return Node.of(step, children)

    def _dataset(self, step: Manifest, role: str) -> Iterator[Node]:
        for what, files in zip(("data", "labels"), self.ancestry.dataset(step, role), strict=True):
            if children := [Node.of_file("sample", each) for each in files]:
                yield Node("dataset", f"{role} {what}, {counted(len(files), 'files')}", children=children)

    def _down(self, steps: Iterable[Manifest], seen: set[str]) -> list[Node]:
        nodes = []
        for step in _by_age(steps):
            if step.id not in seen:
                seen.add(step.id)
                nodes.append(Node.of(step, self._down(self._children[step.id], seen)))
        return nodes


def _titled(file: SourceFile) -> str:
    return f"{file.title}, from {file.origin}" if file.origin else file.title


def _by_age(steps: Iterable[Manifest]) -> list[Manifest]:
    return sorted(steps, key=lambda step: step.created)
