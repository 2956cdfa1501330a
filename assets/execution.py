"""Executing a build's Dagster runs without the daemon, in the instance that the UI shows."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import dagster as dg

from planforge.assets.definitions import definitions_for
from planforge.assets.display.mirror import Mirror
from planforge.assets.jobs import Launch, launches, table_launch
from planforge.assets.names import UNPREFIXED
from planforge.planning.build import BuildSession
from planforge.planning.planner import Planner
from planforge.planning.relay import beside
from planforge.planning.watcher import Watcher
from planforge.project.loader import load_project
from planforge.resources.instance import open_instance
from planforge.resources.store import FORCE_TAG, OFFLINE_TAG
from planforge.runtime.errors import PlanforgeError

_MIRROR_SECONDS = 5  # the sensor `follow_up` does the rest
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}  # the terminal has its own


def execute(build: BuildSession, parallel: bool = True) -> None:
    """In `parallel`, targets get a process each: two runs in one can deadlock in Dagster's logging."""
    by_target: dict[str | None, list[Launch]] = {}
    visits = (
        (status, build.to_visit(status))
        for status in build.before
        if build.is_cut_off(status) or not status.outage
    )
    for launch in launches(build.planner, UNPREFIXED, visits):
        by_target.setdefault(launch.target if parallel else None, []).append(launch)
    first, *others = list(by_target.values()) or [[]]
    offline = {OFFLINE_TAG: "true"} if build.is_offline else {}
    tags = offline | ({FORCE_TAG: build.started} if build.force else {})
    with launcher_for(build.planner, build) as launcher:
        with ExitStack() as running:
            for wanted in others:
                task = partial(_run, build.planner.project.path, wanted, tags)
                running.enter_context(beside(task, build, partial(_died, build, str(wanted[0].target))))
            launcher.run(first, tags)
        launcher.run([table_launch(UNPREFIXED)], offline)
        launcher.mirror()


def _died(build: BuildSession, target: str, status: int) -> None:
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    build.lost(
        target,
        f"the process that built for {target} {how}. Nothing stored was lost. If this machine ran out of "
        "memory, build one --target at a time; otherwise build again.",
    )


def _run(project: Path, wanted: Sequence[Launch], tags: Mapping[str, str], watcher: Watcher) -> None:
    try:
        with launcher_for(Planner(load_project(project)), watcher) as launcher:
            launcher.run(wanted, tags)
    except PlanforgeError as error:
        watcher.reporter(str(wanted[0].target)).log("error", str(error))
        sys.exit(error.exit_status)


class Launcher:
    def __init__(self, planner: Planner, watcher: Watcher, instance: dg.DagsterInstance) -> None:
        self._planner = planner
        self._definitions = definitions_for(planner, watcher)
        self._instance = instance

    def run(self, wanted: Sequence[Launch], tags: Mapping[str, str]) -> None:
        """Run each in a thread: on the main one, Dagster takes Ctrl-C for a step's failure and goes on."""
        for launch in wanted:
            run_id, done = str(uuid4()), Future[None]()
            with self._planner.store.running(run_id):  # so that a kill shows even while the run is starting
                threading.Thread(target=self._execute, args=(launch, tags, run_id, done), daemon=True).start()
                try:
                    done.result()
                except KeyboardInterrupt:
                    run = self._instance.get_run_by_id(run_id)
                    if run and not run.is_finished:
                        self._instance.report_run_canceled(run)
                    raise

    def mirror(self) -> None:
        Mirror(
            Planner(self._planner.project), UNPREFIXED, self._instance, seconds=_MIRROR_SECONDS
        ).everything()

    def _execute(self, launch: Launch, tags: Mapping[str, str], run_id: str, done: Future[None]) -> None:
        try:
            self._definitions.resolve_job_def(launch.job).execute_in_process(
                run_config=_QUIET,
                instance=self._instance,
                partition_key=launch.target,
                asset_selection=launch.assets,
                raise_on_error=False,
                run_id=run_id,
                tags=tags,
            )
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)


@contextmanager
def launcher_for(planner: Planner, watcher: Watcher) -> Iterator[Launcher]:
    with open_instance(planner.store) as instance:
        yield Launcher(planner, watcher, instance)
