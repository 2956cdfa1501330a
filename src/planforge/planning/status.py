"""Where each engine of a project stands."""

from dataclasses import dataclass, field
from typing import Literal

from planforge.planning.failures import Failure
from planforge.planning.planner import Planner
from planforge.planning.reasons import reasons_for
from planforge.project.specs import EVERYTHING, EngineSpec, Scope, engine_specs
from planforge.runtime.errors import PlanforgeError
from planforge.sources.devices import NeverReachedError
from planforge.steps.step import Step, with_ancestors
from planforge.store.manifest import Kind, Manifest, Slot
from planforge.targets.devices import KnownDevice

State = Literal["fresh", "stale", "missing", "failed"]


@dataclass(frozen=True)
class EngineStatus:
    spec: EngineSpec
    device: KnownDevice | None
    outage: str | None
    """Why the target did not answer when it was last asked."""
    state: State
    """Of the engine itself. A fresh one may still have its accuracy check or benchmark due."""
    reasons: list[str]
    engine: Manifest | None
    """The current engine or, where there is none, the last one."""
    steps: tuple[Step, ...] = ()
    """Its graph, engine, accuracy and benchmark, if they could be planned."""
    current: dict[Kind, Manifest] = field(default_factory=dict)
    """The results of those steps that are made from today's inputs."""
    due: list[Step] = field(default_factory=list)
    """What `build` would visit, in order."""
    failure: Failure | None = None
    notes: tuple[str, ...] = ()
    """What was assumed, or weakens its verdict."""

    @property
    def verdict(self) -> str | None:
        accuracy = self.current.get("accuracy")
        return accuracy.facts["verdict"] if accuracy else None


def engine_statuses(planner: Planner, scope: Scope = EVERYTHING) -> list[EngineStatus]:
    """By each device's last known fingerprint. A wrong input fails the engines that read it and no others."""
    return [engine_status(planner, spec) for spec in engine_specs(planner.project, scope)]


def engine_status(planner: Planner, spec: EngineSpec) -> EngineStatus:
    known = (spec, planner.devices.last_known(spec.target), planner.devices.outage(spec.target))
    slot = Slot("engine", spec.model, spec.variant, spec.target)
    try:
        steps = planner.engine(spec)
        own = (steps.graph, steps.engine, steps.accuracy, steps.benchmark)
    except NeverReachedError as error:
        last = planner.store.head(slot)
        return EngineStatus(*known, "stale" if last else "missing", [str(error)], last)
    except PlanforgeError as error:
        return EngineStatus(
            *known, "failed", [str(error)], planner.store.head(slot), failure=Failure.of(error)
        )
    current = {step.slot.kind: result for step in own if (result := planner.standing(step).result)}
    engine = current.get("engine") or planner.store.head(slot)
    if "engine" in current and engine and engine.needed != engine.parents.keys():
        current["graph"] = planner.store.readable(engine.graph_id) or current["graph"]
    due = [step for step in with_ancestors(*own) if planner.is_due(step)]
    failure = next(filter(None, (planner.standing(step).failure for step in due)), None)
    state: State
    if failure:
        state, reasons = "failed", [failure.message]
    elif "engine" in current:
        pending = (step for step in own if step.slot.kind not in current)
        state, reasons = "fresh", [_pending(planner, step) for step in pending]
    else:
        state, reasons = "stale" if engine else "missing", reasons_for(planner, steps.engine)
    outage = [known[2]] if known[2] and known[2] not in reasons else []
    return EngineStatus(
        *known, state, reasons + outage, engine, own, current, due, failure, tuple(steps.notes())
    )


def _pending(planner: Planner, step: Step) -> str:
    what = "the accuracy check" if step.slot.kind == "accuracy" else "the benchmark"
    why = reasons_for(planner, step) if planner.store.head(step.slot) else []
    return f"{what} is due" + (f": {'; '.join(why)}" if why else "")
