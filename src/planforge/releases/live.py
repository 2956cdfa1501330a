"""The release's `max_task_drop`: comparing an engine with the model that it would replace."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.status import EngineStatus
from planforge.planning.watcher import Failure
from planforge.releases.catalogue import places_of
from planforge.releases.descent import LEAVE_LINEAGE, lacks_lineage
from planforge.releases.gates import ONCE, labels_needed
from planforge.releases.incumbent import Incumbent
from planforge.releases.ledger import Ledger
from planforge.releases.release import Release
from planforge.releases.shared_history import fetch
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.sources.devices import require_within_reach
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep
from planforge.steps.engine import EngineStep, graph_id
from planforge.steps.rescore import RescoreFacts, RescoreStep
from planforge.store.blobs import DamagedRecordError
from planforge.tasks.metric import points
from planforge.tasks.table import Task


class RescoreDue(PlanforgeError):
    """A live model has to be run before the gate can decide, and the caller runs nothing."""

    def __init__(self, key: str) -> None:
        super().__init__("The live model has not been scored on today's validation set.")
        self.key = key


class LiveGate:
    """For one release name on one target. Without a `runner`, it writes nothing and may raise RescoreDue."""

    def __init__(
        self, planner: Planner, ledger: Ledger, name: str, target: str, runner: Runner | None
    ) -> None:
        self.notes: dict[str, None] = {}
        """How each figure that is not the recorded one came about."""
        self._planner, self._ledger, self._runner = planner, ledger, runner
        self._name, self._target = name, target
        self._errors: dict[str, PlanforgeError] = {}

    def objections(self, status: EngineStatus, limit: float | None) -> Iterator[str]:
        if limit is None:
            return
        accuracy, today = (
            AccuracyFacts.of(status.current[AccuracyStep]),
            self._planner.step(AccuracyStep, status.spec),
        )
        replaced = self._replaced(model := status.spec.model)
        untraced = [called for called, each in replaced.items() if lacks_lineage(self._planner.store, each)]
        for called in untraced:
            if replaced[called].models[model].sha256 != status.current[EngineStep].outputs["engine"]:
                yield (
                    f"`max_task_drop` is set, but {called} has no lineage to tell what it was scored on; "
                    f"{LEAVE_LINEAGE}, or {ONCE}"
                )
        rivals = {
            called: incumbent
            for called, release in replaced.items()
            if called not in untraced
            and not (incumbent := Incumbent(self._planner, release, today)).is_same_as(status.current)
        }
        if not (score := accuracy.on_labels):
            if rivals:
                yield f"`max_task_drop` is set, but {labels_needed(accuracy)}"
            return
        task, value = score
        for called, incumbent in rivals.items():
            try:
                before, where = self._score(called, incumbent, task)
            except PlanforgeError as error:
                if isinstance(error, RescoreDue) or Failure.of(error).transient:
                    raise
                yield (
                    f"`max_task_drop` is set, but {called} has no {task.title} for today's validation set, "
                    f"and cannot be scored on it: {str(error).rstrip('.')}. Validate as it was validated "
                    f"until this retrain is live, or {ONCE}"
                )
                continue
            if round(before - value, 9) > limit:
                yield (
                    f"its {task.title} is {points(value)}, {points(before - value)} points below the "
                    f"{points(before)} of {called}{where}; the release's `max_task_drop` allows "
                    f"{points(limit)}"
                )

    def _replaced(self, model: str) -> dict[str, Release]:
        """What to call each release to compare with. Where the model is live nowhere, the last one made."""
        if live := [release for release in self._live if model in release.models]:
            return {f"the live {release}": release for release in live}
        last = map(self._ledger.release, self._ledger.ids(self._name, self._target)[-1:])
        return {f"the last release {release}": release for release in last if model in release.models}

    @cached_property
    def _live(self) -> list[Release]:
        """Hosts may differ, and after an interrupted switch either release may be live."""
        project = self._planner.project
        places = places_of(project, self._target) if project.targets[self._target].deploy_to else []
        live = {each for place in places for each in self._ledger.site(place, self._name).kept(0)}
        return [self._ledger.release(each) for each in sorted(live)]

    def _score(self, called: str, incumbent: Incumbent, task: Task) -> tuple[float, str]:
        """Its score on today's validation set, and words to add if that is not the recorded one."""
        if (recorded := incumbent.comparable_score(task)) is not None:
            return recorded, ""
        step = incumbent.rescore_step(task)
        facts = self._facts(step)
        if facts.value is None:
            raise InputError(str(facts.problem))
        note = (
            f"{step.slot.model}: {called} was judged on other data or in another way, so it was "
            f"{'run' if step.config.measured else 'simulated'} on today's validation set, "
            f"where its {task.title} is {points(facts.value)}"
        )
        if step.model.task and not incumbent.member.task:
            note += ". It named no `task`, so today's was assumed"
        self.notes[note] = None
        return facts.value, " on today's validation set"

    def _facts(self, step: RescoreStep) -> RescoreFacts:
        planner, parents = self._planner, step.released.parents
        if result := planner.reusable(step, parents):
            return RescoreFacts.of(result)
        fetch(planner, step.config.runs.values(), offline=not self._runner)
        if not all(map(planner.store.holds, step.config.runs.values())):
            raise InputError(f"the store does not have its {'engine' if step.config.measured else 'graph'}")
        if not planner.store.is_writable:
            raise InputError(f"the store {planner.store.root} is read-only")
        key = step.key(parents)
        if not self._runner:
            raise RescoreDue(key)
        if key not in self._errors:  # each variant asks
            try:
                require_within_reach(planner.project, [self._target] * step.config.measured)
                return RescoreFacts.of(self._runner.ensure_from(step, parents))
            except PlanforgeError as error:
                self._errors[key] = error
        raise self._errors[key]


def graphs_to_keep(planner: Planner, release: Release) -> Iterator[str]:
    """The objects that the gate simulates, should the validation set change while a release is live."""
    settings, store = planner.project.releases.get(release.name), planner.store
    for member in release.models.values() if settings and settings.max_task_drop is not None else ():
        with suppress(DamagedRecordError):
            yield from store.manifest(graph_id(store.manifest(member.engine_manifest))).outputs.values()
