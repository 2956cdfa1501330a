"""Sending requests to a target's worker process, on this machine or over SSH."""

import re
import tempfile
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from planforge.runtime.device.stamp import Survey
from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.runtime.messages import Plugin, Probe, Reply, Request
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.worker import codec, transfer, wire
from planforge.targets.link import Link, died
from planforge.targets.settings import Connection, check_host
from planforge.targets.ssh import RefusedError

LONGEST_PAUSE_SECONDS = 60
PROBE_SECONDS = 300  # a probe that takes longer is stuck in a hung driver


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


class Call:
    def __init__(
        self, target: str, connection: Connection, request: Request[Any], out: Path, reporter: Reporter
    ) -> None:
        self._target, self._connection, self._out, self._reporter = target, connection, out, reporter
        self._sources: dict[str, tuple[Path, wire.File]] = {}
        self._request = codec.substitute(
            request, Path, Path.absolute if connection.shares_files else self._offer
        )
        self._done: wire.Done | None = None

    def attempt(self, link: Link) -> Any:
        """Get the reply and its files. If an earlier attempt got the reply, the job does not run again."""
        link.send(self._envelope())
        outcome = self._follow(link)
        self._done = outcome if isinstance(outcome, wire.Done) else None
        reply = self._collect(self._done.reply, link) if self._done else None
        link.hang_up()
        if isinstance(outcome, wire.Died):
            plugins = bool(codec.find(self._request, Plugin))
            raise died(self._target, outcome.status, outcome.last_output, plugins)
        if isinstance(outcome, wire.Failed):
            raise wire.Failed(outcome.kind, self._with_local_paths(outcome.message)).error()
        return reply

    def _envelope(self) -> wire.Envelope:
        connection = self._connection
        return wire.Envelope(
            request=self._done or self._request,
            runtime=connection.runtime,
            device=connection.device,
            out=str(self._out) if connection.shares_files else None,
            cache_size=connection.cache_size,
            # On this machine a caller's death closes the pipe, so a silent one is only suspended.
            silence_timeout=connection.silence_timeout if connection.ssh else 0,
        )

    def _follow(self, link: Link) -> wire.Done | wire.Failed | wire.Died:
        while True:
            match message := link.receive():
                case wire.LogRecord():
                    self._reporter.log(message.level, self._with_local_paths(message.message))
                case wire.Progress():
                    self._reporter.progress(message.task, message.done, message.total)
                case wire.Want():
                    transfer.give(link, *self._sources[message.digest], message.offset, self._reporter)
                case wire.Started():
                    link.limit(self._time_limit(), self._overdue())
                case wire.Queued():
                    link.lift_limit()
                case wire.Done() | wire.Failed() | wire.Died():
                    link.lift_limit()
                    return message

    def _time_limit(self) -> float:
        limit = self._connection.job_timeout
        return min(limit, PROBE_SECONDS) if isinstance(self._request, Probe | Survey) else limit

    def _overdue(self) -> PlanforgeError:
        return PlanforgeError(
            f"The job on target {self._target} was ended after {self._time_limit():g} s. If the GPU is "
            "hung, restart the device. If the job is only slow, raise the target's job_timeout."
        )

    def _offer(self, path: Path) -> wire.File:
        try:
            file = transfer.describe(path, path.name if path.suffix else path.name[:12])
        except OSError as error:
            raise InputError(f"Cannot send {path} to target {self._target}: {error.strerror}.") from error
        self._sources[file.digest] = path, file
        return file

    def _collect(self, reply: Any, link: Link) -> Any:
        """Fetch a reply's files. A device may neither name local files nor write outside `out`."""
        if self._connection.shares_files:
            return reply
        if strays := [*codec.find(reply, Path), *filter(_escapes, codec.find(reply, wire.File))]:
            raise PlanforgeError(f"Target {self._target} named a file outside its job's folder: {strays[0]}.")
        return codec.substitute(reply, wire.File, lambda file: self._fetch(file, link))

    def _fetch(self, file: wire.File, link: Link) -> Path:
        path = self._out / file.name
        if not transfer.holds(path, file):
            path.parent.mkdir(parents=True, exist_ok=True)
            transfer.take(link, file, path, self._reporter)
        return path

    def _with_local_paths(self, text: str) -> str:
        """Replace paths in the device's cache with those of the local files that were sent."""
        for digest, (path, _) in self._sources.items():
            if digest in text:
                text = str(path).join(re.split(rf"/[^\s'\"]*/files/{digest}", text))
        return text


def _escapes(file: wire.File) -> bool:
    name = Path(file.name)
    return name.is_absolute() or ".." in name.parts or not name.parts or not file.digest.isalnum()
