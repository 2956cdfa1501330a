"""Following a build from outside."""

from planforge.planning.failures import Failure
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.manifest import Manifest, Slot


class Watcher:
    """Ignores everything. Its methods may be called from several threads."""

    def reporter(self, subject: str) -> Reporter:
        """Where the logs and progress of a step or a target go."""
        return SILENT

    def made(self, slot: Slot, result: Manifest) -> None:
        """A step ran, as opposed to being reused."""

    def failed(self, slot: Slot, failure: Failure) -> None:
        """A step failed."""


NOBODY = Watcher()
