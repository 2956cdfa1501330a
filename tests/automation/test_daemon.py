"""`planforge ui`, with Dagster's real daemon. Each test tells a long story, since starting it is slow."""

import dagster as dg
import pytest

from planforge.reports.table import update_table
from tests.automation.unattended import (
    Ui,
    gpu_taken,
    logging_python,
    replace_model,
    two_models,
    workers_started,
)
from tests.targets.watching import assert_all_end, is_running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

STEPS = ("graph", "engine", "benchmark")


def test_a_changed_model_is_rebuilt_on_its_own_partitions_and_nothing_else_is(tmp_path):
    folder = two_models(tmp_path / "project")
    folder.build()
    update_table(folder.planner())
    before = folder.statuses()
    with Ui(folder, tmp_path / "home", {}) as ui:
        ui.until_idle(folder)
        assert ui.runs() == []

        replace_model(folder, "right", seed=7)
        ui.until_idle(folder)

        assert [(run.job_name, run.status.value) for run in ui.runs()] == [
            ("build__desktop", "SUCCESS"),
            ("benchmark_table", "SUCCESS"),
        ]
        made = {("right/prepared", None), *((f"right/fp32/{step}", "desktop") for step in STEPS)}
        assert ui.materialised(ui.runs()) == made
    changed = {name for name, status in folder.statuses().items() if status.engine != before[name].engine}
    assert changed == {"right/fp32/desktop"}


@pytest.mark.needs("sshd")
def test_an_edit_takes_effect_after_a_broken_one_and_cancelling_ends_the_remote_worker(
    tmp_path, sshd, monkeypatch
):
    folder = two_models(tmp_path / "project", targets=["desktop"])
    del folder.content["models"]["right"]
    folder.save()
    folder.build()
    update_table(folder.planner())
    python = logging_python(tmp_path / "python")
    with Ui(folder, tmp_path / "home", {}) as ui, gpu_taken(tmp_path / "orin", monkeypatch):
        ui.until_idle(folder)
        folder.file.write_text("models: [")
        ui.until(lambda: "this is not YAML" in ui.last_said("watch"), "the sensor named the mistake")

        locks = {"PLANFORGE_LOCK_DIR": str(tmp_path / "orin")}
        folder.content["targets"]["orin"] = sshd.section(python=python, env=locks)
        folder.content["schedule"] = {"cron": "30 4 29 2 *", "timezone": "Asia/Tokyo"}
        folder.save()
        run = ui.until(lambda: ui.run_waiting_for_the_gpu("orin"), "the new target was building")

        (repository,) = ui.ask(
            "{ repositoriesOrError { ... on RepositoryConnection { nodes { schedules "
            "{ name cronSchedule executionTimezone } } } } }"
        )["nodes"]
        shown = {"name": "rebuild", "cronSchedule": "30 4 29 2 *", "executionTimezone": "Asia/Tokyo"}
        assert shown in repository["schedules"]

        remote = [pid for pid, _ in workers_started(python) if is_running(pid)]
        assert ui.cancel(run) == dg.DagsterRunStatus.CANCELED
        assert_all_end(remote)
        ui.until(lambda: "left for orin was cancelled" in ui.last_said("watch"), "the sensor let it be")
        assert ui.runs("orin")[-1].run_id == run.run_id
