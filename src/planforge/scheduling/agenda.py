"""What the schedule and the sensors are to start now, and why they leave the rest."""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile

from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.specs import engine_specs
from planforge.releases.catalogue import release_targets, releases_of
from planforge.releases.deploy.holdups import Prospect
from planforge.releases.ledger import Ledger, Site
from planforge.scheduling.retries import Attempt, RunHistory, ScheduledTask, next_try, recent_failures
from planforge.scheduling.settling import Settling
from planforge.sources.devices import Devices
from planforge.sources.plugins import files_on_target
from planforge.steps.core.step import Step, with_ancestors
from planforge.store.documents import digest_of
from planforge.targets.devices import SEEN_PRECISION

Visit = tuple[EngineStatus, list[Step]]
"""An engine, and those of its steps that a run is to go through."""


@dataclass(frozen=True)
class TargetWork:
    """A target's next run: models to build or, if `visits` is empty, only a probe of its device."""

    target: str
    tasks: list[ScheduledTask]
    visits: list[Visit] = field(default_factory=list)


def ask_devices(planner: Planner, timeout: float) -> None:
    """Probe all devices for up to `timeout` seconds. One that is slower gets a run of its own later."""
    targets = {spec.target for spec in engine_specs(planner.project)}
    devices = Devices(planner.project, planner.store)  # a copy, so that a late answer cannot alter a plan
    asking = threading.Thread(target=devices.refresh_all, args=[targets], daemon=True)
    asking.start()
    asking.join(timeout)


class Agenda:
    """What one tick should launch. `since` is the time of the schedule's last tick, or 0.

    The planner must be new: it caches what it reads.
    """

    def __init__(self, planner: Planner, history: RunHistory, since: float = 0) -> None:
        self.waiting: list[str] = []
        """Why some work cannot start yet."""
        self.left: list[str] = []
        """The work that was given up until its inputs change, and why."""
        self.done: list[str] = []
        """The targets with nothing under way and nothing to come."""
        self.next_work: list[TargetWork] = []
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
        return bool(self.next_work or self._busy - {None})

    def admits(self, task: ScheduledTask, once: bool = False) -> bool:
        """Whether a table or deployment task may start now. With `once`, not if it has ever succeeded."""
        if once and any(attempt.outcome == "succeeded" for attempt in self._history.attempts(task)):
            return False
        if task.target in self._busy:
            self.waiting.append(f"{task} has a run under way")
            return False
        return self._is_time_for(task, self._failures(task))

    def _plan(self, target: str) -> None:
        if target in self._busy:
            self.waiting.append(f"target {target} has a run under way")
            return
        waiting = len(self.waiting)
        work = self._settled_work(target)
        next_up = self._probe(target, list(work)) if self._must_ask(target) else self._build(target, work)
        if next_up:
            self.next_work.append(next_up)
        elif len(self.waiting) == waiting and not self._must_ask(target):
            self.done.append(target)

    def _settled_work(self, target: str) -> dict[ScheduledTask, list[Visit]]:
        by_model: dict[str, list[Visit]] = {}
        for status in self.statuses:
            if status.spec.target == target:
                if status.failure and not status.failure.transient:
                    self.left.append(f"{status.spec}: {status.failure.message}")
                by_model.setdefault(status.spec.model, []).append((status, self._to_visit(status)))
        work = {}
        for model, visits in by_model.items():
            if any(steps for _, steps in visits):
                steps = with_ancestors(*(step for status, _ in visits for step in status.steps))
                if changing := self._settling.unsettled(steps):
                    origin = self._planner.sources.downloads.origin(changing)
                    self.waiting.append(f"{origin or changing} may still be changing")
                else:
                    work[ScheduledTask(model, target, _inputs_of(target, steps))] = visits
        return work

    def _to_visit(self, status: EngineStatus) -> list[Step]:
        """The stale steps and their descendants, since a step with no asset runs only for one that has."""
        blocked: set[Step] = set()
        wanted: list[Step] = []
        for step in with_ancestors(*status.steps) if status.due else ():
            failure, needs = self._planner.status(step).failure, step.needs.values()
            if (failure and not failure.transient) or blocked.intersection(needs):
                blocked.add(step)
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

    def _probe(self, target: str, wanted_for: list[ScheduledTask]) -> TargetWork | None:
        """A run that probes the device. Its attempts start again with each scheduled tick or new work."""
        section = self._planner.project.targets[target]
        task = ScheduledTask("device", target, digest_of([target, section, wanted_for]))
        earlier = [attempt for attempt in self._failures(task) if attempt.ended > self._since]
        return TargetWork(target, [task]) if self._is_time_for(task, earlier) else None

    def _build(self, target: str, work: dict[ScheduledTask, list[Visit]]) -> TargetWork | None:
        earlier = {task: self._failures(task) for task in work}
        ready = [task for task in work if self._is_time_for(task, earlier[task])]
        # Retry models one at a time, so that one which kills its run cannot block the others.
        chosen = [task for task in ready if not earlier[task]]
        chosen = chosen or sorted(ready, key=lambda task: len(earlier[task]))[:1]
        visits = [visit for task in chosen for visit in work[task]]
        return TargetWork(target, chosen, visits) if chosen else None

    def _failures(self, task: ScheduledTask) -> list[Attempt]:
        return recent_failures(self._history.attempts(task), self._since)

    def _is_time_for(self, task: ScheduledTask, earlier: Sequence[Attempt]) -> bool:
        when = next_try(earlier)
        if when is None:
            cancelled = earlier[0].outcome == "cancelled"
            self.left.append(f"{task} " + ("was cancelled" if cancelled else f"failed {len(earlier)} times"))
        elif when > self._now:
            self.waiting.append(f"{task} failed, and is tried again in {when - self._now:.0f} s")
        return when is not None and when <= self._now


def _inputs_of(target: str, steps: list[Step]) -> str:
    """A digest of the steps' inputs. Unlike their keys, it does not change as a run makes progress."""
    read = [
        [step.slot, step.recipe, step.settings, step.digests, [d.digest for d in step.datasets.values()]]
        for step in steps
    ]
    return digest_of([target, read])


@dataclass(frozen=True)
class DueDeployment:
    name: str
    target: str
    task: ScheduledTask
    """Its inputs change with each ledger entry, so its attempts are the runs that died before writing one."""


def due_deployments(
    planner: Planner, now: float, left: list[str] | None = None, targets: Collection[str] | None = None
) -> Iterator[DueDeployment]:
    """The releases that `auto_deploy` should deploy. Why it holds others back is added to `left`."""
    project, ledger = planner.project, Ledger(planner.store)
    for name, settings in releases_of(project).items():
        for target in release_targets(project, settings):
            if not project.targets[target].auto_deploy or (targets is not None and target not in targets):
                continue
            prospect = Prospect.of(planner, ledger, name, target)
            release, sites = prospect.release, prospect.sites
            if release and any(_is_due(site, release, now) for site in prospect.behind):
                inputs = digest_of([release, [(site.place, len(site.entries)) for site in sites]])
                yield DueDeployment(name, target, ScheduledTask(f"deployment of {name}", target, inputs))
            elif left is not None:
                left += (f"{name} is not deployed to {target}: {why}" for why in prospect.holdups)


def _is_due(site: Site, release: str, now: float) -> bool:
    """A host's attempts come from the ledger, since one run may reach some hosts and miss others."""
    if site.is_held:
        return False
    latest = takewhile(lambda each: each.release == release and each is not site.last, reversed(site.entries))
    failures = []
    for entry in latest:
        if entry.outcome in ("failed", "unreachable", "abandoned"):  # abandoned: its run was interrupted
            ended = datetime.fromisoformat(entry.time).timestamp()
            failures.append(Attempt("refused" if entry.outcome == "failed" else "unreachable", ended))
    when = next_try(failures)
    return when is not None and when <= now
