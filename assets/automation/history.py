"""What Dagster's database knows of runs and ticks, in the agenda's terms."""

import time
from collections.abc import Collection, Iterable

import dagster as dg

from planforge.assets.names import Namespace
from planforge.project.schema import ProjectSettings
from planforge.resources.internals import PARTITION_TAG, InstigatorState, InstigatorTick, failed_backfills
from planforge.resources.store import PROJECT_TAG, project_tag
from planforge.scheduling.retries import MOST_TRIES, Attempt, ScheduledTask
from planforge.store.store import Store

_TASK_TAG = "planforge-chore/"  # stored with past runs, so it cannot be renamed
_GONE = "The run's process is gone. Nothing stored is lost."
_STATUS = dg.DagsterRunStatus
_FINISHED = (_STATUS.SUCCESS, _STATUS.FAILURE, _STATUS.CANCELED)
_LAUNCHED = (_STATUS.NOT_STARTED, _STATUS.STARTING, _STATUS.STARTED, _STATUS.CANCELING)
_LONGEST_SILENCE = 10 * 60  # seconds after which a tick, or a run with no lock in the store, is dead
_RECENT = 10


def task_tags(project: ProjectSettings, names: Namespace, tasks: Iterable[ScheduledTask]) -> dict[str, str]:
    return project_tag(project, names.tag) | dict(map(_task_tag, tasks))


def is_automatic(run: dg.DagsterRun) -> bool:
    return any(tag.startswith(_TASK_TAG) for tag in run.tags)


def _task_tag(task: ScheduledTask) -> tuple[str, str]:
    return _TASK_TAG + task.inputs[:16], str(task)


class DagsterRunHistory:
    """One project's part of an instance, which others may share.

    `assets` and `jobs` tell its runs that have no tag yet, and `location` its schedule and sensors.
    """

    def __init__(
        self,
        instance: dg.DagsterInstance,
        project: ProjectSettings,
        names: Namespace,
        assets: Collection[dg.AssetKey] | None = None,
        jobs: Collection[str] = (),
        location: str | None = None,
    ) -> None:
        self._instance, self._project, self._names = instance, project, names
        self._assets, self._jobs, self._location = assets, jobs, location
        self._store = Store(project.store)

    def is_busy(self, target: str | None) -> bool:
        """Whether the target has an unfinished run, even one from the UI or `planforge build`."""
        unfinished = (record.dagster_run for record in self._own(_STATUS.QUEUED, *_LAUNCHED))
        if target is None:
            return any(self._names.table in (run.asset_selection or ()) for run in unfinished)
        return any(run.tags.get(PARTITION_TAG) == target for run in unfinished)

    def attempts(self, task: ScheduledTask) -> list[Attempt]:
        tagged = dg.RunsFilter(statuses=_FINISHED, tags=dict([_task_tag(task)]))
        records = self._instance.get_run_records(tagged, limit=4 * MOST_TRIES["failed"])
        return [_attempt(record) for record in records if self._is_own(record.dagster_run)]

    def missed_table(self) -> str | None:
        """The ID of a run or backfill that failed upstream of the table, if none has made the table since."""
        table = self._names.table
        made = self._instance.get_latest_materialization_event(table)
        failed = self._instance.get_run_records(dg.RunsFilter(statuses=[_STATUS.FAILURE]), limit=_RECENT)
        wanted = [
            (record.create_timestamp.timestamp(), record.dagster_run.run_id)
            for record in failed
            if {table} < set(record.dagster_run.asset_selection or ())
        ] + [
            (backfill.backfill_timestamp, backfill.backfill_id)
            for backfill in failed_backfills(self._instance, _RECENT)
            if table in (backfill.asset_selection or ())
        ]
        began, latest = max(wanted, default=(0, None))
        return None if made and made.timestamp > began else latest

    def fail_dead_runs(self) -> None:
        """Fail runs whose process was killed. Dagster cannot tell, and would block their target for ever."""
        for record in self._own(*_LAUNCHED):
            run = record.dagster_run
            found = self._store.run_state(run.run_id)
            is_waiting = run.status == _STATUS.STARTING  # perhaps in a queue, which `run_monitoring` limits
            may_be_lost = found == "unknown" and is_automatic(run) and not is_waiting
            if found == "dead" or (may_be_lost and self._is_silent(record)):
                self._fail(run)

    def fail_orphaned_runs(self) -> None:
        """Before `planforge ui` starts: a run that an earlier one was starting died with it."""
        if isinstance(self._instance.run_launcher, dg.DefaultRunLauncher):
            for run in (record.dagster_run for record in self._own(*_LAUNCHED)):
                if run.remote_job_origin and self._store.run_state(run.run_id) != "alive":
                    self._fail(run)

    def _fail(self, run: dg.DagsterRun) -> None:
        if run.status == _STATUS.CANCELING:
            self._instance.report_run_canceled(run)
        else:
            self._instance.report_run_failed(run, _GONE)
        self._store.forget_run(run.run_id)

    def _own(self, *statuses: dg.DagsterRunStatus) -> list[dg.RunRecord]:
        records = self._instance.get_run_records(dg.RunsFilter(statuses=statuses))
        return [record for record in records if self._is_own(record.dagster_run)]

    def _is_own(self, run: dg.DagsterRun) -> bool:
        if self._store.run_state(run.run_id) != "unknown":  # even if the project has moved since
            return True
        if projects := {path for tag, path in run.tags.items() if tag.startswith(PROJECT_TAG)}:
            return not projects.isdisjoint(project_tag(self._project).values())
        origin = run.remote_job_origin
        if origin and self._location not in (None, origin.location_name):
            return False
        selected = {
            *(run.asset_selection or ()),
            *(each.asset_key for each in run.asset_check_selection or ()),
        }
        return (
            self._assets is None or run.job_name in self._jobs or any(key in self._assets for key in selected)
        )

    def is_on(self, name: str, by_default: bool) -> bool:
        """Whether a schedule or a sensor is switched on. The UI's switch overrides the project file."""
        state = self._state(name)
        if state and state.status.name in ("RUNNING", "STOPPED"):
            return state.is_running
        return by_default

    def last_tick(self, name: str) -> InstigatorTick | None:
        state = self._state(name)
        ticks = (
            self._instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=1) if state else []
        )
        return ticks[0] if ticks else None

    def is_ticking(self, name: str) -> bool:
        """Whether a schedule or sensor is in a tick, and so may launch runs that cannot be seen yet."""
        tick = self.last_tick(name)
        return bool(
            tick and tick.status.name == "STARTED" and time.time() - tick.timestamp < _LONGEST_SILENCE
        )

    def _state(self, name: str) -> InstigatorState | None:
        states = self._instance.all_instigator_state()
        named = (state for state in states if state.instigator_name == self._names.name(name))
        return next((state for state in named if self._location in (None, state.origin.location_name)), None)

    def _is_silent(self, record: dg.RunRecord) -> bool:
        last = self._instance.get_records_for_run(record.dagster_run.run_id, limit=1, ascending=False).records
        heard = last[0].timestamp if last else record.create_timestamp.timestamp()
        return time.time() - heard > _LONGEST_SILENCE


def _attempt(record: dg.RunRecord) -> Attempt:
    status, ended = record.dagster_run.status, record.end_time or record.update_timestamp.timestamp()
    if status == _STATUS.SUCCESS:
        return Attempt("succeeded", ended)
    return Attempt("cancelled" if status == _STATUS.CANCELED else "failed", ended)
