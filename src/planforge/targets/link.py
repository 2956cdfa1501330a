"""The channel to a worker: starting it, sending it the runtime's source, and explaining why it ended."""

import functools
import io
import json
import re
import signal
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planforge.runtime.errors import CrashError, InputError, PlanforgeError, TransientError, UnreachableError
from planforge.runtime.worker import bootstrap, wire
from planforge.targets import ssh
from planforge.targets.pipes import Pipes, Silence
from planforge.targets.settings import Connection
from planforge.targets.shell import interpreter, python_command

OLDEST_PYTHON = (3, 8)

# Any Python can run this far enough to give its version. It drops the current folder from the module path.
FIRST_PROGRAM = """\
import sys; sys.path[:] = filter(None, sys.path); import json, os
os.write(1, ("\\nplanforge: Python %d.%d\\n" % sys.version_info[:2]).encode())
exec(json.loads(sys.stdin.buffer.readline() or sys.exit("Its input is closed: a container needs -i.")))"""
GREETING = re.compile(rb"planforge: Python (\d+)\.(\d+)\n")
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
CANNOT_RUN = (126, 127)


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
            raise cannot_start(target, connection, str(error)) from error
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
            raise too_old(self._target, self._connection, "{}.{}".format(*version))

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
        return ended(self._target, self._connection, status, self._pipes.stderr())


def died(target: str, status: int, last_output: str, plugins: bool = False) -> PlanforgeError:
    """`status` is an exit status or a negated signal. Shells and containers report a signal as 128 + n."""
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        reason = (
            "was killed (status 137), most likely because the device ran out of memory. Set a smaller "
            "workspace for this target, or stop other programs on the device."
        )
    elif number in CRASHES:
        suspect = (
            "TensorRT, CUDA or a plugin. Check that each plugin was compiled for this TensorRT"
            if plugins
            else "TensorRT or CUDA. Check that the model works at the least and greatest shapes that it "
            "was given"
        )
        return CrashError(
            f"The worker of target {target} crashed with {signal.Signals(number).name} in native code: "
            f"{suspect}, and that `planforge doctor` passes.{_quoted(last_output)}"
        )
    elif 0 < number < signal.NSIG:
        stopped = f"was stopped by signal {number} ({signal.strsignal(number)}). Try again."
        return TransientError(f"The worker of target {target} {stopped}{_quoted(last_output)}")
    else:
        reason = f"ended with status {status} before it answered."
    return PlanforgeError(f"The worker of target {target} {reason}{_quoted(last_output)}")


def ended(target: str, connection: Connection, status: int, stderr: str) -> PlanforgeError:
    """The error for an ssh, container or Python process that exited before the worker answered."""
    if connection.ssh and (status == ssh.FAILURE_STATUS or status < 0):
        return ssh.explain(connection.ssh, stderr)
    if status in CANNOT_RUN:
        return cannot_start(target, connection, stderr)
    return died(target, status, stderr)


def cannot_start(target: str, connection: Connection, reason: str) -> InputError:
    settings = "python and command_prefix" if connection.command_prefix else "python"
    return InputError(
        f"Target {target} cannot start {interpreter(connection)}. Check its {settings}: it needs "
        f"Python 3.8 or later.{_quoted(reason)}"
    )


def too_old(target: str, connection: Connection, version: str) -> InputError:
    return InputError(
        f"{interpreter(connection)} of target {target} is Python {version}, and the worker needs 3.8 or "
        "later. Set the target's python to a newer one. A Jetson needs JetPack 5 or later."
    )


def _quoted(text: str) -> str:
    return "\n" + textwrap.indent(text, "  | ") if text else ""
