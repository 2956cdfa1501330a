"""What a store remembers of a remote. Nothing rests on it but messages and repairs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from planforge.store.documents import digest_of
from planforge.store.store import Store


@dataclass(frozen=True)
class NameSet:
    """Names that outlast the process, if the store can be written."""

    store: Store
    title: str

    def read(self) -> set[str]:
        return self.store.notes("remote").read(self.title, set[str]) or set()

    def add(self, names: Iterable[str]) -> None:
        self._write(self.read().union(names))

    def discard(self, names: Iterable[str]) -> None:
        self._write(self.read().difference(names))

    def _write(self, names: set[str]) -> None:
        if self.store.exists and names != self.read():
            with suppress(OSError):
                self.store.notes("remote").put(self.title, sorted(names))


class RemoteNotes:
    """`url` must hold no password: a short one could be guessed from its digest."""

    def __init__(self, store: Store, url: str) -> None:
        prefix = digest_of(url)[:16]
        self.visited = NameSet(store, "visited")
        """The URLs at which there has been a remote."""
        self.shared = NameSet(store, f"{prefix}-shared")
        """The manifests that went to this one, or came from it."""
        self.damaged = NameSet(store, f"{prefix}-damaged")
        """Its files that failed their hashes. The next push replaces those that the store has."""
