"""Whether each engine of a project is fresh, stale, missing or failed, and why."""

from dataclasses import dataclass, field
from typing import Literal

from planforge.planning.advice import slower_than_fp16
from planforge.planning.planner import Planner
from planforge.planning.reasons import reasons_for
from planforge.planning.watcher import Failure
from planforge.project.specs import EVERYTHING, EngineSpec, Scope, engine_specs
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import Measurement
from planforge.sources.devices import NeverReachedError
from planforge.sources.urls.downloads import NotDownloadedError
from planforge.sources.urls.uses import asset_uses
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep
from planforge.steps.auto.chosen import ChosenStep
from planforge.steps.auto.tune import CandidateFacts, TuneFacts
from planforge.steps.benchmark import BenchmarkFacts, BenchmarkStep
from planforge.steps.convert import ConvertStep
from planforge.steps.core.step import Step, with_ancestors
from planforge.steps.engine import EngineStep, graph_id
from planforge.steps.registry import STEPS
from planforge.store.manifest import Manifest, Slot
from planforge.targets.devices import KnownDevice

State = Literal["fresh", "stale", "missing", "failed"]


@dataclass(frozen=True)
class EngineStatus:
    spec: EngineSpec
    device: KnownDevice | None
    outage: str | None
    """Why the target did not answer when it was last asked."""
    state: State
    """The state of the engine alone. A fresh one may still have its accuracy check or benchmark due."""
    reasons: list[str]
    engine: Manifest | None
    """The current engine or, where there is none, the last one."""
    steps: tuple[Step, ...] = ()
    """Its own steps, if they could be planned."""
    current: dict[type[Step], Manifest] = field(default_factory=dict)
    """The results of those steps that are made from today's inputs."""
    due: list[Step] = field(default_factory=list)
    """What `build` would visit, in order."""
    failure: Failure | None = None
    notes: tuple[str, ...] = ()
    """Assumptions that were made, and anything else that weakens its accuracy verdict."""
    race: Manifest | None = None
    """Under `precision: auto`, the race that chose `engine`."""

    @property
    def candidates(self) -> tuple[CandidateFacts, ...]:
        return TuneFacts.of(self.race).candidates if self.race else ()

    @property
    def accuracy(self) -> AccuracyFacts | None:
        return AccuracyFacts.of(self.current[AccuracyStep]) if AccuracyStep in self.current else None

    @property
    def benchmark(self) -> BenchmarkFacts | None:
        return BenchmarkFacts.of(self.current[BenchmarkStep]) if BenchmarkStep in self.current else None

    @property
    def timing(self) -> Measurement | None:
        """The benchmark's measurement at its first set of shapes."""
        return next(iter(self.benchmark.measurements), None) if self.benchmark else None

    @property
    def verdict(self) -> str | None:
        return accuracy.verdict if (accuracy := self.accuracy) else None


def engine_statuses(planner: Planner, scope: Scope = EVERYTHING) -> list[EngineStatus]:
    """Plan against each device as it was last seen. A wrong input fails only the engines that read it."""
    return [engine_status(planner, spec) for spec in engine_specs(planner.project, scope)]


def engine_status(planner: Planner, spec: EngineSpec) -> EngineStatus:
    known = (spec, planner.devices.last_known(spec.target), planner.devices.outage(spec.target))
    slot = Slot(EngineStep.kind, spec.model, spec.variant, spec.target)
    try:
        own = tuple(planner.engine_steps(spec))
    except (NeverReachedError, NotDownloadedError) as error:
        last = planner.store.head(slot)
        return EngineStatus(*known, "stale" if last else "missing", [str(error)], last)
    except PlanforgeError as error:
        return EngineStatus(
            *known, "failed", [str(error)], planner.store.head(slot), failure=Failure.of(error)
        )
    changes = {STEPS[step.kind]: _changed_urls(planner, step) for step in own}
    current: dict[type[Step], Manifest] = {
        STEPS[step.kind]: result
        for step in own
        if (result := planner.status(step).result) and not changes[STEPS[step.kind]]
    }
    engine = current.get(EngineStep) or planner.store.head(slot)
    if EngineStep in current and engine and engine.needed != engine.parents.keys():
        current[ConvertStep] = planner.store.readable(graph_id(engine)) or current[ConvertStep]
    due = [step for step in with_ancestors(*own) if planner.is_due(step)]
    failure = next(filter(None, (planner.status(step).failure for step in due)), None)
    state: State
    if changes[EngineStep]:  # whatever failed with the copy may not with the new files
        state, reasons, failure = "stale" if engine else "missing", changes[EngineStep], None
    elif failure:
        state, reasons = "failed", [failure.message]
    elif EngineStep in current:
        pending = (step for step in own if STEPS[step.kind] not in current)
        state, reasons = "fresh", [_pending(planner, step) for step in pending]
    else:
        state = "stale" if engine else "missing"
        reasons = reasons_for(planner, planner.step(EngineStep, spec))
    outage = [known[2]] if known[2] and known[2] not in reasons else []
    notes = (*planner.url_notes([spec.model]), *(note for step in own for note in step.notes()))
    notes += tuple(slower_than_fp16(planner, spec) if BenchmarkStep in current else ())
    race = _race_of(planner, planner.step(EngineStep, spec))
    return EngineStatus(*known, state, reasons + outage, engine, own, current, due, failure, notes, race)


def _race_of(planner: Planner, engine: Step) -> Manifest | None:
    if not isinstance(engine, ChosenStep):
        return None
    return planner.status(engine.race).result or planner.store.head(engine.race.slot)


def _changed_urls(planner: Planner, step: Step) -> list[str]:
    """Of what a step is made from, all whose source is known to have left its copy behind."""
    if not (downloads := planner.sources.downloads).copies:
        return []
    assets = (asset for each in with_ancestors(step) for asset in each.source_assets())
    return downloads.changes(asset_uses(planner.project, assets))


def _pending(planner: Planner, step: Step) -> str:
    why = _changed_urls(planner, step) or (
        reasons_for(planner, step) if planner.store.head(step.slot) else []
    )
    return f"{step.title} is due" + (f": {'; '.join(why)}" if why else "")
