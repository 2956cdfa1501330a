"""The schedule `rebuild`, the sensor `watch`, and the sensor `follow_up`, which serves both.

A tick launches only what can start at once. After a scheduled tick, `follow_up` launches the rest: builds
that had to wait, retries and the table. Its cursor, the last scheduled tick that it finished, is the only
state, so previewing a tick in the UI starts nothing.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import dagster as dg
from dagster._core.definitions.target import ExecutableDefinition
from dagster._core.remote_origin import GrpcServerCodeLocationOrigin

from planforge.assets.history import DagsterRunHistory, task_tags
from planforge.assets.jobs import Launch, launches
from planforge.assets.keys import DEVICE
from planforge.assets.shipping import deploy_request
from planforge.assets.table import TABLE
from planforge.planning.planner import Planner
from planforge.project.automation import ScheduleSettings
from planforge.project.loader import load_project
from planforge.project.schema import Project
from planforge.reports.stored import table_is_due
from planforge.runtime.errors import PlanforgeError
from planforge.scheduling.agenda import Agenda, TargetWork, ask_devices, due_deployments
from planforge.scheduling.retries import ScheduledTask
from planforge.store.documents import digest_of
from planforge.store.store import Store

SCHEDULE, WATCH, FOLLOW_UP = "rebuild", "watch", "follow_up"

Context = TypeVar("Context")

_DEVICE_TIMEOUT = 25  # seconds, of the 60 that Dagster gives a tick
_REASONS_SHOWN = 10
BUILD_JOB = "build"


def automation_definitions(planner: Planner, jobs: Sequence[ExecutableDefinition]) -> dg.Definitions:
    project = planner.project
    ticks = _Ticks(project, _cache_partitions(planner))
    when = project.schedule or ScheduleSettings(cron="0 6 * * *")
    schedule = dg.ScheduleDefinition(
        SCHEDULE,
        description="Asks each device what it is now, and rebuilds what is stale.",
        job_name=BUILD_JOB,
        cron_schedule=when.cron,
        execution_timezone=when.timezone,
        execution_fn=_evaluation_fn(ticks.rebuild),
        default_status=dg.DefaultScheduleStatus["RUNNING" if project.schedule else "STOPPED"],
    )
    watch = dg.SensorDefinition(
        WATCH,
        description="Rebuilds what is stale as soon as a model, a dataset or the project file has changed.",
        evaluation_fn=_evaluation_fn(ticks.watch),
        jobs=jobs,
        minimum_interval_seconds=project.watch.every,
        default_status=dg.DefaultSensorStatus["RUNNING" if project.watch.enabled else "STOPPED"],
    )
    follow_up = dg.SensorDefinition(
        FOLLOW_UP,
        description="Loads an edited project file, fails runs whose process has died, and finishes what "
        "the schedule began. It builds nothing of its own accord: leave it on.",
        evaluation_fn=_evaluation_fn(ticks.follow_up),
        jobs=jobs,
        minimum_interval_seconds=min(project.watch.every, 30),
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    return dg.Definitions(schedules=[schedule], sensors=[watch, follow_up])


@dataclass(frozen=True)
class _Tick:
    requests: list[dg.RunRequest]
    reasons: list[str]
    more_to_come: bool = True


def _evaluation_fn(
    look: Callable[[Context], _Tick],
) -> Callable[[Context], Iterator[dg.RunRequest | dg.SkipReason]]:
    def evaluate(context: Context) -> Iterator[dg.RunRequest | dg.SkipReason]:
        try:
            tick = look(context)
        except PlanforgeError as error:
            tick = _Tick([], [str(error)])
        yield from tick.requests
        if not tick.requests:
            reasons = list(dict.fromkeys(tick.reasons))[:_REASONS_SHOWN]
            yield dg.SkipReason("\n".join(reasons) or "Nothing is stale.")

    return evaluate


class _Outdated(PlanforgeError):
    """The loaded definitions no longer match the project file."""


@dataclass(frozen=True)
class _Ticks:
    """Evaluates ticks. It keeps what the definitions were made from, to notice when they are outdated."""

    project: Project
    cache_partitions: list[bool]

    def rebuild(self, context: dg.ScheduleEvaluationContext) -> _Tick:
        since = time.time()
        ask_devices(self._planner(), _DEVICE_TIMEOUT)
        tick = self._plan(DagsterRunHistory(context.instance), since, other_launchers=(WATCH, FOLLOW_UP))
        # A schedule can launch only its own job, and wants keys that tell one tick's runs apart.
        own = [request for request in tick.requests if request.job_name == BUILD_JOB]
        deferred = ["A sensor's next tick launches what is due."] if tick.requests else []
        keyed = [request.with_replaced_attrs(run_key=request.partition_key) for request in own]
        return _Tick(keyed, deferred + tick.reasons)

    def watch(self, context: dg.SensorEvaluationContext) -> _Tick:
        history = DagsterRunHistory(context.instance)
        scheduled = history.last_tick(SCHEDULE)
        return self._plan(history, scheduled.timestamp if scheduled else 0, other_launchers=(SCHEDULE,))

    def follow_up(self, context: dg.SensorEvaluationContext) -> _Tick:
        history = DagsterRunHistory(context.instance)
        history.fail_dead_runs(Store(self.project.store))
        try:
            self._planner()
        except _Outdated:
            _reload(context)
            raise
        scheduled = history.last_tick(SCHEDULE)
        if scheduled is None or context.cursor == str(scheduled.tick_id):
            return _Tick([], ["The schedule has left nothing to finish."])
        tick = self._rest_of_round(history, scheduled.timestamp)
        if not tick.more_to_come:
            context.update_cursor(str(scheduled.tick_id))
        return tick

    def _rest_of_round(self, history: DagsterRunHistory, since: float) -> _Tick:
        if history.is_on(WATCH, self.project.watch.enabled):
            return _Tick([], [f"The sensor {WATCH} finishes what the schedule began."], more_to_come=False)
        if not history.is_on(SCHEDULE, bool(self.project.schedule)):
            return _Tick([], ["The schedule was switched off."], more_to_come=False)
        return self._plan(history, since, other_launchers=(SCHEDULE,))

    def _plan(self, history: DagsterRunHistory, since: float, other_launchers: tuple[str, ...]) -> _Tick:
        # Dagster records a tick before it runs it, so two ticks cannot both miss each other here.
        if any(map(history.is_ticking, other_launchers)):
            return _Tick([], ["Another tick is under way; a sensor's next one launches what is stale."])
        planner = self._planner()
        agenda = Agenda(planner, history, since)
        due = list(run_requests(planner, agenda))
        return _Tick(due, agenda.waiting + agenda.left, bool(due or agenda.waiting))

    def _planner(self) -> Planner:
        """A new planner for the project file as it is now. Raises if the loaded definitions no longer fit."""
        planner = Planner(load_project(self.project.path))
        if planner.project != self.project or _cache_partitions(planner) != self.cache_partitions:
            raise _Outdated("The project has changed, and is being loaded again.")
        planner.sources.save()
        return Planner(planner.project)  # a new one, since the first has cached what it read


def _cache_partitions(planner: Planner) -> list[bool]:
    """Whether each model's cache has partitions, which changes when its file gains or loses a custom op."""
    return [planner.model(name).calibrates_on_target for name in planner.project.models]


def _reload(context: dg.SensorEvaluationContext) -> None:
    """Reload the code location, as the UI's button does. A daemon on its own does so every minute."""
    if isinstance(origin := context.code_location_origin, GrpcServerCodeLocationOrigin):
        origin.create_client().reload_code(timeout=context.instance.code_server_reload_timeout)


def run_requests(planner: Planner, agenda: Agenda) -> Iterator[dg.RunRequest]:
    """At most one run for each target, so that order depends on no queue. Later ticks launch the rest."""
    yield from (_first_run(planner, next_up) for next_up in agenda.next_work)
    yield from _table(planner, agenda)
    yield from _deployments(planner, agenda)


def _first_run(planner: Planner, next_up: TargetWork) -> dg.RunRequest:
    for launch in launches(planner, next_up.visits):
        # Skip a launch that only probes: it would always come first, and every run probes anyway.
        if launch.assets != [DEVICE]:
            models = {asset.path[0] for asset in launch.assets}
            return _request(launch, [task for task in next_up.tasks if task.subject in models])
    return _request(Launch(BUILD_JOB, next_up.target, [DEVICE]), next_up.tasks)


def _table(planner: Planner, agenda: Agenda) -> Iterator[dg.RunRequest]:
    if not agenda.is_building and table_is_due(planner, agenda.statuses):
        results = [[manifest.id for manifest in status.current.values()] for status in agenda.statuses]
        task = ScheduledTask(TABLE.job, None, digest_of(results))
        if any(results) and agenda.admits(task):
            yield _request(TABLE, [task])


def _deployments(planner: Planner, agenda: Agenda) -> Iterator[dg.RunRequest]:
    free = set(agenda.done)
    for due in due_deployments(planner, time.time()) if free else ():
        if due.target in free and agenda.admits(due.task, once=True):
            free.remove(due.target)
            yield deploy_request(due)


def _request(launch: Launch, tasks: list[ScheduledTask]) -> dg.RunRequest:
    return dg.RunRequest(
        job_name=launch.job, partition_key=launch.target, asset_selection=launch.assets, tags=task_tags(tasks)
    )
