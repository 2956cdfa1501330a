"""A URL's copy in the store, and what its source last said.

downloads/NAME/current      a link to one whole version, which is replaced in one step
               v-*/files    the files, by their paths under the host or bucket
               v-*/index.json
               incoming/    downloads for the next version, which outlive a kill
               answer.json
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, Timeout

from planforge.locations import CURRENT, CachedPath
from planforge.sources.urls.uses import Purpose
from planforge.store.documents import Notes
from planforge.store.store import Store


@dataclass(frozen=True)
class SourceAnswer:
    seen: datetime | None = None
    """When the copy was last found or made equal to the source."""
    purposes: tuple[Purpose, ...] = ()
    """What it was downloaded as, which decides the files that came with it."""
    doubt: str | None = None
    """Why it is not known whether the copy is current, as in "could not be read (HTTP 503)"."""
    mistake: str | None = None
    """What was wrong at the source when it last answered, such as that the file is gone."""
    mistaken_for: tuple[Purpose, ...] = ()
    """What it was then read as. For other purposes, it may have been right."""
    has_changed: bool = False
    """Whether the source has something other than the copy."""


class UrlCopy:
    def __init__(self, path: CachedPath) -> None:
        self.url, self.top = path.url, path.top
        self.current = path.top.parent
        self.folder = self.current.parent
        self.purposes: set[Purpose] = set()
        """All that the project reads it as."""

    @cached_property
    def answer(self) -> SourceAnswer:
        return self.stored_answer()

    def stored_answer(self) -> SourceAnswer:
        answer = Notes(self.folder).read("answer", SourceAnswer) or SourceAnswer()
        return answer if self.purposes.issuperset(answer.mistaken_for) else replace(answer, mistake=None)

    def store_answer(self, answer: SourceAnswer) -> None:
        Notes(self.folder).put("answer", answer)

    def serves(self, purpose: Purpose) -> bool:
        return purpose in self.answer.purposes and self.current.exists()


def lock_of(store: Store, folder: Path) -> BaseFileLock:
    """Whoever writes to a copy's folder holds it."""
    return store.lock(f"download-{folder.name}")


def is_busy(store: Store, folder: Path) -> bool:
    """Whether a download is under way."""
    try:
        with (
            lock_of(store, folder).acquire(timeout=0) if store.is_writable and store.exists else nullcontext()
        ):
            return False
    except Timeout:
        return True


def spare_parts(folder: Path) -> Iterator[Path]:
    """What a copy's folder holds besides its current version: all that a killed download leaves."""
    needed = {CURRENT, (folder / CURRENT).resolve().name, "answer.json"}
    return (path for path in folder.iterdir() if path.name not in needed)
