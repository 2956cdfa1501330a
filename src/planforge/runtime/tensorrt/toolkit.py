"""What a request works with: a TensorRT, and a GPU where there is one."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Iterator

from planforge.runtime.cuda.driver import Gpu, NoGpuError, open_gpu
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import Job
from planforge.runtime.tensorrt import compat


@dataclass(frozen=True)
class Toolkit:
    job: Job
    trt: compat.TensorRT
    gpu: Gpu | None
    no_gpu_reason: str | None = None

    def require_gpu(self, purpose: str) -> Gpu:
        if self.gpu is None:
            raise NoGpuError(f"It takes a GPU to {purpose}, but {self.no_gpu_reason}.")
        return self.gpu

    def create_builder(self) -> Any:
        try:
            return self.trt.api.Builder(self.trt.log.logger)
        except TypeError as error:  # how the binding says that the factory returned null
            raise PlanforgeError(
                f"{self.trt} does not start on this device:{self.trt.log.take_errors()}"
                "Check that the driver is new enough for the CUDA version that it was built with."
            ) from error


@contextmanager
def open_toolkit(job: Job) -> Iterator[Toolkit]:
    """Within the block the GPU's context is current and TensorRT's log goes to the job's reporter."""
    trt = compat.load(job.runtime)
    try:
        toolkit = Toolkit(job, trt, open_gpu(job.device))
    except NoGpuError as error:
        if not trt.is_rtx:
            raise NoGpuError(
                f"{trt} works only on a GPU, but {error}. Build on a device that has one (see `ssh`), "
                "or set `runtime: rtx`: TensorRT-RTX builds without a GPU."
            ) from error
        toolkit = Toolkit(job, trt, None, str(error))
    with trt.log.reporting(job.reporter), toolkit.gpu or nullcontext():
        yield toolkit
