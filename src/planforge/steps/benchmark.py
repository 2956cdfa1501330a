"""Timing an engine on its target."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from planforge.datasets.inputs import Input
from planforge.graph.ends.spec import Ends
from planforge.project.profiles import benchmark_shapes
from planforge.runtime.messages import Benchmark, Measurement, Shape
from planforge.sources.files import Selection
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.ends import pixel_inputs
from planforge.steps.core.records import Facts
from planforge.steps.core.step import Asset, Step, VariantStep
from planforge.steps.engine import EngineRunConfig, EngineStep

_SAMPLES = 8


class BenchmarkConfig(EngineRunConfig, frozen=True):
    shapes: tuple[dict[str, Shape], ...]
    inputs: tuple[Input, ...]
    seconds: float
    power_mode: str | None


class BenchmarkFacts(Facts, frozen=True):
    measurements: tuple[Measurement, ...]
    """One for each set of shapes."""
    reason: str | None
    """Why there are none."""


class BenchmarkStep(VariantStep):
    kind = "benchmark"
    title = "the benchmark"
    facts = BenchmarkFacts
    asset = Asset("The engine's latency and throughput on the target, timed with CUDA events.", "tensorrt")

    def depends_on(self) -> dict[str, Step]:
        return {"engine": EngineStep.of(self.model, self.slot.variant, self.slot.target)}

    def check(self) -> None:
        _ = self._shapes

    @cached_property
    def config(self) -> BenchmarkConfig:
        return BenchmarkConfig(
            **self.plan.on_device,
            dla_core=self.plan.settings.dla_core,
            shapes=self._shapes,
            inputs=self.plan.layout.inputs,
            seconds=self.plan.settings.benchmark.seconds,
            power_mode=self.plan.device.power_mode,
        )

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        samples = self.model.validation_data()[1] if self.config.device.gpu else None
        return {"samples": samples.narrowed(_SAMPLES)} if samples else {}

    def run(self, context: StepContext) -> StepResult:
        config = self.config
        if not config.device.gpu:
            return StepResult(
                BenchmarkFacts(measurements=(), reason=f"no GPU: {self.plan.device.no_gpu_reason}")
            )
        samples = self.sample_file(context)
        found = context.call(Benchmark(config.plan(context), config.shapes, samples, seconds=config.seconds))
        if not self.datasets:
            found = tuple(replace(each, data="generated") for each in found)
        return StepResult(BenchmarkFacts(measurements=found, reason=None))

    def sample_file(self, context: StepContext) -> Path | None:
        """What the engine is timed on. None leaves it to the worker to make some up."""
        from planforge.datasets.generated import generate
        from planforge.datasets.loader import Loader
        from planforge.graph.ends.pixels import with_pixels
        from planforge.runtime.samples import write_samples

        path, inputs = context.scratch / "samples", self.config.inputs
        pixels = pixel_inputs(inputs)
        if self.datasets and not pixels:
            Loader(self.datasets["samples"].samples, inputs).pack(path)
        elif self.datasets or pixels or any(each.role in ("given", "sample rate") for each in inputs):
            feeds = Loader(self.datasets["samples"].samples, inputs) if self.datasets else generate(inputs, 1)
            write_samples(path, (with_pixels(feed, pixels) for feed in feeds))
        else:
            return None
        return path

    @cached_property
    def _shapes(self) -> tuple[dict[str, Shape], ...]:
        own = benchmark_shapes(self.plan.settings.benchmark, self.plan.layout.profiles)
        return tuple(map(Ends(pixel_inputs(self.plan.layout.inputs)).shapes, own))
