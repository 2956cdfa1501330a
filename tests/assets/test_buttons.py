"""The runs that the UI's buttons launch. tests/browser presses the buttons themselves."""

import subprocess
import sys
from uuid import uuid4

import dagster as dg
import pytest
import yaml

from planforge.assets.display.events import latest_record
from planforge.steps.engine import EngineStep
from tests.assets.viewer import TARGETS, key
from tests.support import models, shipping
from tests.support.docs import blocks

ENGINE, RELEASE, DEPLOYMENT = "net/int8/engine", "net/release", "net/deployment"


def test_a_release_with_nothing_to_ship_and_nowhere_to_ship_it_skips_with_the_reason(ui):
    ui.folder.content["targets"]["desktop"] = {"runtime": "rtx", "workspace": "1GiB"}
    ui.load()
    assert ui.materialise(RELEASE).success
    assert latest_record(ui.instance, key(RELEASE), "desktop") is None
    assert "accept_simulated" in ui.observed(RELEASE, "desktop")["skipped"]
    assert ui.materialise(RELEASE, tags={"dagster/backfill": "all"}).success
    assert list(ui.page(RELEASE, "desktop")) == ["skipped"]


def test_execute_all_checks_every_target(ui):
    assert ui.execute(ENGINE, "accuracy", "fresh").success
    for name in ("accuracy", "fresh"):
        assert all(ui.check(ENGINE, name, target).passed for target in (*TARGETS, None))


def test_the_audit_job_with_no_partition_audits_every_target(ui):
    for target in TARGETS:
        shipping.ship(ui.folder, target=target)
    shipping.flip_byte(ui.folder.path / "on_desktop" / "net" / "current" / "net.engine")
    assert ui.definitions.resolve_job_def("audit").execute_in_process(instance=ui.instance).success
    found = [ui.check(DEPLOYMENT, "audit", target).passed for target in (*TARGETS, None)]
    assert found == [False, True, False]


def test_a_deployment_over_a_stale_engine_builds_it_first(ui):
    ui.folder.write_model(models.classifier(seed=1))
    assert ui.materialise(DEPLOYMENT).success
    assert ui.folder.states() == {"net/int8/desktop": "fresh", "net/int8/laptop": "stale"}
    assert shipping.verdicts(ui.folder) == ["current"]
    assert ui.check(ENGINE, "accuracy", "desktop").passed


@pytest.mark.parametrize("force", [False, True])
def test_force_is_run_config(ui, force):
    def engine():
        return ui.folder.statuses()["net/int8/desktop"].current[EngineStep].id

    before = engine()
    config = yaml.safe_load(blocks("dagster.md", "yaml", "Buttons")[0].text) if force else None
    assert ui.materialise(ENGINE, run_config=config).success
    assert (engine() != before) == force


def test_a_run_that_was_killed_while_it_started_frees_its_target_at_the_next_tick(ui):
    tags = {"dagster/partition": "desktop"}
    run = ui.instance.add_run(
        dg.DagsterRun("build", str(uuid4()), tags=tags, status=dg.DagsterRunStatus.NOT_STARTED)
    )
    dies = (
        "import os, pathlib, sys; from planforge.store.store import Store\n"
        "with Store(pathlib.Path(sys.argv[1])).running(sys.argv[2]): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dies, ui.folder.planner().store.root, run.run_id], check=True)
    ui.tick()
    assert ui.instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.FAILURE
