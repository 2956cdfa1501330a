"""Following a build from outside: its results, its failures, and interrupting it."""

import signal
from typing import Annotated

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from planforge.runtime.errors import PlanforgeError, TransientError, UnreachableError
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.manifest import Manifest, Slot


@dataclass(frozen=True, config=ConfigDict(populate_by_name=True, defer_build=True))
class Failure:
    message: str
    exit_status: int = 1
    transient: Annotated[bool, Field(alias="passing")] = False
    """Whether a retry with the same inputs may succeed. The alias is its name in stored notes."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, PlanforgeError):
            return cls(str(error), error.exit_status, isinstance(error, TransientError | UnreachableError))
        return cls(f"planforge itself failed with {error!r}; the run in `planforge ui` has the traceback")


class Watcher:
    """Receives a build's events, possibly from several threads. This base class ignores them."""

    def reporter(self, subject: str) -> Reporter:
        """Where the logs and progress of a step or a target go."""
        return SILENT

    def made(self, slot: Slot, result: Manifest) -> None:
        """A step ran, as opposed to being reused."""

    def failed(self, slot: Slot, failure: Failure) -> None:
        """A step failed."""


NOBODY = Watcher()


def heed_interrupts() -> None:
    """Tidy up on SIGTERM as on Ctrl-C.

    A shell ignores SIGINT for whatever it starts with `&`. That cannot stand: after each run Dagster gives
    SIGTERM the handler of SIGINT, and its server stops in good order only on the latter.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
