"""Which function answers which request."""

from __future__ import annotations

from typing import Any, Callable

from planforge.runtime import messages
from planforge.runtime.builder.build import build
from planforge.runtime.builder.calibrators import calibrate
from planforge.runtime.builder.observe import observe
from planforge.runtime.device.probe import probe
from planforge.runtime.inference.benchmark import measure
from planforge.runtime.inference.infer import infer
from planforge.runtime.messages import Reply, Request
from planforge.runtime.tensorrt.toolkit import Toolkit, open_toolkit
from planforge.runtime.worker.job import Job

HANDLERS: dict[type, Callable[[Any, Toolkit], Any]] = {
    messages.Probe: probe,
    messages.Build: build,
    messages.Calibrate: calibrate,
    messages.Observe: observe,
    messages.Infer: infer,
    messages.Benchmark: measure,
}


def handle(request: Request[Reply], job: Job) -> Reply:
    job.out.mkdir(parents=True, exist_ok=True)
    with open_toolkit(job) as toolkit:
        reply: Reply = HANDLERS[type(request)](request, toolkit)
    return reply
