"""A process's stdin and stdout, on which no read or write waits for ever."""

import io
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from planforge.targets.shell import Command

TICK_SECONDS = 0.1
GRACE_SECONDS = 3


class Silence(Exception):
    """The process has printed nothing for too long."""


class Pipes(io.RawIOBase):
    """Starts the command. While a read or write waits, `on_tick` is called often, and may raise."""

    def __init__(self, command: Command, silence_timeout: float, on_tick: Callable[[], None]) -> None:
        # A file, since a shared ssh connection can outlive this process and would hold a pipe open.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                command.arguments,
                env=command.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                bufsize=0,
                start_new_session=True,  # no terminal for a prompt, and a group that can be killed whole
            )
        except OSError:
            self._stderr.close()
            raise
        self._stdin = cast(io.FileIO, self._process.stdin)
        self._stdout = cast(io.FileIO, self._process.stdout)
        os.set_blocking(self._stdin.fileno(), False)
        self._silence_timeout, self._on_tick = silence_timeout, on_tick
        self._incoming, self._outgoing = bytearray(), bytearray(command.stdin)
        self._ended = False
        self._heard = time.monotonic()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pump_until(lambda: bool(self._incoming))
        count = min(len(buffer), len(self._incoming))
        buffer[:count] = self._incoming[:count]
        del self._incoming[:count]
        return count

    def post(self, data: bytes) -> None:
        """Queue `data`, which is written during the next read or `drain`."""
        self._outgoing += data

    def drain(self) -> None:
        self._pump_until(lambda: not self._outgoing)

    def wait(self) -> int | None:
        """The exit status, if the process ends by itself soon."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        return self._process.returncode

    def stderr(self) -> str:
        size = os.fstat(self._stderr.fileno()).st_size
        return os.pread(self._stderr.fileno(), 4096, max(0, size - 4096)).decode(errors="replace").strip()

    def end(self, gently: bool) -> None:
        """Close the process's input, which ends a worker, and kill it if it lingers."""
        try:
            self._stdin.close()
            self._stdout.close()
            if gently:
                self.wait()
        finally:
            if self._process.poll() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self.wait()
            self._stderr.close()

    def _pump_until(self, finished: Callable[[], bool]) -> None:
        while not (finished() or self._ended):
            self._on_tick()
            with selectors.PollSelector() as selector:
                selector.register(self._stdout, selectors.EVENT_READ)
                if self._outgoing:
                    selector.register(self._stdin, selectors.EVENT_WRITE)
                ready = {key.fileobj for key, _ in selector.select(TICK_SECONDS)}
            if self._stdin in ready:
                self._write()
            if self._stdout in ready:
                self._read()
            elif time.monotonic() - self._heard > self._silence_timeout:
                raise Silence

    def _read(self) -> None:
        data = self._stdout.read(1 << 18)
        self._incoming += data
        self._ended = not data
        self._heard = time.monotonic()

    def _write(self) -> None:
        try:
            del self._outgoing[: self._stdin.write(self._outgoing) or 0]
        except BrokenPipeError:  # what it printed before it went will say why
            self._outgoing.clear()
