"""Asking a URL's file system what it holds, and downloading from it. No call waits for ever."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import TimeoutError as StillWorking
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from planforge.locations import Url
from planforge.runtime.errors import InputError, UnreachableError
from planforge.runtime.files import TEMPORARY_PREFIX, replacing
from planforge.store.urls import open_url

Item = TypeVar("Item")
Result = TypeVar("Result")
_Info = Mapping[str, Any]

SILENCE_SECONDS = 60.0
_OPENING_SECONDS = 20.0  # some import for seconds, and some connect as they are opened
_LISTING_SECONDS = 600.0
_THREADS = 16
_DEEPEST = 24
_LISTS_WHOLE_TREES = ("s3", "s3a", "hf")  # the others' `find` passes over a folder that it cannot read
_CHECKSUMS = ("ETag", "etag", "blob_id", "xet_hash", "md5Hash", "crc32c", "CRC", "Content-MD5", "Digest")
_TIMES = ("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "updated", "created")


class DeniedError(UnreachableError):
    """The source answered, but does not let these credentials read."""


@dataclass(frozen=True)
class FileInfo:
    """What a source says of a file or a folder."""

    is_folder: bool
    size: int | None = None
    version: str | None = None
    """Changes with the file's contents. None where the source offers nothing that does."""

    @classmethod
    def of(cls, info: _Info) -> "FileInfo":
        is_index = info.get("mimetype") == "text/html" and urlsplit(info.get("url", "")).path.endswith("/")
        if is_index or info["type"] == "directory":
            return FOLDER
        checksum = next((str(info[key]) for key in _CHECKSUMS if info.get(key)), None)
        changed = next((str(info[key]) for key in _TIMES if info.get(key)), None)
        return cls(False, info.get("size"), checksum or changed)

    def is_in(self, path: Path) -> bool:
        """Whether a file that was downloaded as this version is still whole. Without one, none can tell."""
        try:
            return self.version is not None and self.size in (None, path.stat().st_size)
        except OSError:
            return False


FOLDER = FileInfo(is_folder=True)


class UrlReader:
    """Reads the files on a URL's host by their names there. `patience` is the seconds for its first answer.

    A URL that cannot be opened on this machine raises InputError, and all else that fails UnreachableError.
    """

    def __init__(self, url: Url, patience: float | None = None) -> None:
        self._url = url
        self._patience = patience or SILENCE_SECONDS
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # it would draw one for each file
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # The environment has proxies and ~/.netrc.
        options: dict[str, Any] = {"client_kwargs": {"trust_env": True}} if url.is_web else {}
        opening = partial(open_url, **options)
        ((self._files, self._path),) = self._each(opening, [url.in_full(url.name)], _OPENING_SECONDS)
        self._files.invalidate_cache()  # the hub's remembers listings whatever it is told

    def look_up(self, names: Sequence[str]) -> dict[str, FileInfo]:
        """Those of the names that exist."""
        if not names:
            return {}
        answers = self._each(lambda name: (name, self._entry(name)), names, self._patience)
        found = {name: entry for name, entry in answers if entry}
        self._patience = SILENCE_SECONDS
        return found

    def tree(self, folder: str, is_wanted: Callable[[str], bool]) -> dict[str, FileInfo]:
        """By path within a folder, all that is wanted. For `is_wanted`, a folder's ends in a slash."""
        if self._url.scheme in _LISTS_WHOLE_TREES:
            (listed,) = self._each(self._find, [folder], _LISTING_SECONDS)
            return {name.removesuffix("/"): entry for name, entry in listed.items() if is_wanted(name)}
        found: dict[str, FileInfo] = {}
        top, level = f"{folder}/" if folder else "", [""]
        for _ in range(_DEEPEST):
            listings = self._each(lambda inner: (inner, self._list(top + inner)), level, _LISTING_SECONDS)
            named = {inner + name: entry for inner, listing in listings for name, entry in listing.items()}
            found |= {name.removesuffix("/"): entry for name, entry in named.items() if is_wanted(name)}
            if not (level := [name for name in named if name.endswith("/") and is_wanted(name)]):
                break
        else:
            raise InputError(
                f"{self._url.shown(folder)} is over {_DEEPEST} folders deep. Remove the link that leads "
                "back into it, or name its files in a list file."
            )
        if self._url.is_web:  # an index page gives only names
            asked = self.look_up([top + name for name, entry in found.items() if not entry.is_folder])
            found = {name: entry for name, entry in found.items() if entry.is_folder}
            found |= {name.removeprefix(top): entry for name, entry in asked.items()}
        return found

    def download(self, files: Mapping[str, tuple[FileInfo, Path]], folder: Path) -> Iterator[None]:
        """Write each file, whole or not at all, to its path in `folder`. Yields as each arrives."""
        options = {"timeout": None} if self._url.is_web else {}  # aiohttp would stop after five minutes

        def fetch(name: str) -> None:
            entry, destination = files[name]
            with replacing(destination) as temporary:
                self._files.get_file(self._remote(name), str(temporary), **options)
                if entry.size not in (None, size := temporary.stat().st_size):
                    raise OSError(f"{name} came with {size:,} bytes, not the {entry.size:,} that were listed")
                temporary.chmod(0o444)

        return self._each(fetch, list(files), SILENCE_SECONDS, lambda: _last_write(folder))

    def _remote(self, name: str) -> str:
        if self._url.is_web:
            return self._url.in_full(name)
        if name == self._url.name:
            return self._path
        top = self._path.removesuffix(self._url.query).rstrip("/").removesuffix(self._url.name)
        return f"{top}/{name}" if top and not top.endswith("/") else top + name

    def _entry(self, name: str) -> FileInfo | None:
        try:
            return FileInfo.of(self._files.info(self._remote(name)))
        except FileNotFoundError as error:
            # fsspec says this of whatever goes wrong on the web, and the hub of what it will not show.
            cause = error.__cause__
            is_absent = _status(cause) in ((404, 410) if self._url.is_web else (404, 410, None))
            if cause and not is_absent:
                raise cause from None
            return None

    def _find(self, folder: str) -> dict[str, FileInfo]:
        top = self._remote(folder).rstrip("/")
        return _under(top, list(self._files.find(top, detail=True).values()))

    def _list(self, folder: str) -> dict[str, FileInfo]:
        if not self._url.is_web:
            top = self._remote(folder).rstrip("/")
            return _under(top, self._files.ls(top, detail=True))
        page = self._url.in_full(folder)
        links = (link.removeprefix(page.rstrip("/") + "/") for link in self._files.ls(page, detail=False))
        names = (unquote(link.removeprefix("./")) for link in links if not re.search("[?#]", link))
        inside = (name for name in names if re.fullmatch("[^/]+/?", name))
        return {name: FOLDER if name.endswith("/") else FileInfo(False) for name in inside}

    def _each(
        self,
        work: Callable[[Item], Result],
        items: Sequence[Item],
        seconds: float,
        pulse: Callable[[], object] = lambda: None,
    ) -> Iterator[Result]:
        """In any order. It gives up after `seconds` with no result and no change in `pulse`.

        Each library has its own retries and time limits, of minutes. These threads can be left behind.
        """
        with self._explaining(), ThreadPool(min(len(items), _THREADS) or 1) as pool:
            results = pool.imap_unordered(work, items)
            for _ in items:
                yield _next_within(results, seconds, pulse)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(self._url.redacted(str(error))) from None
        except Exception as error:  # each file system has errors of its own
            status = _status(error)
            if isinstance(error, PermissionError) or status in (401, 403):
                raise DeniedError(f"access was denied: {self._told(error)}") from None
            raise UnreachableError(self._told(error)) from None

    def _told(self, error: Exception) -> str:
        text = f"HTTP {status}" if (status := _status(error)) else str(error).strip() or type(error).__name__
        if isinstance(error, FileNotFoundError):
            text = f"a file was not found: {text}"
        return self._url.redacted(text).splitlines()[0].rstrip(".")


def _next_within(results: Any, seconds: float, pulse: Callable[[], object]) -> Any:
    last, deadline = None, time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(StillWorking):
            return results.next(seconds / 8)
        if last != (last := pulse()):
            deadline = time.monotonic() + seconds
    raise TimeoutError(f"no answer within {seconds:g} s")


def _last_write(folder: Path) -> int | None:
    times = []
    for path in folder.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(FileNotFoundError):
            times.append(path.stat().st_mtime_ns)
    return max(times, default=None)


def _under(top: str, infos: Sequence[_Info]) -> dict[str, FileInfo]:
    """By name within a folder. A folder's ends in a slash, as does S3's marker for an empty one."""
    start, found = f"{top}/".lstrip("/"), {}
    for info in infos:
        if (path := info["name"].lstrip("/")).startswith(start) and (name := path.removeprefix(start)):
            is_folder = name.endswith("/") or info["type"] == "directory"
            found[name.removesuffix("/") + "/" * is_folder] = FOLDER if is_folder else FileInfo.of(info)
    return found


def _status(error: BaseException | None) -> int | None:
    """The HTTP status in an error of aiohttp's or the hub's."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None
