"""The remote's files, through fsspec. Each appears whole or not at all, and a dead server is given up.

SeaweedFS may also keep an empty file of a killed upload. Readers must take that as no file.
"""

import json
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from multiprocessing import TimeoutError as NoAnswerError
from multiprocessing.pool import ThreadPool
from pathlib import Path
from posixpath import basename, dirname
from typing import TypeVar

from planforge.remote.credentials import redacted, shown
from planforge.remote.notes import RemoteNotes
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import TEMPORARY_PREFIX, replacing
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.store import Store
from planforge.store.urls import FileSystem, open_url

FORMAT = 1
PATIENCE_SECONDS = 8.0
"""How long the remote has to answer a small request. A transfer may take any time while it does."""
_PING_SECONDS = 4.0
_OPENING_SECONDS = 20.0  # most of it goes on imports
_MARKER = "remote.json"
_THREADS = 8
_MOST_ASKED_SINGLY = 100  # about more files, it is quicker to list their folder

Value = TypeVar("Value")


class RemoteError(PlanforgeError):
    """The remote could not be read or written."""


class RemoteSettingError(RemoteError, InputError):
    """`remote` names something that cannot be a remote."""


class RemoteFiles:
    """Names are relative to the remote. Only with `create` may it be a folder that does not exist yet."""

    def __init__(self, url: str, store: Store, reporter: Reporter = SILENT, create: bool = False) -> None:
        self.url, self._full_url, self._reporter = shown(url), url, reporter
        self.notes = RemoteNotes(store, self.url)
        self._files, root = self._promptly(partial(open_url, url), _OPENING_SECONDS)
        self._root = str(root).rstrip("/")
        self._is_local = bool(getattr(self._files, "local_file", False))
        self._is_web = bool(self._files.async_impl)
        """Buckets and HTTP. Others, such as FTP, have one connection, which threads cannot share."""
        marker = self._promptly(partial(self._read, _MARKER), PATIENCE_SECONDS) or None
        self.is_new = marker is None
        """Whether nothing has been pushed there yet."""
        if marker is None:
            self._require_new(create)
        else:
            self._require_known_format(marker)
            self._require_listable()
            self.notes.visited.add([self.url])

    def warn_if_new(self) -> None:
        """For readers, since a mistyped `remote` looks like one with no revocations."""
        if self.is_new:
            self._reporter.log(
                "warning",
                f"Nothing has been pushed to {self.url}, so it has no results or revocations. If your team "
                "has pushed, check `remote:`; if not, `planforge push` starts it.",
            )

    def listing(self, folder: str) -> dict[str, int]:
        """The sizes of the files under a folder, by their names within it. Those names may be anything."""
        return self._each([partial(self._list, folder)])[0]

    def finished(self, folder: str) -> list[str]:
        """`listing` without the empty files. It reads those to be sure, since 0 may mean unknown."""
        sizes = self.listing(folder)
        found = self.read([f"{folder}/{name}" for name, size in sizes.items() if size == 0])
        return [name for name in sizes if found.get(f"{folder}/{name}") != b""]

    def read(self, names: Collection[str]) -> dict[str, bytes | None]:
        """None for a file that is not there."""
        return dict(zip(names, self._each([partial(self._read, name) for name in names]), strict=True))

    def download(self, wanted: Mapping[str, Path]) -> None:
        """A file that is not there is left out."""
        self._each([partial(self._download, *pair) for pair in wanted.items()], "downloading")

    def lacking(self, folder: str, sizes: Mapping[str, int]) -> set[str]:
        """Those of a folder's files that are absent, or have another size."""
        if len(sizes) > _MOST_ASKED_SINGLY:
            found: Mapping[str, int | None] = self.listing(folder)
        else:
            asked = self._each([partial(self._size, f"{folder}/{name}") for name in sizes])
            found = dict(zip(sizes, asked, strict=True))
        return {name for name, size in sizes.items() if found.get(name) != size}

    def upload(self, contents: Mapping[str, Path | bytes]) -> None:
        self.mark()
        self._each([partial(self._write, *pair) for pair in contents.items()], "uploading", "written")

    def mark(self) -> None:
        """Make the place a remote, if it is not one yet."""
        if self.is_new:
            marker = json.dumps({"format": FORMAT}).encode()
            self._each([partial(self._write, _MARKER, marker)], verb="written")
            self.is_new = False
            self.notes.visited.add([self.url])

    def _list(self, folder: str) -> dict[str, int]:
        start = f"{self._root}/{folder}/"
        strictly = {} if self._is_web else {"on_error": "raise"}  # or an unreadable folder is empty
        try:
            found = self._files.find(start[:-1], detail=True, **strictly)
        except FileNotFoundError:
            return {}
        return {path.removeprefix(start): info.get("size", 0) for path, info in found.items()}

    def _read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def _size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return int(self._files.size(f"{self._root}/{name}"))
        return None

    def _download(self, name: str, path: Path) -> None:
        with suppress(FileNotFoundError):
            self._files.get_file(f"{self._root}/{name}", str(path))

    def _write(self, name: str, content: Path | bytes) -> None:
        with self._replacing(f"{self._root}/{name}") as path:
            if isinstance(content, bytes):
                self._files.pipe_file(path, content)
            else:
                self._files.put_file(str(content), path)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[str]:
        if self._is_web:  # an upload shows only once it is complete
            yield path
        elif self._is_local:
            with replacing(Path(path)) as temporary:
                yield str(temporary)
        else:
            self._files.makedirs(dirname(path), exist_ok=True)
            yield (unfinished := f"{dirname(path)}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}")
            self._files.mv(unfinished, path)

    def _each(
        self, calls: Collection[Callable[[], Value]], task: str | None = None, verb: str = "read"
    ) -> list[Value]:
        """Make the calls in parallel. The pool's threads are daemons, so one that hangs is left behind."""
        if not calls:
            return []
        answers: list[Value] = []
        threads = min(_THREADS, len(calls)) if self._is_local or self._is_web else 1
        with self._explained(verb), ThreadPool(threads) as pool:
            coming = pool.imap(lambda call: call(), calls)
            while len(answers) < len(calls):
                try:
                    answers.append(coming.next(_PING_SECONDS))
                except NoAnswerError:
                    self._promptly(self._ping, PATIENCE_SECONDS)
                if task:
                    self._reporter.progress(task, len(answers), len(calls))
        return answers

    def _ping(self) -> None:
        with suppress(FileNotFoundError):
            self._spare.cat_file(f"{self._root}/{_MARKER}")

    @cached_property
    def _spare(self) -> FileSystem:
        """Connections of its own, since one large transfer may take up all of the others."""
        files = self._files
        return type(files)(*files.storage_args, **files.storage_options, skip_instance_cache=True)

    def _promptly(self, call: Callable[[], Value], seconds: float) -> Value:
        with self._explained("read"), ThreadPool(1) as pool:
            try:
                return pool.apply_async(call).get(seconds)
            except NoAnswerError:
                raise RemoteError(
                    f"The remote {self.url} did not answer within {seconds:g} s. Check the network, and "
                    "that its server is up."
                ) from None

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except RemoteError:
            raise
        except InputError as error:
            raise RemoteSettingError(redacted(str(error), self._full_url)) from None
        except Exception as error:  # each of fsspec's file systems has errors of its own
            why = redacted(str(error), self._full_url).rstrip(".") or type(error).__name__
            raise RemoteError(
                f"The remote {self.url} cannot be {verb} ({why}). Check `remote:`, your credentials and "
                "your rights there."
            ) from None

    def _require_known_format(self, marker: bytes) -> None:
        found = None
        with suppress(ValueError, LookupError, TypeError):
            found = json.loads(marker)["format"]
        if found != FORMAT:
            raise RemoteSettingError(
                f"{self.url}/{_MARKER} does not give format {FORMAT}, which this planforge reads. "
                "Upgrade planforge, or set `remote:` to another place."
            )

    def _require_listable(self) -> None:
        """A web server that lists no folders would seem to have no revocations."""

        def names() -> set[str]:
            with suppress(FileNotFoundError):
                return set(map(basename, self._files.ls(self._root, detail=False)))
            return set()

        if _MARKER not in self._each([names], verb="listed")[0]:
            raise RemoteError(
                f"The remote {self.url} does not list its files. Turn on its server's folder listings, or "
                "set `remote:` to another place."
            )

    def _require_new(self, create: bool) -> None:
        """A mistyped name or a share that is not mounted must not pass for a remote with no revocations."""
        has_buckets = self._is_web and "://" not in self._root
        places = (self._root.partition("/")[0] if has_buckets else self._root, f"{self._root}/format.json")
        exists, is_store = self._each([partial(self._files.exists, place) for place in places])
        if is_store:
            raise RemoteSettingError(f"{self.url} is a store. Set `remote:` to a folder of its own.")
        if has_buckets and not exists:
            raise RemoteSettingError(f"The remote {self.url} has no bucket. Create it, or correct `remote:`.")
        if not create and (not exists or self.url in self.notes.visited.read()):
            raise RemoteError(
                f"The remote {self.url} {'has been emptied' if exists else 'does not exist'}. Mount it or "
                "correct `remote:`. To start a new one there, run `planforge push`."
            )
