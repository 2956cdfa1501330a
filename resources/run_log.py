"""Logs and progress on their way to a Dagster run, and to the terminal that launched it."""

import time

import dagster as dg

from planforge.planning.failures import Failure
from planforge.planning.watcher import Watcher
from planforge.runtime.progress import Level, Reporter
from planforge.store.manifest import Manifest, Slot, timestamp

Context = dg.AssetExecutionContext | dg.AssetCheckExecutionContext

_SECONDS_BETWEEN_PROGRESS = 5.0  # each line is a row in Dagster's database


class RunLog(Watcher):
    def __init__(self, context: Context, terminal: Watcher) -> None:
        self.context = context
        """Of the asset that is running now."""
        self.started = timestamp()
        self.unreported: dict[Slot, Manifest] = {}
        """What was made since an asset last reported."""
        self._terminal = terminal

    def reporter(self, subject: str) -> Reporter:
        return _RunReporter(self.context.log, self._terminal.reporter(subject))

    def made(self, slot: Slot, result: Manifest) -> None:
        self.unreported[slot] = result
        self._terminal.made(slot, result)

    def failed(self, slot: Slot, failure: Failure) -> None:
        self._terminal.failed(slot, failure)


class _RunReporter(Reporter):
    def __init__(self, log: dg.DagsterLogManager, terminal: Reporter) -> None:
        self._log = log
        self._terminal = terminal
        self._last_progress = time.monotonic()

    def log(self, level: Level, message: str) -> None:
        self._terminal.log(level, message)
        if level != "debug":
            self._log.log(level.upper(), message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        self._terminal.progress(task, done, total)
        if time.monotonic() - self._last_progress > _SECONDS_BETWEEN_PROGRESS:
            self._last_progress = time.monotonic()
            self._log.info(f"{task}: {done}" + (f" of {total}" if total else ""))
