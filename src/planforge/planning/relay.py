"""Doing part of a build in another process, while this one's watcher follows it."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from planforge.planning.watcher import Failure, Watcher, heed_interrupts
from planforge.runtime.progress import Level, Reporter
from planforge.store.manifest import Manifest, Slot

Task = Callable[[Watcher], None]


@contextmanager
def beside(task: Task, watcher: Watcher, died: Callable[[int], None]) -> Iterator[None]:
    """Run `task` while the block does, and wait for it. If the block is interrupted, so is the task.

    `died` gets its exit status if that is not 0. A signal's is negative.
    """
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(task, sending))
    process.start()
    sending.close()
    listener = threading.Thread(target=_replay, args=(receiving, watcher), daemon=True)
    listener.start()
    try:
        yield
        listener.join()
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()
    if process.exitcode:
        died(process.exitcode)


def _run(task: Task, sending: Connection) -> None:
    # Ctrl-C is to reach the parent alone, which passes it on. A second one would cut short the tidying.
    os.setpgrp()
    heed_interrupts()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        task(_RelayWatcher(sending))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _replay(receiving: Connection, watcher: Watcher) -> None:
    with receiving, suppress(EOFError):
        while True:
            subject, method, arguments = receiving.recv()
            getattr(watcher if subject is None else watcher.reporter(subject), method)(*arguments)


@dataclass(frozen=True)
class _RelayWatcher(Watcher, Reporter):
    sending: Connection
    subject: str | None = None

    _lock = threading.Lock()

    def reporter(self, subject: str) -> Reporter:
        return _RelayWatcher(self.sending, subject)

    def made(self, slot: Slot, result: Manifest) -> None:
        self._send("made", slot, result)

    def failed(self, slot: Slot, failure: Failure) -> None:
        self._send("failed", slot, failure)

    def log(self, level: Level, message: str) -> None:
        self._send("log", level, message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        self._send("progress", task, done, total)

    def _send(self, method: str, *arguments: Any) -> None:
        with self._lock, suppress(BrokenPipeError):
            self.sending.send((self.subject, method, arguments))
