"""Requests that need no GPU, such as putting files in place on a host."""

from __future__ import annotations

from planforge.runtime.messages import Reply, Request
from planforge.runtime.worker.job import Job


class Errand(Request[Reply]):
    """A request that carries its own code: subclass it as a frozen dataclass in any module of the runtime.

    It takes no turn on the GPU, and the worker imports neither NumPy nor TensorRT for it. It may be killed
    at any point and is sent again after a dropped connection, so running it twice must do no harm.
    """

    def run(self, job: Job) -> Reply:
        raise NotImplementedError
