"""Sending requests to a target's worker process, on this machine or over SSH."""

import tempfile
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from planforge.runtime.errors import PlanforgeError, UnreachableError
from planforge.runtime.messages import Reply, Request
from planforge.runtime.progress import SILENT, Reporter
from planforge.targets.call import Call
from planforge.targets.link import Link
from planforge.targets.settings import Connection, check_host
from planforge.targets.ssh import RefusedError

LONGEST_PAUSE_SECONDS = 60


class CancelledError(PlanforgeError):
    """`Worker.cancel` ended the call."""


@dataclass(frozen=True)
class Worker:
    """A handle on a target. Each call starts a worker process, and threads may call at once."""

    name: str
    connection: Connection
    reporter: Reporter = SILENT
    _cancelled: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    def call(self, request: Request[Reply], out: Path) -> Reply:
        """Run `request`; the reply's files land in `out`. If this thread is interrupted, the job ends too."""
        out.mkdir(parents=True, exist_ok=True)
        call = Call(self.name, self.connection, request, out.absolute(), self.reporter)
        attempt = 1
        while True:
            self._stop_if_cancelled()
            try:
                with Link(self.name, self.connection, self._stop_if_cancelled).opened() as link:
                    return cast(Reply, call.attempt(link))
            except UnreachableError as error:
                self._pause_or_give_up(error, attempt)
            attempt += 1

    def ask(self, request: Request[Reply]) -> Reply:
        """`call`, for a request whose reply holds no files."""
        with tempfile.TemporaryDirectory(prefix="planforge-") as out:
            return self.call(request, Path(out))

    def on(self, host: str | None) -> "Worker":
        """The same target's worker on another host, such as one that it deploys to."""
        ssh = None if host is None else check_host(host)
        return replace(self, connection=self.connection.model_copy(update={"ssh": ssh}))

    def cancel(self) -> None:
        """End this worker's calls, present and future, from another thread."""
        self._cancelled.set()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError(f"The job on target {self.name} was cancelled.")

    def _pause_or_give_up(self, error: UnreachableError, attempt: int) -> None:
        where = f"target {self.name}" + (f" ({self.connection.ssh})" if self.connection.ssh else "")
        if isinstance(error, RefusedError) or attempt > self.connection.retries:
            tries = f" after {attempt} tries" if attempt > 1 else ""
            raise type(error)(f"Cannot reach {where}{tries}: {error}.") from None
        pause = min(3 ** (attempt - 1), LONGEST_PAUSE_SECONDS)
        self.reporter.log("warning", f"Cannot reach {where}: {error}. Trying again in {pause} s.")
        self._cancelled.wait(pause)
