"""The files that a device keeps between jobs, by digest, within a size limit.

    files/<sha256>   flat, so that a graph finds its weights beside it
    jobs/<random>/   a running job's output
    code/<sha256>/   the worker itself, which `bootstrap` puts there
    pins             empty; a process locks one byte of it for each name that it needs

The kernel drops a process's pins however it ends, so nothing stays pinned after a crash.
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import TEMPORARY_PREFIX
from planforge.runtime.worker import transfer
from planforge.runtime.worker.wire import Channel, File

OURS = re.compile(f"({re.escape(TEMPORARY_PREFIX)})?[0-9a-f]{{64}}")
CODE_KEPT_SECONDS = 30 * 24 * 3600


class Cache:
    """The device's file cache. POSIX record locks belong to a process, so make only one per process."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._files = folder / "files"
        self._files.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._pins = os.open(folder / "pins", os.O_RDWR | os.O_CREAT, 0o600)
        self._pinned: set[int] = set()

    def path(self, file: File) -> Path:
        return self._files / file.digest

    def obtain(self, files: list[File], channel: Channel) -> None:
        """Pin these files, and take from the channel those that are missing or damaged."""
        missing = [file for file in {f.digest: f for f in files}.values() if not self.pin(file)]
        needed = sum(max(0, file.size - _size(self._files / transfer.partial_name(file))) for file in missing)
        self._make_room(needed)
        for file in missing:
            with self._writing(file):
                if not transfer.holds(self.path(file), file):
                    transfer.take(channel, file, self.path(file))

    def pin(self, file: File) -> bool:
        """Keep a file from eviction for as long as this process lives. Says whether it is here and whole."""
        self._pin(file.digest)
        if not transfer.holds(self.path(file), file):
            return False
        self.path(file).touch()
        return True

    def keep(self, path: Path, out: Path) -> File:
        """Pin a reply's file and add it, so that an engine need not travel back for its benchmark."""
        file = transfer.describe(path, str(path.relative_to(out)) if out in path.parents else path.name)
        if not self.pin(file):
            if out not in path.parents or path.is_symlink() or path.stat().st_nlink > 1:
                path = Path(shutil.copyfile(path, out / transfer.partial_name(file)))
            path.replace(self.path(file))
        return file

    @contextmanager
    def job_folder(self) -> Iterator[Path]:
        folder = self._folder / "jobs" / secrets.token_hex(32)
        self._pin(folder.name)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def release(self) -> None:
        """Unpin all files, and evict until the cache is within its size limit."""
        fcntl.lockf(self._pins, fcntl.LOCK_UN)
        self._pinned.clear()
        self._trim(self._limit)
        for folder, status in self._entries("code"):
            if time.time() - status.st_mtime > CODE_KEPT_SECONDS:
                self._evict(folder)

    def _make_room(self, needed: int) -> None:
        for folder, _ in self._entries("jobs"):  # unpinned only if their worker was killed
            self._evict(folder)
        self._trim(self._limit - needed)
        if needed > shutil.disk_usage(self._files).free:
            self._trim(0)
        free = shutil.disk_usage(self._files).free
        if needed > free:
            raise PlanforgeError(
                f"The job's files need {needed >> 20} MiB in {self._folder} on the device, which has "
                f"{free >> 20} MiB free. Free some space there, or set the target's cache_dir."
            )

    def _trim(self, limit: int) -> None:
        entries = sorted(self._entries("files"), key=lambda entry: entry[1].st_mtime_ns)
        total = sum(status.st_size for _, status in entries)
        for path, status in entries:
            if total > limit and self._evict(path):
                total -= status.st_size

    def _entries(self, kind: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in (self._folder / kind).glob("*"):
            if OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    yield path, path.stat()

    def _evict(self, path: Path) -> bool:
        byte = _byte(path.name)
        if byte in self._pinned:
            return False
        try:
            fcntl.lockf(self._pins, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
        fcntl.lockf(self._pins, fcntl.LOCK_UN, 1, byte)
        return True

    def _pin(self, name: str) -> None:
        fcntl.lockf(self._pins, fcntl.LOCK_SH, 1, _byte(name))
        self._pinned.add(_byte(name))

    @contextmanager
    def _writing(self, file: File) -> Iterator[None]:
        """Wait for any other job that is receiving the same file."""
        fcntl.lockf(self._pins, fcntl.LOCK_EX, 1, _byte(file.digest) + 1)
        try:
            yield
        finally:
            fcntl.lockf(self._pins, fcntl.LOCK_UN, 1, _byte(file.digest) + 1)


def _byte(name: str) -> int:
    """The byte of `pins` to lock for a file, complete or partial. The next byte is its write lock."""
    return 2 * int(name[-15:], 16)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
