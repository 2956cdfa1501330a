"""What a finished build suggests changing in the project file."""

from collections.abc import Iterator
from contextlib import suppress

from planforge.planning.planner import Planner
from planforge.precision.formats import AUTO, WITH_QDQ
from planforge.project.specs import EngineSpec, Scope, engine_specs
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import Measurement
from planforge.steps.benchmark import BenchmarkFacts, BenchmarkStep


def slower_than_fp16(planner: Planner, spec: EngineSpec) -> Iterator[str]:
    """Suggest `precision: auto` if quantizing did not pay, unless the model has such a variant."""
    if spec.settings.precision not in WITH_QDQ or not (own := _timing(planner, spec)):
        return
    others = engine_specs(planner.project, Scope([spec.model], (), [spec.target]))
    if any(other.settings.precision == AUTO for other in others):
        return
    halves = (_timing(planner, other) for other in others if other.settings.precision == "fp16")
    times = [each.compute.p50 for each in halves if each and each.shapes == own.shapes]
    if times and min(times) < own.compute.p50:
        yield (
            f"it takes {own.compute.p50:.3f} ms, and FP16 only {min(times):.3f}. A variant with "
            f"`precision: auto` tries other ways to {spec.settings.precision.upper()}, and keeps the fastest"
        )


def _timing(planner: Planner, spec: EngineSpec) -> Measurement | None:
    with suppress(PlanforgeError):  # that variant's own status tells of it
        if result := planner.status(planner.step(BenchmarkStep, spec)).result:
            return next(iter(BenchmarkFacts.of(result).measurements), None)
    return None
