"""What the table is about: each engine's and baseline's current results, or why there are none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.reports.row import Status
from planforge.runtime.errors import PlanforgeError
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.baseline import BaselineStep
from planforge.steps.benchmark import BenchmarkStep
from planforge.steps.core.step import Step
from planforge.store.manifest import Manifest, Slot


@dataclass(frozen=True)
class Gap:
    status: Status
    reason: str


@dataclass(frozen=True)
class Subject:
    """An engine or a baseline, with all the results that its rows are made from."""

    slot: Slot
    """The slot of the step that times it."""
    precision: str
    results: dict[type[Step], Manifest] = field(default_factory=dict)
    gap: Gap | None = None
    first_input: str | None = None
    """For a baseline, the name of the model's first input, whose first dimension is the batch."""
    due: str | None = None
    """For an engine that is current, why its accuracy check or its benchmark is not."""
    race: Manifest | None = None
    """For an auto variant, the race that chose its engine."""

    @property
    def timed(self) -> Manifest | None:
        return self.results.get(BenchmarkStep) or self.results.get(BaselineStep)


def subjects_of(planner: Planner, statuses: Sequence[EngineStatus] | None = None) -> list[Subject]:
    """Each model's engines, then its baseline. `statuses`, if given, cover the whole project."""
    by_model: dict[str, list[Subject]] = {}
    for status in engine_statuses(planner) if statuses is None else statuses:
        by_model.setdefault(status.spec.model, []).append(_engine(status))
    for step in baseline_steps(planner):
        by_model.setdefault(step.slot.model, []).append(_baseline(planner, step))
    return [subject for subjects in by_model.values() for subject in subjects]


def baseline_steps(planner: Planner) -> Iterator[Step]:
    """The baseline steps of models that are prepared already, so that the table never starts a build."""
    for model in map(planner.model, planner.project.models):
        try:
            if model.runs_on_cpu and planner.status(step := BaselineStep.of(model).planned()).key:
                yield step
        except PlanforgeError:  # the rows of its engines say what is wrong with the model
            continue


def _engine(status: EngineStatus) -> Subject:
    spec = status.spec
    slot = Slot(BenchmarkStep.kind, spec.model, spec.variant, spec.target)
    return Subject(
        slot, spec.settings.precision, status.current, _gap(status), due=_due(status), race=status.race
    )


def _due(status: EngineStatus) -> str | None:
    if status.state != "fresh" or status.current.keys() >= {AccuracyStep, BenchmarkStep}:
        return None
    return "; ".join(reason for reason in status.reasons if reason != status.outage)


def _gap(status: EngineStatus) -> Gap | None:
    if status.outage:
        return Gap("unreachable", status.outage)
    reason = "; ".join(status.reasons)
    if status.state != "fresh":
        return Gap(status.state, reason)
    return None if BenchmarkStep in status.current else Gap("stale", reason)


def _baseline(planner: Planner, step: Step) -> Subject:
    status = planner.status(step)
    if status.result:
        first_input = next((spec.name for spec in planner.model(step.slot.model).signature.inputs), None)
        return Subject(step.slot, "fp32", {BaselineStep: status.result}, first_input=first_input)
    failure = status.failure
    gap = Gap("failed", failure.message) if failure else Gap("missing", "it has not been timed yet")
    return Subject(step.slot, "fp32", gap=gap)
