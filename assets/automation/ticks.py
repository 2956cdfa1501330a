"""The schedule `rebuild`, the sensor `watch`, and the sensor `follow_up`, which serves both.

A tick launches only what can start at once. After a scheduled tick, `follow_up` launches the rest: builds
that had to wait, retries and the table. Its cursor, the last scheduled tick that it finished, is the only
state, so previewing a tick in the UI starts nothing.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import dagster as dg

from planforge.assets.automation.history import DagsterRunHistory, task_tags
from planforge.assets.display.mirror import Mirror, Verified
from planforge.assets.jobs import Launch, deploy_job, launches, table_launch
from planforge.assets.layout import deployments
from planforge.assets.names import Namespace
from planforge.planning.planner import Planner
from planforge.project.automation import ScheduleSettings
from planforge.project.loader import load_project
from planforge.project.schema import ProjectSettings
from planforge.reports.markdown import paragraphs
from planforge.reports.stored import table_is_due
from planforge.resources.internals import location_of, reload_location
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.scheduling.agenda import Agenda, DueDeployment, TargetWork, ask_devices, due_deployments
from planforge.scheduling.remote import ask_remote
from planforge.scheduling.retries import ScheduledTask
from planforge.scheduling.urls import ask_urls
from planforge.store.documents import digest_of

SCHEDULE, WATCH, FOLLOW_UP = "rebuild", "watch", "follow_up"

Context = TypeVar("Context")

_DEVICE_TIMEOUT = 25  # seconds, of the 60 that Dagster gives a tick
_MIRROR_SECONDS = 20
_REMOTE_TIMEOUT = _URL_TIMEOUT = 10
_REASONS_SHOWN = 10
_BUILD, _TABLE_TASK = "build", "benchmark_table"


def automation_definitions(planner: Planner, names: Namespace, others: dg.Definitions) -> dg.Definitions:
    """`others` has the project's assets and jobs."""
    project, jobs = planner.project, list(others.jobs or ())
    assets = {
        key for each in others.assets or () if isinstance(each, dg.AssetsDefinition) for key in each.keys
    }
    ticks = _Ticks(project, names, _shape(planner), assets, {job.name for job in jobs})
    when = project.schedule or ScheduleSettings(cron="0 6 * * *")
    schedule = dg.ScheduleDefinition(
        names.name(SCHEDULE),
        description="Asks each device and URL what it has now, and rebuilds what is stale.",
        job_name=names.name(_BUILD),
        cron_schedule=when.cron,
        execution_timezone=when.timezone,
        execution_fn=_evaluation_fn(ticks.rebuild),
        default_status=dg.DefaultScheduleStatus["RUNNING" if project.schedule else "STOPPED"],
    )
    watch = dg.SensorDefinition(
        names.name(WATCH),
        description="Rebuilds what is stale as soon as a model, a dataset or the project file has changed.",
        evaluation_fn=_evaluation_fn(ticks.watch),
        jobs=jobs,
        minimum_interval_seconds=project.watch.every,
        default_status=dg.DefaultSensorStatus["RUNNING" if project.watch.enabled else "STOPPED"],
    )
    follow_up = dg.SensorDefinition(
        names.name(FOLLOW_UP),
        description="Shows what is stale, held back or live, loads an edited project file, fails runs whose "
        "process has died, and finishes what the schedule began. It builds nothing of its own accord: "
        "leave it on.",
        evaluation_fn=_evaluation_fn(ticks.follow_up),
        jobs=jobs,
        minimum_interval_seconds=min(project.watch.every, 30),
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    return dg.Definitions(schedules=[schedule], sensors=[watch, follow_up])


def until_mended(load: Callable[[], object], names: Namespace, problem: str) -> dg.Definitions:
    """In place of a project whose file cannot be read. A location that failed to load would run no sensor."""

    def wait(context: dg.SensorEvaluationContext) -> _Tick:
        load()
        reload_location(context)
        return _Tick([], ["The project file is mended, and is being loaded again."])

    told = paragraphs("The project file cannot be read. Its assets come back when it is mended.", problem)
    sensor = dg.SensorDefinition(
        names.name(FOLLOW_UP),
        description=told,
        evaluation_fn=_evaluation_fn(wait),
        minimum_interval_seconds=5,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    spec = dg.AssetSpec(
        names.key("mistake_in_project_file"), description=told, group_name=names.group("project")
    )
    return dg.Definitions(assets=[spec], sensors=[sensor])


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
        except _Outdated as outdated:
            tick = _Tick([], [str(outdated)])
        except PlanforgeError as error:
            raise dg.Failure(str(error)) from None
        yield from tick.requests
        if not tick.requests:
            reasons = list(dict.fromkeys(tick.reasons))[:_REASONS_SHOWN]
            yield dg.SkipReason("\n".join(reasons) or "Nothing is stale.")

    return evaluate


class _Outdated(Exception):
    """The loaded definitions no longer match the project file."""


@dataclass(frozen=True)
class _Ticks:
    """Evaluates ticks. It keeps what the definitions were made from, to notice when they are outdated."""

    project: ProjectSettings
    names: Namespace
    shape: object
    assets: set[dg.AssetKey]
    jobs: set[str]
    verified: Verified = field(default_factory=dict)

    def rebuild(self, context: dg.ScheduleEvaluationContext) -> _Tick:
        since = time.time()
        ask_devices(self._planner(), _DEVICE_TIMEOUT)
        tick = self._plan(self._history(context.instance), since, other_launchers=(WATCH, FOLLOW_UP))
        # A schedule can launch only its own job, and wants keys that tell one tick's runs apart.
        own = [request for request in tick.requests if request.job_name == self.names.name(_BUILD)]
        deferred = ["A sensor's next tick launches what is due."] if tick.requests else []
        keyed = [request.with_replaced_attrs(run_key=request.partition_key) for request in own]
        return _Tick(keyed, deferred + tick.reasons)

    def watch(self, context: dg.SensorEvaluationContext) -> _Tick:
        history = self._history(context.instance, location_of(context))
        scheduled = history.last_tick(SCHEDULE)
        return self._plan(history, scheduled.timestamp if scheduled else 0, other_launchers=(SCHEDULE,))

    def follow_up(self, context: dg.SensorEvaluationContext) -> _Tick:
        history = self._history(context.instance, location_of(context))
        history.fail_dead_runs()
        try:
            planner = self._planner()
        except _Outdated:
            reload_location(context)
            raise
        except InputError as error:
            self._mirror(Planner(self.project), context).unreadable(str(error))
            raise
        self._mirror(planner, context).everything(self.verified)
        scheduled = history.last_tick(SCHEDULE)
        if scheduled is None or context.cursor == str(scheduled.tick_id):
            return _Tick(self._missed_table(history), ["The schedule has left nothing to finish."])
        tick = self._rest_of_round(history, scheduled.timestamp)
        if not tick.more_to_come:
            context.update_cursor(str(scheduled.tick_id))
        return tick

    def _history(self, instance: dg.DagsterInstance, location: str | None = None) -> DagsterRunHistory:
        return DagsterRunHistory(instance, self.project, self.names, self.assets, self.jobs, location)

    def _mirror(self, planner: Planner, context: dg.SensorEvaluationContext) -> Mirror:
        return Mirror(planner, self.names, context.instance, seconds=_MIRROR_SECONDS)

    def _missed_table(self, history: DagsterRunHistory) -> list[dg.RunRequest]:
        """Dagster drops the table from "Materialize all" if one engine fails, which it can do without."""
        if not (wanted_by := history.missed_table()) or history.is_busy(None):
            return []
        task = ScheduledTask(_TABLE_TASK, None, digest_of(wanted_by))
        return (
            []
            if history.attempts(task)
            else [_request(self.project, self.names, table_launch(self.names), [task])]
        )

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
        unheard = ask_remote(self.project, _REMOTE_TIMEOUT)
        urls = ask_urls(load_project(self.project.path), _URL_TIMEOUT)
        planner = self._planner()
        agenda = Agenda(planner, history, since)
        due, waiting = list(run_requests(planner, self.names, agenda)), urls.under_way + agenda.waiting
        return _Tick(due, unheard + urls.doubts + waiting + agenda.left, bool(due or waiting))

    def _planner(self) -> Planner:
        """A new planner for the project file as it is now. Raises if the loaded definitions no longer fit."""
        planner = Planner(load_project(self.project.path))
        if planner.project != self.project or _shape(planner) != self.shape:
            raise _Outdated("The project has changed, and is being loaded again.")
        planner.sources.save()
        return Planner(planner.project)  # a new one, since the first has cached what it read


def _shape(planner: Planner) -> object:
    """What the assets depend on besides the project file: custom ops in a model, and old deployments."""
    return [planner.model(name).calibrates_on_target for name in planner.project.models], deployments(planner)


def run_requests(planner: Planner, names: Namespace, agenda: Agenda) -> Iterator[dg.RunRequest]:
    """At most one run for each target, so that order depends on no queue. Later ticks launch the rest."""
    yield from (_first_run(planner, names, next_up) for next_up in agenda.next_work)
    yield from _table(planner, names, agenda)
    yield from _deployments(planner, names, agenda)


def deploy_request(project: ProjectSettings, names: Namespace, due: DueDeployment) -> dg.RunRequest:
    """It has no run key: with one, Dagster would silently drop the retry of a run that died."""
    tags = task_tags(project, names, [due.task])
    return dg.RunRequest(job_name=deploy_job(names, due.name), partition_key=due.target, tags=tags)


def _first_run(planner: Planner, names: Namespace, next_up: TargetWork) -> dg.RunRequest:
    for launch in launches(planner, names, next_up.visits):
        # Skip a launch that only probes: it would always come first, and every run probes anyway.
        if launch.assets != [names.device]:
            models = {asset.path[len(names.prefix)] for asset in launch.assets}
            return _request(
                planner.project, names, launch, [task for task in next_up.tasks if task.subject in models]
            )
    return _request(
        planner.project, names, Launch(names.name(_BUILD), next_up.target, [names.device]), next_up.tasks
    )


def _table(planner: Planner, names: Namespace, agenda: Agenda) -> Iterator[dg.RunRequest]:
    if not agenda.is_building and table_is_due(planner, agenda.statuses):
        results = [[manifest.id for manifest in status.current.values()] for status in agenda.statuses]
        task = ScheduledTask(_TABLE_TASK, None, digest_of(results))
        if any(results) and agenda.admits(task):
            yield _request(planner.project, names, table_launch(names), [task])


def _deployments(planner: Planner, names: Namespace, agenda: Agenda) -> Iterator[dg.RunRequest]:
    free = set(agenda.done)
    for due in due_deployments(planner, time.time(), agenda.left, set(free)):
        if due.target in free and agenda.admits(due.task, once=True):
            free.remove(due.target)
            yield deploy_request(planner.project, names, due)


def _request(
    project: ProjectSettings, names: Namespace, launch: Launch, tasks: list[ScheduledTask]
) -> dg.RunRequest:
    tags = task_tags(project, names, tasks)
    return dg.RunRequest(
        job_name=launch.job, partition_key=launch.target, asset_selection=launch.assets, tags=tags
    )
