"""Putting a question to a URL's source. Whatever goes wrong is part of the answer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from filelock import Timeout

from planforge.runtime.errors import InputError, UnreachableError
from planforge.runtime.progress import Reporter
from planforge.sources.urls.companions import gather
from planforge.sources.urls.comparing import CopyListing, OutdatedError, UnversionedError
from planforge.sources.urls.copies import SourceAnswer, UrlCopy, lock_of
from planforge.sources.urls.filesystems import UrlReader
from planforge.sources.urls.updating import CopyUpdate
from planforge.store.store import Store

LOOK_SECONDS = 4.0
"""How long a source has for its first answer, if nothing is to be downloaded."""
UPDATE_SECONDS = 8.0
"""The same before a download, if a copy can stand in."""


def look(copy: UrlCopy) -> SourceAnswer:
    """Whether the source differs from the copy. Nothing is downloaded or written."""

    def compare() -> None:
        listing = CopyListing(copy, _reader(copy, LOOK_SECONDS))
        gather(listing, copy.purposes)
        listing.require_unchanged()

    return _answer(copy, compare)


def update(copy: UrlCopy, store: Store, reporter: Reporter) -> SourceAnswer:
    """Make the copy equal to the source, or leave it as it was."""

    def download() -> None:
        reader = _reader(copy, UPDATE_SECONDS if copy.current.exists() else None)
        version = CopyUpdate(copy, reader, reporter)
        gather(version, copy.purposes)
        version.commit()

    lock = lock_of(store, copy.folder)
    try:
        store.create()
        try:
            lock.acquire(timeout=2)
        except Timeout:
            reporter.log("info", "waiting for another run that is downloading it")
            lock.acquire()
        answer = _answer(copy, download)
        with suppress(OSError):  # on a full disk, the answer itself says so
            copy.store_answer(answer)
    except OSError as error:
        return _unwritable(copy.answer, error)
    finally:
        lock.release()
    return answer


def _reader(copy: UrlCopy, patience: float | None) -> UrlReader:
    try:
        return UrlReader(copy.url, patience)
    except InputError as error:
        if copy.current.exists():  # so the URL is right, and it is this machine that lacks a package
            raise UnreachableError(str(error).rstrip(".")) from None
        raise


def _answer(copy: UrlCopy, ask: Callable[[], None]) -> SourceAnswer:
    last, purposes = copy.stored_answer(), tuple(sorted(copy.purposes))
    heard = SourceAnswer(last.seen, last.purposes)
    try:
        ask()
    except OutdatedError:
        return replace(heard, has_changed=True)
    except UnversionedError:
        return replace(heard, doubt="gives no checksum or date to tell a change by")
    except InputError as error:
        return replace(heard, mistake=str(error), mistaken_for=purposes)
    except UnreachableError as error:
        return replace(last, doubt=f"could not be read ({error})")
    except OSError as error:
        return _unwritable(last, error)
    return SourceAnswer(datetime.now(UTC), purposes)


def _unwritable(last: SourceAnswer, error: OSError) -> SourceAnswer:
    return replace(last, doubt=f"could not be copied into the store ({error.strerror})")
