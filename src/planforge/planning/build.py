"""A build from start to finish: what it has to visit, and what became of each engine."""

from dataclasses import dataclass
from typing import Literal

from planforge.planning.fetching import fetch_devices, fetch_results, remote_of
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_status
from planforge.planning.watcher import Failure, Watcher
from planforge.project.schema import ProjectSettings
from planforge.project.specs import Scope, engine_specs
from planforge.runtime.progress import Reporter
from planforge.sources.devices import require_within_reach
from planforge.steps.core.step import Step, with_ancestors
from planforge.store.manifest import Manifest, Slot, timestamp

Action = Literal["built", "reused", "failed", "skipped"]


@dataclass(frozen=True)
class BuildResult:
    status: EngineStatus
    action: Action
    failure: Failure | None

    @property
    def exit_status(self) -> int:
        if self.failure:
            return self.failure.exit_status
        return int(self.action == "skipped" or self.status.verdict == "fail")


class BuildSession(Watcher):
    """Checks the inputs, probes the devices and plans. As a watcher, it then collects the steps' results."""

    def __init__(
        self, project: ProjectSettings, scope: Scope, terminal: Watcher, force: bool = False
    ) -> None:
        self.planner = Planner(project)
        self.started = timestamp()
        self.force = force
        self.scope = scope
        self._terminal = terminal
        self._made: set[str] = set()
        self._failures: dict[Slot, Failure] = {}
        self._lost: dict[str, Failure] = {}
        specs = engine_specs(project, scope)
        require_within_reach(project, (spec.target for spec in specs))
        self.planner.download((spec.model for spec in specs), terminal.reporter)
        self.planner.check_sources(specs)
        self.planner.devices.refresh_all((spec.target for spec in specs), terminal.reporter("devices"))
        remote = remote_of(self.planner, terminal.reporter("remote"))
        if remote:
            fetch_devices(self.planner, remote, specs)
            for step in fetch_results(self.planner, remote, [] if force else specs):
                terminal.reporter(str(step.slot)).log("info", "taken from the remote")
        self.is_offline = bool(remote and remote.error)
        """Whether the remote failed, so that the build's runs need not wait for it again."""
        self.before = [engine_status(self.planner, spec) for spec in specs]
        for status in self.before:
            if status.outage and not self.is_cut_off(status):
                self.planner.devices.assume(status.spec.target, status.outage, terminal.reporter("devices"))
        self.planner.sources.save()

    @property
    def has_work(self) -> bool:
        """Whether any run is needed. An unreachable target gets one, so that Dagster shows its failure."""
        return any(self.is_cut_off(status) or self.to_visit(status) for status in self.before)

    def is_cut_off(self, status: EngineStatus) -> bool:
        """Whether an engine fails for want of its device. With a remote, one that is all there does not."""
        is_complete = bool(status.steps) and not (status.due or self.force)
        return bool(status.outage) and not (self.planner.project.remote and is_complete)

    def to_visit(self, status: EngineStatus) -> list[Step]:
        if status.outage or not status.steps:
            return []
        if not self.force:
            return status.due
        # Forcing one variant or target leaves alone what it shares with the others.
        narrowed = bool(self.scope.variants or self.scope.targets)
        return [
            step
            for step in with_ancestors(*status.steps)
            if step.slot.variant or not narrowed or step in status.due
        ]

    def results(self) -> list[BuildResult]:
        if not self.has_work:
            return [self._result(status) for status in self.before]
        self.planner.reassess()
        after = [engine_status(self.planner, status.spec) for status in self.before]
        self.planner.sources.save()
        if self._made and self.planner.project.remote:
            self.reporter("remote").log("info", "what was made here is shared once you run `planforge push`")
        return [self._result(status) for status in after]

    def reporter(self, subject: str) -> Reporter:
        return self._terminal.reporter(subject)

    def made(self, slot: Slot, result: Manifest) -> None:
        self._made.add(result.id)
        self._terminal.made(slot, result)

    def failed(self, slot: Slot, failure: Failure) -> None:
        self._failures[slot] = failure
        self._terminal.failed(slot, failure)

    def lost(self, target: str, message: str) -> None:
        """Record that the process which was building a target's engines died without reporting a failure."""
        self._lost[target] = Failure(message, transient=True)

    def _result(self, status: EngineStatus) -> BuildResult:
        # Not all failures are on record: a forced step keeps its old result, and the disk may be full.
        seen = (self._failures.get(step.slot) for step in with_ancestors(*status.steps))
        outage = self.is_cut_off(status) and status.outage
        failure = Failure(outage) if outage else next(filter(None, seen), status.failure)
        if failure:
            return BuildResult(status, "failed", failure)
        lost = self._lost.get(status.spec.target)
        is_unfinished = len(status.current) < len(status.steps)
        if lost and (is_unfinished or self.force):
            return BuildResult(status, "failed", lost)
        if is_unfinished or not status.engine:
            return BuildResult(status, "skipped", None)
        return BuildResult(status, "built" if status.engine.id in self._made else "reused", None)
