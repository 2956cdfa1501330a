"""Timing an engine on its target, and the FP32 model on this machine's CPU to compare with."""

import time
from dataclasses import replace

from planforge.datasets.generated import generate
from planforge.datasets.loader import Loader, usable_cores
from planforge.graph.session import Session
from planforge.runtime.inference.benchmark import summarise
from planforge.runtime.messages import Benchmark
from planforge.runtime.samples import write_samples
from planforge.steps import orders
from planforge.steps.graphs import generated_for, sized_model
from planforge.steps.make_engine import plan_of
from planforge.steps.work import StepContext, StepResult

_LEAST_ITERATIONS = 3


def benchmark(work: StepContext, order: orders.Time) -> StepResult:
    if not order.device.gpu:
        return StepResult(facts={"measurements": [], "reason": f"no GPU: {work.device.no_gpu_reason}"})
    samples = None
    if "samples" in work.step.datasets:
        samples = work.scratch / "samples"
        Loader(work.step.datasets["samples"].samples, order.inputs).pack(samples)
    elif any(each.value is not None for each in order.inputs):
        write_samples(samples := work.scratch / "samples", generate(order.inputs, 1))
    measurements = work.call(Benchmark(plan_of(work, order), order.shapes, samples, seconds=order.seconds))
    if "samples" not in work.step.datasets:
        measurements = tuple(replace(each, data="generated") for each in measurements)
    return StepResult(facts={"measurements": measurements, "reason": None})


def baseline(work: StepContext, order: orders.TimeBaseline) -> StepResult:
    model = sized_model(work, order.profiles)
    (feed,) = generated_for(model, order.profiles[:1], 1)
    session = Session(model)
    session.run(feed)
    times: list[float] = []
    deadline = time.perf_counter() + order.seconds
    while len(times) < _LEAST_ITERATIONS or time.perf_counter() < deadline:
        started = time.perf_counter()
        session.run(feed)
        times.append(1000 * (time.perf_counter() - started))
    facts = {
        "shapes": {name: array.shape for name, array in feed.items()},
        "end_to_end": summarise(times),
        "iterations": len(times),
        "method": f"ONNX Runtime, FP32, on {usable_cores()} CPU cores of the machine that ran the pipeline",
    }
    return StepResult(facts=facts)
