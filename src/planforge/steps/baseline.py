"""Timing the FP32 model on this machine's CPU, for the benchmark table to compare engines with."""

import time
from functools import cached_property

from planforge.runtime.messages import (
    Latency,
    Profile,
    Shape,
)
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.records import Facts, StepConfig
from planforge.steps.core.step import Step
from planforge.steps.prepare import PrepareStep

_MOST_SECONDS = 1.0
_LEAST_ITERATIONS = 3


class BaselineConfig(StepConfig, frozen=True):
    profiles: tuple[Profile, ...]
    seconds: float


class BaselineFacts(Facts, frozen=True):
    shapes: dict[str, Shape]
    end_to_end: Latency
    iterations: int
    method: str


class BaselineStep(Step):
    kind = "baseline"
    title = "the baseline"
    facts = BaselineFacts

    def depends_on(self) -> dict[str, Step]:
        return {"prepared": PrepareStep.of(self.model)}

    @cached_property
    def config(self) -> BaselineConfig:
        seconds = min(self.model.section.benchmark.seconds, _MOST_SECONDS)
        return BaselineConfig(profiles=self.model.own_layout.profiles, seconds=seconds)

    def run(self, context: StepContext) -> StepResult:
        from planforge.datasets.loader import usable_cores
        from planforge.graph.session import Session
        from planforge.runtime.inference.benchmark import summarise
        from planforge.steps.run.graphs import generated_for, sized_model

        model = sized_model(context, self.config.profiles)
        (feed,) = generated_for(model, self.config.profiles[:1], 1)
        session = Session(model)
        session.run(feed)
        times: list[float] = []
        deadline = time.perf_counter() + self.config.seconds
        while len(times) < _LEAST_ITERATIONS or time.perf_counter() < deadline:
            started = time.perf_counter()
            session.run(feed)
            times.append(1000 * (time.perf_counter() - started))
        facts = BaselineFacts(
            shapes={name: array.shape for name, array in feed.items()},
            end_to_end=summarise(times),
            iterations=len(times),
            method=f"ONNX Runtime, FP32, on {usable_cores()} CPU cores of the machine that ran the pipeline",
        )
        return StepResult(facts)
