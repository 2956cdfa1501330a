"""Following a project's work through Python's `logging`."""

import logging
from dataclasses import dataclass

from planforge.planning.watcher import Watcher
from planforge.runtime.progress import Level, Reporter
from planforge.store.manifest import Manifest, Slot

_LOG = logging.getLogger("planforge")


@dataclass(frozen=True)
class LogWatcher(Watcher, Reporter):
    subject: str = ""

    def reporter(self, subject: str) -> Reporter:
        return LogWatcher(subject)

    def made(self, slot: Slot, result: Manifest) -> None:
        _LOG.info("%s: made in %.1f s", slot, result.seconds)

    def log(self, level: Level, message: str) -> None:
        _LOG.log(logging.getLevelNamesMapping()[level.upper()], "%s: %s", self.subject, message)
