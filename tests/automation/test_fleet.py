"""Several build machines: real PostgreSQL, Redis and Celery workers, set up as docs/fleet.md says."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

import dagster as dg
import pytest
import yaml

from planforge.runtime.errors import InputError
from planforge.steps.convert import ConvertStep
from tests.automation.unattended import Ui, gpu_taken, logging_python, two_models, workers_started
from tests.support import servers
from tests.targets.watching import assert_all_end, is_running

STATUS = dg.DagsterRunStatus
LAUNCH = "mutation($run: ExecutionParams!) { launchRun(executionParams: $run) { __typename } }"


def documented_settings():
    page = (Path(__file__).parents[2] / "docs" / "fleet.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(# \S*dagster.yaml.*?)```", page, re.DOTALL)[1])


def build_machine(folder, home, queue, *more):
    queues = ",".join([queue, *more])
    command = [sys.executable, "-m", "celery", "-A", "planforge.resources.celery", "worker", "-Q", queues]
    options = ["--concurrency", "1", "--hostname", queue, "--without-mingle", "--without-gossip"]
    environment = {"DAGSTER_HOME": home, "PLANFORGE_PROJECT": folder.file, "PLANFORGE_LOCK_DIR": home / queue}
    return servers.Server([*command, *options], home / f"{queue}.log", environment, cwd=home)


def launch_by_hand(ui, target):
    """As the Materialize button does."""
    selector = {
        "repositoryLocationName": "planforge",
        "repositoryName": "__repository__",
        "jobName": "__ASSET_JOB",
        "assetSelection": [{"path": ["left", "fp32", asset]} for asset in ("engine", "timing_cache")],
    }
    tags = [{"key": "dagster/partition", "value": target}]
    answer = ui.ask(LAUNCH, run={"selector": selector, "executionMetadata": {"tags": tags}})
    assert answer == {"__typename": "LaunchRunSuccess"}


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.needs("postgres", "redis-server")
def test_each_target_is_built_from_its_own_queue_and_a_killed_worker_loses_nothing(tmp_path, monkeypatch):
    folder, home = two_models(tmp_path / "project", ["east", "west"], fleet=True), tmp_path / "home"
    del folder.content["models"]["right"]
    pythons = {target: logging_python(tmp_path / f"python-{target}") for target in ("east", "west")}
    for target, python in pythons.items():
        folder.content["targets"][target]["python"] = python
    folder.save()

    with ExitStack() as running:
        monkeypatch.setenv("POSTGRES_URL", running.enter_context(servers.postgres(tmp_path)))
        monkeypatch.setenv("REDIS_URL", running.enter_context(servers.redis(tmp_path)))
        ui = running.enter_context(Ui(folder, home, documented_settings()))
        with gpu_taken(home / "west", monkeypatch):
            running.enter_context(build_machine(folder, home, "east", "dagster"))
            west = running.enter_context(build_machine(folder, home, "west"))
            doomed = ui.until(lambda: ui.run_waiting_for_the_gpu("west"), "west was building its engine")
            graph = folder.statuses()["left/fp32/west"].current[ConvertStep]
            west.kill()
        running.enter_context(build_machine(folder, home, "west"))
        ui.until_idle(folder)

        statuses = folder.statuses()
        assert {(each.state, each.verdict) for each in statuses.values()} == {("fresh", "pass")}
        assert statuses["left/fp32/west"].current[ConvertStep] == graph
        assert [run.run_id for run in ui.runs() if not run.is_success] == [doomed.run_id]
        assert ui.instance.get_run_by_id(doomed.run_id).status == STATUS.FAILURE
        assert ui.runs()[-1].job_name == "benchmark_table"
        store = folder.planner().store
        assert all(map(store.holds, store.objects.digests()))

        with gpu_taken(home / "west", monkeypatch):
            store.objects.path(statuses["left/fp32/west"].engine.outputs["engine"]).unlink()
            run = ui.until(lambda: ui.run_waiting_for_the_gpu("west"), "west was building again")
            workers = [pid for pid, _ in workers_started(pythons["west"]) if is_running(pid)]
            assert ui.cancel(run) == STATUS.CANCELED
            assert_all_end(workers)
        launch_by_hand(ui, "west")
        ui.until(lambda: folder.states()["left/fp32/west"] == "fresh", "the run by hand had built it")

        for target, python in pythons.items():
            assert {run.tags["dagster-celery/queue"] for run in ui.runs(target)} == {target}
            assert all(target in served[0].split(",") for _, served in workers_started(python))


def test_build_acts_only_for_the_targets_that_this_machine_serves(tmp_path, monkeypatch):
    folder = two_models(tmp_path, ["east", "west"], fleet=True)
    with pytest.raises(InputError, match="serves its queue can act as target east, west"):
        folder.build()
    assert folder.run("status", "--refresh").status == 0
    assert [(each.device, each.outage) for each in folder.statuses().values()] == [(None, None)] * 3

    monkeypatch.setenv("PLANFORGE_SERVES", "west")
    assert folder.build(targets=["west"])["left/fp32/west"].action == "built"
