"""The models and datasets that a project names by URL. Only `look` and `refresh` ask their sources."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from planforge.locations import as_cached
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.progress import SILENT, Reporter
from planforge.sources.urls.copies import SourceAnswer, UrlCopy
from planforge.sources.urls.uses import Use
from planforge.store.store import Store

LISTING_SECONDS = 15.0
"""The most that `look` takes, however many files a source has to list."""
_EARLIER = " (as of the last try)"
_REMEDY = "`planforge build` downloads it"


class NoCopyError(PlanforgeError):
    """A URL has no copy, so nothing that reads it can be planned."""


class NotDownloadedError(NoCopyError):
    """Nothing is known to stand in the way of making one."""


class Downloads:
    """`uses` are all that the copies must serve. Local paths among them, here and below, are passed over."""

    def __init__(self, store: Store, uses: Iterable[Use]) -> None:
        self._store = store
        self._uses = uses
        self._asked: set[UrlCopy] = set()

    @cached_property
    def copies(self) -> dict[Path, UrlCopy]:
        copies: dict[Path, UrlCopy] = {}
        for path, purpose in self._uses:
            if cached := as_cached(path):
                copies.setdefault(path, UrlCopy(cached)).purposes.add(purpose)
        return copies

    def look(self, uses: Iterable[Use]) -> None:
        """Ask the sources whether they have changed, for `changes` to tell. Nothing is downloaded."""
        if due := self._unasked(uses):
            from planforge.sources.urls.asking import look

            _ask_all(due, look, LISTING_SECONDS, f"took over {LISTING_SECONDS:g} s to list")

    def refresh(
        self,
        uses: Iterable[Use],
        reporter: Callable[[str], Reporter] = lambda url: SILENT,
        timeout: float | None = None,
    ) -> list[str]:
        """Download what has changed, before any of it is read. `require` then raises what failed.

        With a `timeout`, downloads go on after it. Returns the URLs that are then still under way.
        """
        if not (due := self._unasked(uses)):
            return []
        from planforge.sources.urls.asking import update

        def ask(copy: UrlCopy) -> SourceAnswer:
            return update(copy, self._store, reporter(str(copy.url)))

        return [str(copy.url) for copy in _ask_all(due, ask, timeout, "is still being read")]

    def require(self, uses: Iterable[Use]) -> None:
        for path, purpose in uses:
            if not (copy := self.copies.get(path)):
                continue
            when = "" if copy in self._asked else _EARLIER
            if copy.answer.mistake:
                raise InputError(copy.answer.mistake + (_EARLIER if copy.answer.doubt else when))
            if copy.serves(purpose):
                continue
            if copy.answer.doubt:
                raise NoCopyError(
                    f"{copy.url} {copy.answer.doubt}{when}, and there is no copy of it here. "
                    "Check the URL, the network and your credentials, then build again."
                )
            raise NotDownloadedError(f"{copy.url} has no copy here yet; {_REMEDY}")

    def changes(self, uses: Iterable[Use]) -> list[str]:
        """What `look` found."""
        return [f"{each.url} has changed; {_REMEDY}" for each in self._among(uses) if each.answer.has_changed]

    def notes(self, uses: Iterable[Use]) -> Iterator[str]:
        """Of each copy that is taken for current without its source's word."""
        for copy in self._among(uses):
            doubt = copy.answer.doubt if copy in self._asked else "was not asked"
            if doubt and (seen := copy.answer.seen):
                yield f"{copy.url} {doubt}, so its copy of {seen:%Y-%m-%d %H:%M} UTC is assumed to be current"

    def origin(self, path: str) -> str | None:
        """The URL of a file in a copy, without credentials."""
        for top, copy in self._by_top.items():
            if path == top or path.startswith(f"{top}/"):
                return copy.url.shown(path[len(top) + 1 :])
        return None

    @contextmanager
    def naming_urls(self) -> Iterator[None]:
        """Errors name a file by its URL, since that is where it is to be mended."""
        try:
            yield
        except InputError as error:
            for top, copy in self._by_top.items():
                text = str(error).replace(str(copy.top / copy.url.name), str(copy.url))
                error.args = (text.replace(f"{top}/", copy.url.shown("")),)
            raise

    @cached_property
    def _by_top(self) -> dict[str, UrlCopy]:
        return {str(copy.top): copy for copy in self.copies.values()}

    def _among(self, uses: Iterable[Use]) -> list[UrlCopy]:
        found = (self.copies.get(path) for path, _ in uses) if self.copies else ()
        return list(dict.fromkeys(filter(None, found)))

    def _unasked(self, uses: Iterable[Use]) -> list[UrlCopy]:
        """Each source is asked once, so that all steps agree on what it holds."""
        due = [copy for copy in self._among(uses) if copy not in self._asked]
        self._asked.update(due)
        return due


def _ask_all(
    copies: list[UrlCopy], ask: Callable[[UrlCopy], SourceAnswer], timeout: float | None, excuse: str
) -> list[UrlCopy]:
    """All at the same time. Returns those whose answers are late, and so are not heeded."""
    answers: dict[UrlCopy, SourceAnswer] = {}
    threads = [
        threading.Thread(target=lambda copy: answers.update({copy: ask(copy)}), args=[copy], daemon=True)
        for copy in copies
    ]
    started = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout and max(started + timeout - time.monotonic(), 0))
    in_time = answers.copy()
    for copy in copies:
        copy.answer = in_time.get(copy) or replace(copy.answer, doubt=excuse)
    return [copy for copy in copies if copy not in in_time]
