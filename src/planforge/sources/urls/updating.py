"""Making the next version of a URL's copy from the files that changed, and switching to it in one step."""

import filecmp
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from planforge.datasets.sources import counted
from planforge.locations import FILES
from planforge.runtime.errors import InputError
from planforge.runtime.files import replacing
from planforge.runtime.progress import Reporter
from planforge.sources.urls.comparing import CopyListing
from planforge.sources.urls.copies import UrlCopy, spare_parts
from planforge.sources.urls.filesystems import UrlReader
from planforge.store.documents import Notes, digest_of


class CopyUpdate(CopyListing):
    """Name all that the copy is to hold, then `commit`. The caller holds the copy's lock."""

    def __init__(self, copy: UrlCopy, reader: UrlReader, reporter: Reporter) -> None:
        super().__init__(copy, reader)
        self._reporter = reporter
        self._incoming = copy.folder / "incoming"
        self._downloaded: dict[str, Path] = {}

    def read(self, name: str) -> Path:
        kept = super().read(name)
        return self._downloaded.get(name, kept)

    def commit(self) -> None:
        """If all bytes are the same the files stay untouched, so that nothing waits for them to settle."""
        copy = self._copy
        self._obtain(self._new.files)
        changed = {name: file for name, file in self._downloaded.items() if not _equal(file, copy.top / name)}
        if changed or self._new.layout != self._old.layout:
            self._switch_to(self._assembled(changed))
        elif self._new != self._old:
            Notes(copy.current).put("index", self._new)
        for spare in spare_parts(copy.folder):
            shutil.rmtree(spare, ignore_errors=True)

    def _obtain(self, names: Sequence[str]) -> None:
        due = {}
        for name in names:
            if name not in self._downloaded and not self._is_kept(name):
                entry = self._new.entries[name]
                self._downloaded[name] = path = self._incoming / digest_of([name, entry.size, entry.version])
                if not entry.is_in(path):
                    due[name] = entry, path
        if due:
            size = sum(entry.size or 0 for entry, _ in due.values())
            self._reporter.log(
                "info", f"downloading {counted(len(due), 'files')}" + f", {size / 1e6:,.1f} MB" * (size > 1e5)
            )
            for done, _ in enumerate(self._reader.download(due, self._incoming), 1):
                self._reporter.progress("downloading", done, len(due))

    def _assembled(self, changed: Mapping[str, Path]) -> Path:
        version, files = self._new_version(), self._new.files
        parents = {parent for name in self._new.entries for parent in _parents(name)}
        if both := sorted(parents.intersection(files)):
            raise InputError(f"{self.url.shown(both[0])} is both a file and a folder. Rename one of them.")
        for folder in parents | self._new.entries.keys() - files:
            (version / FILES / folder).mkdir(parents=True, exist_ok=True)
        for name in files:
            _link(changed.get(name) or self._copy.top / name, version / FILES / name)
        Notes(version).put("index", self._new)
        return version

    def _switch_to(self, version: Path) -> None:
        current = self._copy.current
        if current.is_dir() and not current.is_symlink():  # the store was copied by a tool that follows links
            current.rename(self._new_version())
        with replacing(current) as link:
            link.symlink_to(version.name)

    def _new_version(self) -> Path:
        return self._copy.folder / f"v-{secrets.token_hex(4)}"


def _equal(new: Path, old: Path) -> bool:
    filecmp.clear_cache()
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _parents(name: str) -> list[str]:
    parts = name.split("/") if name else []
    return ["/".join(parts[:count]) for count in range(len(parts))]


def _link(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # not every file system has hard links
        shutil.copy(source, destination)
