"""File digests, remembered by inode, size and times so that an unchanged file is read once."""

import errno
import os
import stat
import time
from dataclasses import dataclass

from planforge.runtime.files import sha256
from planforge.store.documents import Notes

# A file written twice within one tick of its file system's clock looks unchanged. FAT's tick is 2 s.
_CLOCK_TICK_NS = 2_000_000_000


@dataclass(frozen=True, slots=True)
class HashedFile:
    path: str
    sha256: str
    stamp: str

    def has_changed(self) -> bool:
        try:
            return _stamp(os.stat(self.path)) != self.stamp
        except OSError:
            return True


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Hashes:
    """A cache of file digests. Paths are strings, since a `Path` costs more to make than a `stat`."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._known = notes.read("hashes", dict[str, tuple[str, str]]) or {}
        self._learnt = False

    def hash(self, path: str) -> HashedFile:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device need never end
            raise OSError(
                errno.EINVAL, "Is a directory" if stat.S_ISDIR(status.st_mode) else "Not a regular file"
            )
        stamp = _stamp(status)
        known = self._known.get(path)
        if known and known[0] == stamp:
            return HashedFile(path, known[1], stamp)
        settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
        digest = sha256(path)
        if settled:
            self._known[path] = stamp, digest
            self._learnt = True
        return HashedFile(path, digest, stamp)

    def forget(self, path: str) -> None:
        self._learnt |= self._known.pop(path, None) is not None

    def save(self) -> None:
        if self._learnt:
            self._learnt = False
            known = self._known.copy()
            self._notes.put("hashes", {path: entry for path, entry in known.items() if os.path.exists(path)})
