"""Choosing the variant of a model that a release ships, from the verdicts in the store."""

import math
from dataclasses import dataclass

from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_status
from planforge.project.shipping import ReleaseSettings
from planforge.project.specs import Scope, engine_specs
from planforge.releases import gates
from planforge.releases.catalogue import require_known
from planforge.releases.release import Member, Timing

NOISE = 0.03  # how far apart two benchmarks of one engine may put its median
_STATES = {"fresh": "not judged yet", "stale": "stale", "missing": "not built", "failed": "failing to build"}


@dataclass(frozen=True)
class Choice:
    status: EngineStatus
    latency: Timing | None
    because: str
    passed_over: dict[str, list[str]]
    """By variant, the reasons why it may not ship."""


def choose(
    planner: Planner, model: str, target: str, settings: ReleaseSettings, last: Member | None
) -> Choice:
    """The variant of a model to ship. `last` is the model's entry in the previous release."""
    specs = {spec.variant: spec for spec in engine_specs(planner.project, Scope([model], (), [target]))}
    if named := settings.variant_of(model):
        specs = {
            named: specs[
                require_known(planner.project, named, specs, f"variant of {model} on {target} called")
            ]
        }
    statuses = {variant: engine_status(planner, spec) for variant, spec in specs.items()}
    objections = {
        variant: _objections(planner, status, settings, last) for variant, status in statuses.items()
    }
    passed = {variant: _latency(statuses[variant]) for variant, found in objections.items() if not found}
    if not passed:
        listed = "".join(f"\n  {variant}: {each}" for variant, found in objections.items() for each in found)
        raise gates.GateError(f"No variant of {model} may be released for {target}:{listed}")
    variant, because = (
        (named, "the project file names it") if named else pick(passed, last.variant if last else None)
    )
    passed_over = {other: found for other, found in objections.items() if found}
    return Choice(statuses[variant], passed[variant], because, passed_over)


def pick(passed: dict[str, Timing | None], incumbent: str | None) -> tuple[str, str]:
    """The fastest variant, and the reason to show. `passed` is in the project file's order."""
    timed = {variant: latency for variant, latency in passed.items() if latency}
    if not timed:
        return next(iter(passed)), "no latency was measured, and it is the first that passed"
    shapes = next(iter(timed.values())).shapes
    alike = {variant: latency for variant, latency in timed.items() if latency.shapes == shapes}
    fastest = min(alike, key=lambda variant: alike[variant].p50)
    if incumbent != fastest and incumbent in alike and _within_noise(alike[incumbent], alike[fastest]):
        return incumbent, f"it was in the last release, and {fastest} is faster only within the noise"
    return fastest, "it is the fastest that passed"


def _within_noise(slower: Timing, faster: Timing) -> bool:
    return slower.p50 - faster.p50 <= max(NOISE * slower.p50, math.hypot(slower.std, faster.std))


def _objections(
    planner: Planner, status: EngineStatus, settings: ReleaseSettings, last: Member | None
) -> list[str]:
    if not (accuracy := status.accuracy):
        return [f"it is {_STATES[status.state]} ({'; '.join(status.reasons)}); see `planforge build`"]
    target, latency = status.spec.target, _latency(status)
    is_same = last and all(
        last.manifests.get(kind) == step.id for kind, step in status.current.items() if kind != "graph"
    )
    return [
        *(
            f"{sentence}, and building again gave the same bytes; change what it is made from"
            for sentence in planner.revocations.behind(status.current["engine"]).values()
        ),
        *gates.dla_objections(planner.store, status.current["engine"]),
        *gates.accuracy_objections(accuracy, planner.project.targets[target]),
        *gates.latency_objections(latency, settings.latency_limit(target)),
        *(gates.regressions(accuracy, latency, last, settings) if last and not is_same else ()),
    ]


def _latency(status: EngineStatus) -> Timing | None:
    for timed in status.benchmark.measurements if status.benchmark else ():
        return Timing(timed.shapes, timed.compute.p50, timed.compute.p99, timed.compute.std)
    return None
