"""Turning the scheduler's agenda into Dagster run requests."""

import time
from collections.abc import Iterator

import dagster as dg

from planforge.assets.history import task_tags
from planforge.assets.jobs import Launch, launches
from planforge.assets.keys import DEVICE
from planforge.assets.shipping import deploy_request
from planforge.assets.table import TABLE
from planforge.planning.planner import Planner
from planforge.reports.stored import table_is_due
from planforge.scheduling.agenda import Agenda, TargetWork, due_deployments
from planforge.scheduling.retries import ScheduledTask
from planforge.store.documents import digest_of

BUILD_JOB = "build"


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
        job_name=launch.job,
        partition_key=launch.target,
        asset_selection=launch.assets,
        tags=task_tags(tasks),
    )
