"""What Dagster's database knows of runs and ticks, in the agenda's terms."""

import time
from collections.abc import Iterable

import dagster as dg
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, InstigatorTick, TickStatus
from dagster._core.storage.dagster_run import FINISHED_STATUSES, NOT_FINISHED_STATUSES
from dagster._core.storage.tags import PARTITION_NAME_TAG

from planforge.assets.keys import BENCHMARK_TABLE
from planforge.scheduling.retries import MOST_TRIES, Attempt, ScheduledTask
from planforge.store.store import Store

_TASK_TAG = "planforge-chore/"  # stored with past runs, so it cannot be renamed
_GONE = "The run's process is gone. Nothing stored is lost."
_STATUS = dg.DagsterRunStatus
_LONGEST_SILENCE = 10 * 60  # seconds after which a tick, or a run with no lock in the store, is dead


def task_tags(tasks: Iterable[ScheduledTask]) -> dict[str, str]:
    return {_TASK_TAG + task.inputs[:16]: str(task) for task in tasks}


class DagsterRunHistory:
    def __init__(self, instance: dg.DagsterInstance) -> None:
        self._instance = instance

    def is_busy(self, target: str | None) -> bool:
        """Whether the target has an unfinished run, even one from the UI or `planforge build`."""
        unfinished = self._instance.get_runs(dg.RunsFilter(statuses=NOT_FINISHED_STATUSES))
        if target is None:
            return any(BENCHMARK_TABLE in (run.asset_selection or ()) for run in unfinished)
        return any(run.tags.get(PARTITION_NAME_TAG) == target for run in unfinished)

    def attempts(self, task: ScheduledTask) -> list[Attempt]:
        tagged = dg.RunsFilter(statuses=FINISHED_STATUSES, tags=task_tags([task]))
        records = self._instance.get_run_records(tagged, limit=4 * MOST_TRIES["failed"])
        return [_attempt(record) for record in records]

    def fail_dead_runs(self, store: Store) -> None:
        """Fail runs whose process was killed. Dagster cannot tell, and would block their target for ever."""
        statuses = [_STATUS.NOT_STARTED, _STATUS.STARTED, _STATUS.CANCELING]
        for record in self._instance.get_run_records(dg.RunsFilter(statuses=statuses)):
            run = record.dagster_run
            found = store.run_state(run.run_id)
            is_automatic = any(tag.startswith(_TASK_TAG) for tag in run.tags)
            if found == "dead" or (found == "unknown" and is_automatic and self._is_silent(record)):
                if run.status == _STATUS.CANCELING:
                    self._instance.report_run_canceled(run)
                else:
                    self._instance.report_run_failed(run, _GONE)
                store.forget_run(run.run_id)

    def is_on(self, name: str, by_default: bool) -> bool:
        """Whether a schedule or a sensor is switched on. The UI's switch overrides the project file."""
        state = self._state(name)
        if state and state.status in (InstigatorStatus.RUNNING, InstigatorStatus.STOPPED):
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
            tick and tick.status == TickStatus.STARTED and time.time() - tick.timestamp < _LONGEST_SILENCE
        )

    def _state(self, name: str) -> InstigatorState | None:
        states = self._instance.all_instigator_state()
        return next((state for state in states if state.instigator_name == name), None)

    def _is_silent(self, record: dg.RunRecord) -> bool:
        last = self._instance.get_records_for_run(record.dagster_run.run_id, limit=1, ascending=False).records
        heard = last[0].timestamp if last else record.create_timestamp.timestamp()
        return time.time() - heard > _LONGEST_SILENCE


def _attempt(record: dg.RunRecord) -> Attempt:
    status, ended = record.dagster_run.status, record.end_time or record.update_timestamp.timestamp()
    if status == _STATUS.SUCCESS:
        return Attempt("succeeded", ended)
    return Attempt("cancelled" if status == _STATUS.CANCELED else "failed", ended)
