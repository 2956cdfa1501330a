"""The child process that runs a request, and the worker's handle on it.

Native code may hold the GIL for minutes, print to stdout, abort or be killed for memory. In a child it can do
all of that while the worker goes on sending heartbeats to the caller.
"""

from __future__ import annotations

import collections
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Callable, Iterator, NoReturn

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import GpuAccess, Job, Request
from planforge.runtime.progress import Level, Reporter
from planforge.runtime.worker import wire
from planforge.runtime.worker.lock import gpu_identity, gpu_turn

PR_SET_PDEATHSIG = 1
PROGRESS_SECONDS = 0.1


class Child:
    """Forks at once, since forking is safe only before any thread starts. The child then waits for `run`."""

    def __init__(self, private: list[int]) -> None:
        """`private` are the parent's descriptors that the child must not keep open."""
        requests, messages, output = os.pipe(), os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            _close(*private, requests[1], messages[0], output[0])
            _child_main(requests[0], messages[1], output[1])
        os.setpgid(self._pid, self._pid)
        _close(requests[0], messages[1], output[1])
        self._requests = os.fdopen(requests[1], "wb")
        self._messages = os.fdopen(messages[0], "rb")
        self._output = os.fdopen(output[0], "rb")
        self._last_output: collections.deque[str] = collections.deque(maxlen=15)
        self._status: int | None = None

    def run(
        self, envelope: wire.Envelope, send: Callable[[object], None]
    ) -> wire.Done | wire.Failed | wire.Died:
        """Run a request, and forward its log and progress. On return the child has exited."""
        echo = threading.Thread(target=self._echo, args=(send,), daemon=True)
        echo.start()
        outcome = None
        with suppress(EOFError, BrokenPipeError):
            self._requests.write(wire.pack(envelope))
            self._requests.close()
            while outcome is None:
                message = wire.unpack(self._messages)
                if isinstance(message, (wire.Done, wire.Failed)):
                    outcome = message
                else:
                    send(message)
        status = self.end()
        echo.join(1)
        return outcome or wire.Died(status, "\n".join(self._last_output))

    def end(self) -> int:
        """Kill the child's process group, and return the child's exit status."""
        if self._status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            _, status = os.waitpid(self._pid, 0)
            self._status = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        return self._status

    def _echo(self, send: Callable[[object], None]) -> None:
        while data := self._output.readline(4096):
            if line := data.decode(errors="replace").rstrip():
                self._last_output.append(line)
                send(wire.LogRecord("debug", line))


class _RelayReporter(Reporter):
    """Reports to the parent. TensorRT logs from several threads, and reports progress very often."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        self._reported: dict[str, float] = {}

    def send(self, message: object) -> None:
        data = wire.pack(message)
        with self._lock:
            self._stream.write(data)
            self._stream.flush()

    def log(self, level: Level, message: str) -> None:
        self.send(wire.LogRecord(level, message))

    def progress(self, task: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if done == total or now >= self._reported.get(task, 0) + PROGRESS_SECONDS:
            self._reported[task] = 0 if done == total else now
            self.send(wire.Progress(task, done, total))


def _child_main(requests: int, messages: int, output: int) -> NoReturn:
    """Run one request and exit, skipping Python's shutdown, where pycuda and TensorRT often abort."""
    status = 1
    try:
        _isolate(output)
        relay = _RelayReporter(os.fdopen(messages, "wb"))
        envelope: Any = wire.unpack(os.fdopen(requests, "rb"))
        job = Job(envelope.runtime, envelope.device, Path(envelope.out), relay)
        outcome = _answer(envelope.request, job, relay.send)
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        relay.send(outcome)
        status = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _isolate(output: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(all_threads=False)
    if sys.platform == "linux":
        # Die with the parent. If that is already dead, reading the request fails instead.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
        with suppress(OSError):  # when memory runs out, lose the job and not the device's own services
            Path("/proc/self/oom_score_adj").write_text("1000")


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _answer(request: Request[Any], job: Job, send: Callable[[object], None]) -> wire.Done | wire.Failed:
    try:
        with _holding_gpu(request.gpu_access, job, send):
            return wire.Done(request.run(job))
    except PlanforgeError as error:
        return wire.Failed.of(error)
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            job.reporter.log("debug", line)
        return wire.Failed.of(PlanforgeError(_explain(error)))


@contextmanager
def _holding_gpu(access: GpuAccess | None, job: Job, send: Callable[[object], None]) -> Iterator[None]:
    send(wire.Started())  # start the time limit now: a hung driver can stall even the search for the GPU
    if access is None:
        yield
        return
    if access is GpuAccess.TIMES_TACTICS and (job.runtime == "rtx" or not find_spec("tensorrt")):
        access = GpuAccess.SHARED  # TensorRT-RTX builds on the CPU
    gpu = gpu_identity(job.device)
    send(wire.Queued())
    with gpu_turn(gpu, access, job.reporter):
        send(wire.Started())
        yield


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return (
            f"{sys.executable} has no module {error.name}. Install it there, or set the target's python "
            "to an interpreter that has it."
        )
    if isinstance(error, MemoryError):
        return "The worker ran out of memory. Set a smaller workspace, or stop other programs on the device."
    return f"The worker failed with {type(error).__name__}: {error}"
