"""The project and its store as a run uses them, and the run's log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import dagster as dg
from pydantic import AwareDatetime, Field, PrivateAttr, TypeAdapter, ValidationError

from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.watcher import Failure, Watcher
from planforge.project.loader import load_project
from planforge.project.schema import ProjectSettings
from planforge.reports.pace import Pace
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Level, Reporter
from planforge.steps.core.context import DeviceAccess
from planforge.steps.core.step import AssetKey
from planforge.store.manifest import Manifest, Slot, timestamp

Context = dg.AssetExecutionContext | dg.AssetCheckExecutionContext

_SECONDS_BETWEEN_PROGRESS = 5.0  # each line is a row in Dagster's database
FORCE_TAG = "planforge/force"
"""On a run: make again the selected assets, unless they were made since the run, or this tag's time."""
OFFLINE_TAG = "planforge/offline"
"""On a run, set to true: its steps take nothing from the remote."""
PROJECT_TAG = "planforge/project"
"""On a run: its project file. Several projects may share one Dagster instance."""


class ProjectResource(dg.ConfigurableResource["ProjectResource"]):
    """The project and its planner. The file is read when a run starts, so the whole run sees one version."""

    path: str = Field(description="The project file.")
    tag: str = Field(default=PROJECT_TAG, description="The run tag that names it.")

    _planner: Planner | None = PrivateAttr(default=None)

    @property
    def planner(self) -> Planner:
        if self._planner is None:
            self._planner = Planner(load_project(self.path))
        return self._planner

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator["ProjectResource"]:
        if context.run and context.instance:
            self._claim(context.run, context.instance)
        with self.planner.store.running(context.run.run_id if context.run else "none"):
            try:
                yield self
            finally:
                self.planner.sources.save()

    def _claim(self, run: dg.DagsterRun, instance: dg.DagsterInstance) -> None:
        own, tagged = project_tag(self.planner.project, self.tag), run.tags.get(self.tag)
        if tagged is None:  # the UI's Materialize button runs no job of ours
            instance.add_run_tags(run.run_id, own)
        elif tagged != own[self.tag] and Path(tagged).exists():
            raise InputError(f"This run is for the project {tagged}, not {self.path}. Launch a new one.")


def project_tag(project: ProjectSettings, tag: str = PROJECT_TAG) -> dict[str, str]:
    return {tag: str(project.path.resolve())}


class RunLog(Watcher):
    def __init__(self, context: Context, terminal: Watcher) -> None:
        self.context = context
        """Of the asset that is running now."""
        self.started = timestamp()
        self.reported: set[tuple[AssetKey, str | None]] = set()
        """The assets and partitions that this run has brought up to date in Dagster."""
        self._terminal = terminal

    def reporter(self, subject: str) -> Reporter:
        return _RunReporter(self.context.log, self._terminal.reporter(subject))

    def made(self, slot: Slot, result: Manifest) -> None:
        self._terminal.made(slot, result)

    def failed(self, slot: Slot, failure: Failure) -> None:
        self._terminal.failed(slot, failure)


class _RunReporter(Reporter):
    def __init__(self, log: dg.DagsterLogManager, terminal: Reporter) -> None:
        self._log = log
        self._terminal = terminal
        self._last_progress = time.monotonic()
        self._pace = Pace()

    def log(self, level: Level, message: str) -> None:
        self._terminal.log(level, message)
        if level != "debug":
            self._log.log(level.upper(), message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        self._terminal.progress(task, done, total)
        advance = self._pace.advance(task, done, total)
        if time.monotonic() - self._last_progress > _SECONDS_BETWEEN_PROGRESS:
            self._last_progress = time.monotonic()
            self._log.info(f"{task}: {advance}")


class StoreResource(dg.ConfigurableResource["StoreResource"]):
    """Makes what is stale and reuses what is not."""

    project: dg.ResourceDependency[ProjectResource]
    terminal: dg.ResourceDependency[Watcher]
    force: bool = Field(default=False, description="Make the selected assets again, even if they are fresh.")

    _log: RunLog | None = PrivateAttr(default=None)
    _runner: Runner | None = PrivateAttr(default=None)

    def log(self, context: Context) -> RunLog:
        self._log = self._log or RunLog(context, self.terminal)
        self._log.context = context
        return self._log

    def runner(self, context: Context, gpu: DeviceAccess) -> Runner:
        log = self.log(context)
        offline = context.run.tags.get(OFFLINE_TAG) == "true"
        self._runner = self._runner or Runner(self.project.planner, log, context.run.run_id, gpu, offline)
        return self._runner

    def forced_since(self, context: Context) -> str:
        """A selected asset is made again unless its result is newer than this."""
        started = self.log(context).started
        return _forced_since(context.run.tags.get(FORCE_TAG, ""), started) or (started if self.force else "")


def _forced_since(tag: str, started: str) -> str:
    try:
        wanted: bool | datetime = TypeAdapter(bool | AwareDatetime).validate_python(tag.strip() or False)
    except ValidationError:
        raise InputError(f"The run tag {FORCE_TAG} is {tag!r}. Set it to true or false.") from None
    if isinstance(wanted, bool):
        return started if wanted else ""
    return wanted.astimezone(UTC).isoformat(timespec="microseconds")
