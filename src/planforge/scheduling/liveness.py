"""Telling a live run from one whose process was killed, on any machine that shares the store.

A run holds a lock on a file of its own, which the kernel frees however the process ends.
"""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from planforge.runtime.files import replacing
from planforge.store.store import Store


@contextmanager
def present(store: Store, run: str) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # on a full disk, the steps will say so
            store.create()
            # Locked before it has its name, and removed before it is freed: never there and free at once.
            with replacing(_file(store, run)) as unnamed:
                fcntl.flock(held.enter_context(unnamed.open("w")), fcntl.LOCK_EX)
            held.callback(forget, store, run)
        yield


def presence(store: Store, run: str) -> Literal["alive", "dead", "unknown"]:
    """Unknown just after it starts and just before it ends."""
    try:
        with _file(store, run).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return "dead" if _file(store, run).exists() else "unknown"
    except BlockingIOError:
        return "alive"
    except OSError:
        return "unknown"


def forget(store: Store, run: str) -> None:
    _file(store, run).unlink(missing_ok=True)


def _file(store: Store, run: str) -> Path:
    return store.root / "running" / run
