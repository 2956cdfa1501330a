"""What the schedule and the sensors are to start now, and why they leave the rest."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.specs import engine_specs
from planforge.scheduling.retries import Attempt, RunHistory, ScheduledTask, next_try, setbacks
from planforge.scheduling.settling import Settling
from planforge.sources.devices import Devices
from planforge.sources.plugins import files_on_target
from planforge.steps.step import Step, with_ancestors
from planforge.store.documents import digest_of
from planforge.targets.devices import SEEN_PRECISION

Visit = tuple[EngineStatus, list[Step]]


@dataclass(frozen=True)
class Turn:
    """A target's next work: models to build or, with nothing to visit, its device to ask."""

    target: str
    chores: list[ScheduledTask]
    visits: list[Visit] = field(default_factory=list)


def ask_devices(planner: Planner, patience: float) -> None:
    """Wait only so long. A device that has not answered by then is asked again by a run of its own."""
    targets = {spec.target for spec in engine_specs(planner.project)}
    devices = Devices(planner.project, planner.store)  # not the planner's, which a late answer would change
    asking = threading.Thread(target=devices.refresh_all, args=[targets], daemon=True)
    asking.start()
    asking.join(patience)


class Agenda:
    """Takes a planner that has not looked yet. `since` is the time of the schedule's last tick, or 0."""

    def __init__(self, planner: Planner, history: RunHistory, since: float = 0) -> None:
        self.waiting: list[str] = []
        """Why there is more to come."""
        self.left: list[str] = []
        """What will not be tried again as it is, and why."""
        self.done: list[str] = []
        """The targets with nothing under way and nothing to come."""
        self.turns: list[Turn] = []
        self._planner = planner
        self._history = history
        self._since = since
        self._now = time.time()
        self._settling = Settling(planner.project, self._now)
        # Asked before planning: a run that ended in between would look neither under way nor done.
        self._busy = {target for target in (*planner.project.targets, None) if history.is_busy(target)}
        self.statuses = engine_statuses(planner)
        planner.sources.save()
        for target in dict.fromkeys(status.spec.target for status in self.statuses):
            self._plan(target)

    @property
    def is_building(self) -> bool:
        return bool(self.turns or self._busy - {None})

    def admits(self, chore: ScheduledTask, once: bool = False) -> bool:
        """Whether work that follows the builds may start. With `once`, not if it has ever succeeded."""
        if once and any(attempt.outcome == "succeeded" for attempt in self._history.attempts(chore)):
            return False
        if chore.target in self._busy:
            self.waiting.append(f"{chore} has a run under way")
            return False
        return self._is_time_for(chore, self._setbacks(chore))

    def _plan(self, target: str) -> None:
        if target in self._busy:
            self.waiting.append(f"target {target} has a run under way")
            return
        waiting = len(self.waiting)
        work = self._settled_work(target)
        turn = self._probe(target, list(work)) if self._must_ask(target) else self._build(target, work)
        if turn:
            self.turns.append(turn)
        elif len(self.waiting) == waiting and not self._must_ask(target):
            self.done.append(target)

    def _settled_work(self, target: str) -> dict[ScheduledTask, list[Visit]]:
        by_model: dict[str, list[Visit]] = {}
        for status in self.statuses:
            if status.spec.target == target:
                if status.failure and not status.failure.passing:
                    self.left.append(f"{status.spec}: {status.failure.message}")
                by_model.setdefault(status.spec.model, []).append((status, self._to_visit(status)))
        work = {}
        for model, visits in by_model.items():
            if any(steps for _, steps in visits):
                steps = with_ancestors(*(step for status, _ in visits for step in status.steps))
                if changing := self._settling.unsettled(steps):
                    self.waiting.append(f"{changing} may still be changing")
                else:
                    work[ScheduledTask(model, target, _inputs_of(target, steps))] = visits
        return work

    def _to_visit(self, status: EngineStatus) -> list[Step]:
        """What is due and all that follows it, since a step with no asset is only made on the way to one."""
        doomed: set[Step] = set()
        wanted: list[Step] = []
        for step in with_ancestors(*status.steps) if status.due else ():
            failure, needs = self._planner.standing(step).failure, step.needs.values()
            if (failure and not failure.passing) or doomed.intersection(needs):
                doomed.add(step)
            elif step in status.due or any(need in wanted for need in needs):
                wanted.append(step)
        leading_somewhere = with_ancestors(*(step for step in wanted if step in status.steps))
        return [step for step in wanted if step in leading_somewhere]

    def _must_ask(self, target: str) -> bool:
        devices = self._planner.devices
        known = devices.last_known(target)
        return (
            known is None
            or devices.outage(target) is not None
            or (known.seen + SEEN_PRECISION).timestamp() < self._since
            or not known.files.keys() >= set(files_on_target(self._planner.project, target))
        )

    def _probe(self, target: str, wanted_for: list[ScheduledTask]) -> Turn | None:
        """A device gets new tries with each tick of the schedule, and whenever there is new work for it."""
        section = self._planner.project.targets[target]
        chore = ScheduledTask("device", target, digest_of([target, section, wanted_for]))
        earlier = [attempt for attempt in self._setbacks(chore) if attempt.ended > self._since]
        return Turn(target, [chore]) if self._is_time_for(chore, earlier) else None

    def _build(self, target: str, work: dict[ScheduledTask, list[Visit]]) -> Turn | None:
        earlier = {chore: self._setbacks(chore) for chore in work}
        ready = [chore for chore in work if self._is_time_for(chore, earlier[chore])]
        # One model may be what killed a run. Tried one at a time, the others get past it.
        chosen = [chore for chore in ready if not earlier[chore]]
        chosen = chosen or sorted(ready, key=lambda chore: len(earlier[chore]))[:1]
        return Turn(target, chosen, [visit for chore in chosen for visit in work[chore]]) if chosen else None

    def _setbacks(self, chore: ScheduledTask) -> list[Attempt]:
        return setbacks(self._history.attempts(chore), self._since)

    def _is_time_for(self, chore: ScheduledTask, earlier: Sequence[Attempt]) -> bool:
        when = next_try(earlier)
        if when is None:
            cancelled = earlier[0].outcome == "cancelled"
            self.left.append(f"{chore} " + ("was cancelled" if cancelled else f"failed {len(earlier)} times"))
        elif when > self._now:
            self.waiting.append(f"{chore} failed, and is tried again in {when - self._now:.0f} s")
        return when is not None and when <= self._now


def _inputs_of(target: str, steps: list[Step]) -> str:
    """Unlike keys, this is known in advance and stays the same while a run gets part of the way."""
    read = [
        [
            step.slot,
            step.order.recipe,
            step.settings,
            step.digests,
            [d.digest for d in step.datasets.values()],
        ]
        for step in steps
    ]
    return digest_of([target, read])
