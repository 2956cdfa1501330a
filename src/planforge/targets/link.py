"""Starting a worker, sending it the runtime's source if the host lacks it, and the channel to it."""

import functools
import io
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planforge.runtime.errors import PlanforgeError, UnreachableError
from planforge.runtime.worker import bootstrap, wire
from planforge.targets import failures, ssh
from planforge.targets.pipes import Pipes, Silence
from planforge.targets.settings import Connection
from planforge.targets.shell import python_command

OLDEST_PYTHON = (3, 8)

# Any Python can run this far enough to give its version. It drops the current folder from the module path.
FIRST_PROGRAM = """\
import sys; sys.path[:] = filter(None, sys.path); import json, os
os.write(1, ("\\nplanforge: Python %d.%d\\n" % sys.version_info[:2]).encode())
exec(json.loads(sys.stdin.buffer.readline() or sys.exit("Its input is closed: a container needs -i.")))"""
GREETING = re.compile(rb"planforge: Python (\d+)\.(\d+)\n")


@dataclass(frozen=True)
class Code:
    """The runtime's source, as it is shipped."""

    folder: Path
    files: dict[str, bytes]
    digest: str

    @classmethod
    def read(cls, folder: Path) -> "Code":
        files = bootstrap.read_code(folder)
        return cls(folder, files, bootstrap.digest_code(files))


@functools.cache
def worker_code() -> Code:
    return Code.read(Path(bootstrap.__file__).parents[1])


class Link:
    """A `wire.Channel` to a running worker. `check` is called often while it waits, and may raise."""

    def __init__(self, target: str, connection: Connection, check: Callable[[], None]) -> None:
        self._target, self._connection, self._check = target, connection, check
        self._next_beat = float("inf")
        self._limit: tuple[float, Exception] | None = None
        try:
            self._pipes = Pipes(
                python_command(connection, FIRST_PROGRAM), connection.silence_timeout, self._tick
            )
        except OSError as error:
            if connection.ssh:
                raise PlanforgeError(
                    f"Target {target} needs ssh: {error}. Install OpenSSH's client."
                ) from error
            raise failures.cannot_start(target, connection, str(error)) from error
        self._stream = io.BufferedReader(self._pipes, 1 << 16)

    def send(self, message: object) -> None:
        self._pipes.post(wire.pack(message))
        self._pipes.drain()

    def receive(self) -> Any:
        try:
            while isinstance(message := wire.unpack(self._stream), wire.Heartbeat):
                pass
        except ValueError as error:
            raise PlanforgeError(
                f"Target {self._target} sent something that is not the worker's ({error}). Check that "
                "nothing else prints in its session, such as a background job of a login script."
            ) from error
        return message

    def limit(self, seconds: float, error: Exception) -> None:
        """Raise `error` from any wait that is under way this many seconds from now."""
        self._limit = time.monotonic() + seconds, error

    def lift_limit(self) -> None:
        self._limit = None

    def hang_up(self) -> None:
        """Tell the worker to trim its cache and exit. Errors are ignored, since the reply has arrived."""
        self._pipes.post(wire.pack(wire.Bye()))
        with suppress(Silence):
            self._pipes.drain()
            self._pipes.wait()

    @contextmanager
    def opened(self) -> Iterator["Link"]:
        """Start the worker, and stop it when the block ends. Raises with the reason if it dies or hangs."""
        responsive = True
        try:
            self._require_python()
            self._start_worker()
            yield self
        except EOFError:
            raise self._why_it_ended() from None
        except Silence:
            responsive = False
            if self._connection.ssh:
                ssh.disconnect(self._connection)
            raise UnreachableError(
                f"no sign of life for {self._connection.silence_timeout:g} s. Check that the device is not "
                "hung or swapping, or raise the target's silence_timeout"
            ) from None
        finally:
            self._pipes.end(gently=responsive)

    def _require_python(self) -> None:
        while not (greeting := GREETING.fullmatch(self._line())):
            pass  # login scripts and containers print banners
        version = int(greeting[1]), int(greeting[2])
        if version < OLDEST_PYTHON:
            raise failures.too_old(self._target, self._connection, "{}.{}".format(*version))

    def _start_worker(self) -> None:
        code = worker_code()
        in_place = str(code.folder.parent) if self._connection.shares_files else None
        call = f"start({self._connection.cache_dir!r}, {code.digest!r}, {in_place!r})"
        self._pipes.post(json.dumps(code.files["worker/bootstrap.py"].decode() + call).encode() + b"\n")
        while (line := self._line()) != bootstrap.READY:
            if line == bootstrap.WANTED:
                self._pipes.post(bootstrap.pack_code(code.files))
        self._next_beat = 0

    def _line(self) -> bytes:
        if not (line := self._stream.readline()):
            raise EOFError
        return line

    def _tick(self) -> None:
        self._check()
        if self._limit and time.monotonic() > self._limit[0]:
            raise self._limit[1]
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + wire.HEARTBEAT_SECONDS
            self._pipes.post(wire.pack(wire.Heartbeat()))

    def _why_it_ended(self) -> PlanforgeError:
        status = self._pipes.wait()
        if status is None:
            return UnreachableError("the worker's output closed before it answered")
        return failures.ended(self._target, self._connection, status, self._pipes.stderr())
