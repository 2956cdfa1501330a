"""An agenda as run requests."""

from collections.abc import Iterator

import dagster as dg

from planforge.assets.history import chore_tags
from planforge.assets.jobs import Launch, launches
from planforge.assets.keys import DEVICE
from planforge.assets.shipping import deploy_request
from planforge.assets.table import TABLE
from planforge.planning.planner import Planner
from planforge.releases.deploy.unattended import due_deployments
from planforge.reports.freshness import table_is_due
from planforge.scheduling.agenda import Agenda, Turn
from planforge.scheduling.retries import ScheduledTask
from planforge.store.documents import digest_of

BUILD_JOB = "build"


def run_requests(planner: Planner, agenda: Agenda) -> Iterator[dg.RunRequest]:
    """At most one for each target, so that their order depends on no queue. Later ticks bring the rest."""
    yield from (_first_run(planner, turn) for turn in agenda.turns)
    yield from _table(planner, agenda)
    yield from _deployments(planner, agenda)


def _first_run(planner: Planner, turn: Turn) -> dg.RunRequest:
    for launch in launches(planner, turn.visits):
        # A run for the device alone would come first for ever, and every other run asks the device too.
        if launch.assets != [DEVICE]:
            models = {asset.path[0] for asset in launch.assets}
            return _request(launch, [chore for chore in turn.chores if chore.subject in models])
    return _request(Launch(BUILD_JOB, turn.target, [DEVICE]), turn.chores)


def _table(planner: Planner, agenda: Agenda) -> Iterator[dg.RunRequest]:
    if not agenda.is_building and table_is_due(planner, agenda.statuses):
        results = [[manifest.id for manifest in status.current.values()] for status in agenda.statuses]
        chore = ScheduledTask(TABLE.job, None, digest_of(results))
        if any(results) and agenda.admits(chore):
            yield _request(TABLE, [chore])


def _deployments(planner: Planner, agenda: Agenda) -> Iterator[dg.RunRequest]:
    free = set(agenda.done)
    for due in due_deployments(planner) if free else ():
        chore = ScheduledTask(f"deployment of {due.name}", due.target, digest_of(due.key))
        if due.target in free and agenda.admits(chore, once=True):
            free.remove(due.target)
            # With its run key, Dagster would drop the second try of a run that died, and never say so.
            yield deploy_request(due).with_replaced_attrs(run_key=None, tags=chore_tags([chore]))


def _request(launch: Launch, chores: list[ScheduledTask]) -> dg.RunRequest:
    return dg.RunRequest(
        job_name=launch.job,
        partition_key=launch.target,
        asset_selection=launch.assets,
        tags=chore_tags(chores),
    )
