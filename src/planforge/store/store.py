"""The store's layout on disk, and the order of writes that makes a result appear whole or not at all."""

import fcntl
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from planforge.runtime.errors import InputError
from planforge.runtime.files import TEMPORARY_PREFIX, replacing, write_atomically
from planforge.store.blobs import DamagedRecordError, Objects, Records
from planforge.store.documents import Notes
from planforge.store.hashes import Hashes
from planforge.store.manifest import Manifest, Slot

FORMAT = 1


class Store:
    """Opening a store writes nothing; `create` comes before the first write."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._format_file = root / "format.json"
        self._require_known_format()
        self.scratch_root = root / "tmp"
        self.objects = Objects(root / "objects")
        self.records = Records(root / "records")
        self.results = Notes(root / "results")
        """By step key, the ID of its manifest."""
        self.heads = self.notes("heads")
        """By slot (step, model, variant and target), the ID of its latest manifest."""
        self.cache = Notes(root / "cache")
        """Documents that only save time, and may be deleted."""

    @property
    def exists(self) -> bool:
        return self._format_file.exists()

    def create(self) -> None:
        if not self.exists:
            write_atomically(self._format_file, json.dumps({"format": FORMAT}).encode())
            write_atomically(self.root / ".gitignore", b"*\n")

    def notes(self, topic: str) -> Notes:
        return Notes(self.root / "notes" / topic)

    @cached_property
    def hashes(self) -> Hashes:
        return Hashes(self.cache)

    def holds(self, digest: str) -> bool:
        """Whether an object is there and whole. One untouched since it was last hashed counts as whole."""
        try:
            return self.hashes.hash(f"{self.objects.folder}/{digest}").sha256 == digest
        except FileNotFoundError:
            return False

    def manifest(self, record_id: str) -> Manifest:
        return Manifest.from_record(record_id, self.records.get(record_id))

    def readable(self, record_id: object) -> Manifest | None:
        try:
            return self.manifest(record_id) if isinstance(record_id, str) else None
        except DamagedRecordError:
            return None

    def result(self, key: str) -> Manifest | None:
        return self.readable(self.results.get(key))

    def head(self, slot: Slot) -> Manifest | None:
        return self.readable(self.heads.get(slot.note_name))

    def set_head(self, slot: Slot, manifest: Manifest) -> None:
        if self.heads.get(slot.note_name) != manifest.id:
            self.heads.put(slot.note_name, manifest.id)

    def commit(self, manifest: Manifest) -> None:
        """Publish a step whose objects are stored. The last write, to `results`, makes it visible."""
        self.records.put(manifest)
        self.index(manifest)
        self.results.put(manifest.key, manifest.id)

    def index(self, manifest: Manifest) -> None:
        """Make a stored manifest part of the lineage, without making it the result for its key."""
        folders = [self._makers(digest) for digest in {*manifest.outputs.values(), *manifest.state.values()}]
        if "engine" in manifest.parents:
            folders.append(self.root / "findings" / manifest.parents["engine"])
        for folder in folders:
            if not (folder / manifest.id).exists():
                write_atomically(folder / manifest.id, b"")

    def makers(self, digest: str) -> list[Manifest]:
        """The steps that made an object, oldest first. They outlive the object."""
        return sorted(map(self.manifest, self.maker_ids(digest)), key=lambda manifest: manifest.created)

    def maker_ids(self, digest: str) -> list[str]:
        return [path.name for path in self._makers(digest).glob("[!.]*")]

    def findings(self, engine: Manifest) -> list[str]:
        """The manifests of the accuracy checks and benchmarks that ran an engine."""
        return [path.name for path in (self.root / "findings" / engine.id).glob("[!.]*")]

    def manifest_ids(self) -> set[str]:
        return {path.name for index in ("made", "findings") for path in (self.root / index).glob("*/[!.]*")}

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on the store's file system. While any is open, nothing is collected."""
        with self.reading():
            self.scratch_root.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.scratch_root) as folder:
                yield Path(folder)

    def reading(self) -> AbstractContextManager[None]:
        """Hold the store's lock shared, which makes `gc` wait. A read-only store allows this too."""
        return self._locked(fcntl.LOCK_SH)

    @property
    def is_writable(self) -> bool:
        return os.access(self.root, os.W_OK)

    def alone(self) -> AbstractContextManager[None]:
        """Hold the store's lock exclusively: wait for running steps, and keep new ones from starting."""
        return self._locked(fcntl.LOCK_EX)

    @contextmanager
    def running(self, run: str) -> Iterator[None]:
        """Mark a run as alive, with a file lock that the kernel frees however the process ends."""
        with ExitStack() as held:
            with suppress(OSError):  # on a full disk, the steps will say so
                self.create()
                # Locked before it is named and removed before it is unlocked, so it never looks dead.
                with replacing(self._run_file(run)) as unnamed:
                    fcntl.flock(held.enter_context(unnamed.open("w")), fcntl.LOCK_EX)
                held.callback(self.forget_run, run)
            yield

    def run_state(self, run: str) -> Literal["alive", "dead", "unknown"]:
        """Whether a run's process was killed. It is unknown just after its start and just before its end."""
        try:
            with self._run_file(run).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return "dead" if self._run_file(run).exists() else "unknown"
        except BlockingIOError:
            return "alive"
        except OSError:
            return "unknown"

    def forget_run(self, run: str) -> None:
        self._run_file(run).unlink(missing_ok=True)

    def _run_file(self, run: str) -> Path:
        return self.root / "running" / run

    def lock(self, name: str) -> FileLock:
        return FileLock(self.root / "locks" / name)

    @contextmanager
    def turn(self, name: str, on_waiting: Callable[[], None]) -> Iterator[None]:
        """Hold a lock that may be long in coming."""
        lock = self.lock(name)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            on_waiting()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        path, is_writable = self.root / "lock", self.is_writable
        with ExitStack() as held:
            if is_writable or path.exists():
                fcntl.flock(held.enter_context(path.open("a+" if is_writable else "r")), mode)
            yield

    def _makers(self, digest: str) -> Path:
        return self.root / "made" / digest

    def _require_known_format(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The store {self.root} is a file. Set `store:` to a folder.")
        names = {path.name for path in self.root.glob("*") if not path.name.startswith(TEMPORARY_PREFIX)}
        if not names - {"lost+found"}:
            return
        try:
            found = json.loads(self._format_file.read_bytes())["format"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.root} is not empty, and has no readable format.json to show that it is a store. "
                f'Set `store:` to a new folder or, if this is your store, write {{"format": {FORMAT}}} there.'
            ) from None
        if found != FORMAT:
            raise InputError(
                f"The store {self.root} has format {found}, and this planforge reads format {FORMAT}. "
                "Nothing was changed. Upgrade planforge, or set `store:` to another folder."
            )
