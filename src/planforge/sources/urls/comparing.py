"""The files that a URL's copy should hold, as its source lists them now, against those that it does hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from planforge.locations import is_plain_name
from planforge.runtime.errors import InputError
from planforge.sources.urls.copies import UrlCopy
from planforge.sources.urls.filesystems import FOLDER, FileInfo, UrlReader
from planforge.store.documents import Notes


class OutdatedError(Exception):
    """The source has something other than the copy."""


class UnversionedError(Exception):
    """Only a download can tell whether a file has changed."""


@dataclass(frozen=True)
class CopyIndex:
    entries: dict[str, FileInfo] = field(default_factory=dict)
    references: dict[str, list[str]] = field(default_factory=dict)
    """What `CopyListing.references` found in a file."""

    @property
    def layout(self) -> dict[str, bool]:
        return {name: entry.is_folder for name, entry in self.entries.items()}

    @property
    def files(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.is_folder]


class CopyListing:
    """It downloads nothing. Where it would have to, it raises OutdatedError or UnversionedError."""

    def __init__(self, copy: UrlCopy, reader: UrlReader) -> None:
        self.url = copy.url
        self._copy, self._reader = copy, reader
        self._old, self._new = Notes(copy.current).read("index", CopyIndex) or CopyIndex(), CopyIndex()

    def take(self, names: Sequence[str]) -> dict[str, FileInfo]:
        """Add those of these files that exist. The answer has the folders among them too."""
        known = {name: self._new.entries[name] for name in names if name in self._new.entries}
        found = self._reader.look_up([name for name in names if name not in known])
        self._new.entries.update({name: entry for name, entry in found.items() if not entry.is_folder})
        return known | found

    def take_tree(self, folder: str, is_wanted: Callable[[str], bool]) -> list[str]:
        """Add a folder and what is wanted in it. Returns the names of the files."""
        top = f"{folder}/" if folder else ""
        found = {top + name: entry for name, entry in self._reader.tree(folder, is_wanted).items()}
        if odd := [name for name in found if not is_plain_name(name)]:
            raise InputError(f"{self.url} holds {odd[0]!r}, which cannot be a file's path. Rename it there.")
        self._new.entries.update({folder: FOLDER} | found)
        return CopyIndex(found).files

    def read(self, name: str) -> Path:
        """A file that was added, as it is now at the source."""
        self._obtain([name])
        return self._copy.top / name

    def references(self, name: str, find: Callable[[Path], list[str]]) -> list[str]:
        """What `find` says of a file. It is not called again until the file changes."""
        is_known = name in self._old.references and self._is_kept(name)
        self._new.references[name] = self._old.references[name] if is_known else find(self.read(name))
        return self._new.references[name]

    def require_unchanged(self) -> None:
        # A copy that was made for other purposes has other files too.
        if self._copy.purposes == set(self._copy.answer.purposes) and self._new.layout != self._old.layout:
            raise OutdatedError
        self._obtain(self._new.files)

    def _obtain(self, names: Sequence[str]) -> None:
        pairs = [(self._new.entries[n], self._old.entries.get(n)) for n in names if not self._is_kept(n)]
        if any(new.version or new != old for new, old in pairs):
            raise OutdatedError
        if pairs:
            raise UnversionedError

    def _is_kept(self, name: str) -> bool:
        entry = self._new.entries[name]
        return entry == self._old.entries.get(name) and entry.is_in(self._copy.top / name)
