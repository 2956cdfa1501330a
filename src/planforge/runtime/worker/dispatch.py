"""From a request to its answer, inside the job's process: whose code runs, and when it may use the GPU."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import Benchmark, Build, Calibrate, Observe, Probe, Request
from planforge.runtime.worker.errand import Errand
from planforge.runtime.worker.job import Job
from planforge.runtime.worker.lock import Access, gpu_identity, gpu_turn
from planforge.runtime.worker.wire import Done, Failed, Queued, Started


def answer(request: Request[Any], job: Job, send: Callable[[object], None]) -> Done | Failed:
    try:
        with _turn(request, job, send):
            return Done(request.run(job) if isinstance(request, Errand) else _handle(request, job))
    except PlanforgeError as error:
        return Failed.of(error)
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            job.reporter.log("debug", line)
        return Failed.of(PlanforgeError(_explain(error)))


def _handle(request: Request[Any], job: Job) -> Any:
    from planforge.runtime.worker.handlers import handle

    return handle(request, job)


@contextmanager
def _turn(request: Request[Any], job: Job, send: Callable[[object], None]) -> Iterator[None]:
    send(Started())  # a hung driver can stall even the search for the GPU
    if isinstance(request, (Errand, Probe)):
        yield
        return
    gpu = gpu_identity(job.device)
    send(Queued())
    with gpu_turn(gpu, _access(request, job), job.reporter):
        send(Started())
        yield


def _access(request: Request[Any], job: Job) -> Access:
    if isinstance(request, Benchmark):
        return Access.ALONE
    if isinstance(request, (Build, Calibrate, Observe)) and _times_tactics(job):
        return Access.TIMES_TACTICS
    return Access.SHARED


def _times_tactics(job: Job) -> bool:
    """TensorRT-RTX builds on the CPU."""
    return job.runtime != "rtx" and importlib.util.find_spec("tensorrt") is not None


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return (
            f"{sys.executable} has no module {error.name}. Install it there, or set the target's python "
            "to an interpreter that has it."
        )
    if isinstance(error, MemoryError):
        return "The worker ran out of memory. Set a smaller workspace, or stop other programs on the device."
    return f"The worker failed with {type(error).__name__}: {error}"
