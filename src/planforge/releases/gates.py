"""What keeps an engine from shipping. Missing evidence never counts as a pass."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from planforge.accuracy.settings import MOST_TASK_DROP
from planforge.lineage.revocations import Revocations
from planforge.planning.planner import Planner
from planforge.project.shipping import Destination, ReleaseSettings
from planforge.project.specs import EngineSpec, Scope, engine_specs
from planforge.releases.descent import lacks_lineage, revoked
from planforge.releases.release import Member, Release, Timing
from planforge.runtime.builder.layers import why_not_on_dla
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.progress import SILENT, Reporter
from planforge.steps.accuracy import (
    AccuracyFacts,
    differs_only_in_gates,
    judged_task,
    verdict_of,
    was_judged_by,
)
from planforge.steps.engine import EngineConfig, layers_of
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest
from planforge.store.store import Store
from planforge.tasks.table import BY_METRIC, TASKS

ONCE = "remove the gate for this one release"


class GateError(PlanforgeError):
    """A gate refused an engine or a release."""


def accuracy_objections(facts: AccuracyFacts, destination: Destination) -> Iterator[str]:
    if facts.verdict != "pass":
        yield _failure(facts)
        return
    if facts.basis != "measured" and not destination.accept_simulated:
        yield "its accuracy was only simulated; build on a GPU, or give the target `accept_simulated: true`"
    accepted = destination.accept_generated
    if facts.data == "generated" and not (destination.accept_simulated if accepted is None else accepted):
        yield (
            "it was judged on generated inputs; give the model `validation: {dataset: NAME}`, "
            "or the target `accept_generated: true`"
        )


def dla_objections(store: Store, engine: Manifest) -> Iterator[str]:
    """Object to a DLA engine that has no layer on the DLA, as earlier versions of planforge could build."""
    if EngineConfig.of(engine).options.dla_core is not None:
        yield from filter(None, [why_not_on_dla(layers_of(store, engine))])


def latency_objections(latency: Timing | None, limit: float | None) -> Iterator[str]:
    if limit is not None and latency is None:
        yield "`max_latency_ms` is set, but its latency has not been measured on a GPU"
    elif limit is not None and latency and latency.p50 > limit:
        yield f"it takes {latency.p50:.3g} ms, and `max_latency_ms` is {limit:g}"


def regressions(
    accuracy: AccuracyFacts, latency: Timing | None, last: Member, settings: ReleaseSettings
) -> Iterator[str]:
    """How an engine is worse than the last release's. A gate with nothing to compare objects too."""
    before, allowed = last.latency, settings.max_slowdown
    if allowed is not None:
        if latency is None:
            yield "`max_slowdown` is set, but its latency has not been measured on a GPU"
        elif before is None or latency.shapes != before.shapes:
            yield f"`max_slowdown` is set, but the last release was not timed at these shapes; {ONCE}"
        elif latency.p50 > before.p50 * (1 + allowed):
            yield (
                f"it takes {latency.p50:.3g} ms against the last release's {before.p50:.3g}, "
                f"and `max_slowdown` is {allowed:g}"
            )
    old, new, drop = last.check.snr_db, accuracy.snr_db, settings.max_snr_drop_db
    if drop is not None:
        if new is None:
            yield "`max_snr_drop_db` is set, but its snr_db is unknown; that takes an output of floats"
        elif old is None:
            yield f"`max_snr_drop_db` is set, but the last release's snr_db is unknown; {ONCE}"
        elif old - new > drop:
            yield (
                f"its snr_db is {new:.4g} against the last release's {old:.4g}, "
                f"and `max_snr_drop_db` is {drop:g}"
            )


def labels_needed(accuracy: AccuracyFacts) -> str:
    """Why `max_task_drop` has no score to compare, and the remedy."""
    if not accuracy.task:
        return "it has no score on labels; give the model labelled `validation` samples and a `task`"
    return (
        f"its {accuracy.task.title} is an estimate from its own FP32 model, which cannot show that a retrain "
        f"is worse; label the validation set ({BY_METRIC[accuracy.task.metric].labels})"
    )


def first_release_notes(accuracy: AccuracyFacts, settings: ReleaseSettings) -> Iterator[str]:
    if gates := ", ".join(f"`{gate}`" for gate in settings.regression_gates):
        yield f"this is its first release, so {gates} had nothing to compare it with"
    if settings.max_snr_drop_db is not None and accuracy.snr_db is None:
        yield "`max_snr_drop_db` will refuse the next release, since it takes an output of floats"
    if settings.max_task_drop is not None and not accuracy.on_labels:
        yield f"`max_task_drop` will refuse the next release, since {labels_needed(accuracy)}"


def loose_gate_notes(settings: ReleaseSettings) -> Iterator[str]:
    if (limit := settings.max_task_drop or 0) > MOST_TASK_DROP:
        yield (
            f"the release's `max_task_drop: {limit:g}` lets a retrain lose {100 * limit:g} points. "
            f"0.01 is one point, so you may have meant {limit / 100:g}"
        )


def require_sound_revocations(revocations: Revocations) -> None:
    if damage := revocations.snapshot.damage:
        raise GateError(
            f"{damage}. Nothing ships while a revocation may be lost. Restore the file from a backup, "
            "or run `planforge verify --accept-edits`."
        )


def require_shippable(planner: Planner, release: Release, target: str, reporter: Reporter = SILENT) -> None:
    """Hold an earlier release to today's revocations, verdicts and gates."""
    require_sound_revocations(planner.revocations)
    settings, problems = planner.project.releases.get(release.name), []
    is_traced = not lacks_lineage(planner.store, release)
    for model, member in release.models.items():
        objections = [
            *revoked(planner.store, planner.revocations, release, model),
            *(
                _by_todays_verdicts(planner, member, model, target)
                if is_traced
                else accuracy_objections(member.check, planner.project.targets[target])
            ),
            *latency_objections(member.latency, settings.latency_limit(target) if settings else None),
        ]
        problems += [f"\n  {model}/{member.variant}: {objection}" for objection in objections]
    if problems:
        raise GateError(f"{release} may not ship:{''.join(problems)}")
    if not is_traced:
        reporter.log(
            "warning",
            f"{release} came without its lineage, so it goes by the verdict in its release.json, and was not "
            "held to today's accuracy gates",
        )


def _by_todays_verdicts(planner: Planner, member: Member, model: str, target: str) -> Iterator[str]:
    engine = planner.store.manifest(member.engine_manifest)
    successors = _successors(planner, member, model, target)
    judgement = _judgement_in_force(planner.store, engine, member, successors)
    yield from dla_objections(planner.store, engine)
    yield from accuracy_objections(AccuracyFacts.of(judgement), planner.project.targets[target])
    yield from _misses_todays_gates(planner, judgement, successors)


def failed_gates(planner: Planner, release: Release, model: str, target: str) -> list[str]:
    """Why an engine that passed when it was released does not pass today."""
    member = release.models[model]
    engine = planner.store.manifest(member.engine_manifest)
    successors = _successors(planner, member, model, target)
    judgement = _judgement_in_force(planner.store, engine, member, successors)
    if AccuracyFacts.of(judgement).verdict == "fail":
        return [_failure(AccuracyFacts.of(judgement))]
    return _misses_todays_gates(planner, judgement, successors)


def _misses_todays_gates(planner: Planner, judgement: Manifest, successors: list[EngineSpec]) -> list[str]:
    """Hold an old verdict to today's gates. Tighter gates may build a new engine and not judge this one."""
    if AccuracyFacts.of(judgement).verdict != "pass":
        return []
    missed = min((_shortfalls(planner, judgement, spec) for spec in successors), key=len, default=[])
    return [f"it misses today's accuracy gates: {'; '.join(missed)}"] if missed else []


def _successors(planner: Planner, member: Member, model: str, target: str) -> list[EngineSpec]:
    """The variant whose gates apply today. If it is gone, those of the same precision."""
    if model not in planner.project.models:
        return []
    specs = [spec for spec in engine_specs(planner.project, Scope([model])) if spec.target == target]
    own = [spec for spec in specs if spec.variant == member.variant]
    return own or [spec for spec in specs if spec.settings.precision == member.precision]


def _shortfalls(planner: Planner, judgement: Manifest, spec: EngineSpec) -> list[str]:
    task, settings = planner.project.models[spec.model].task, spec.accuracy
    judged = judged_task(judgement)
    same_type = judged and task and judged.type == task.type
    same_boxes = judged and task and judged.confidence == task.confidence
    if was_judged_by(judgement, settings) and (not spec.by_task or (same_type and same_boxes)):
        return []
    from planforge.accuracy.review import shortfalls  # an audit seldom needs NumPy

    verdict = verdict_of(planner.store, judgement)
    if not same_type:  # naming a task is not setting a gate, so its default limit does not reach back
        settings = settings.model_copy(update={"max_task_drop": spec.settings.accuracy.max_task_drop})
    if verdict.task and verdict.task.name != TASKS[task.type if task else "classify"].title:
        verdict = replace(verdict, task=None)
    return list(shortfalls(verdict if same_boxes else replace(verdict, lost_boxes=None), settings))


def _failure(facts: AccuracyFacts) -> str:
    told = "; ".join(facts.failures)
    return f"it failed its accuracy check: {told}" if facts.verdict else told


def _judgement_in_force(
    store: Store, engine: Manifest, member: Member, successors: list[EngineSpec]
) -> Manifest:
    """The latest check, unless its gates have been taken back since for those of an earlier one."""
    judgements = _judgements(store, engine, member)
    by_todays_gates = (
        each
        for each in judgements
        if differs_only_in_gates(each, judgements[0])
        and any(was_judged_by(each, spec.accuracy) for spec in successors)
    )
    return next(by_todays_gates, judgements[0])


def _judgements(store: Store, engine: Manifest, member: Member) -> list[Manifest]:
    """The engine's checks for this variant, the latest first. Other variants may share the engine."""
    judgements = [store.manifest(member.check_manifest)]
    for record_id in store.findings(engine):
        with suppress(DamagedRecordError):  # the planner has it judged again
            judgements.append(store.manifest(record_id))
    own = [each for each in judgements if each.slot == judgements[0].slot]
    head = store.head(own[0].slot)
    return sorted(own, key=lambda each: (each == head, each.created), reverse=True)
