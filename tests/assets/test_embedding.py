"""planforge inside a team's own Dagster deployment."""

import os
import re
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import dagster as dg
import pytest

import planforge
from planforge.assets.definitions import load_definitions
from planforge.resources.gpu import GpuResource
from planforge.resources.store import project_tag
from planforge.runtime.errors import InputError
from tests.assets.viewer import Viewer, key
from tests.support.docs import blocks
from tests.support.projects import classifier_project

TRAINING = """
import shutil

import dagster as dg


@dg.asset(key_prefix="training")
def weights():
    shutil.copy({trained!r}, {model!r})
"""


def test_two_projects_merge_with_definitions_that_have_an_executor(tmp_path):
    folders = {name: classifier_project(tmp_path / name, ["fp32"]) for name in ("cars", "faces")}
    theirs = dg.Definitions(assets=[dg.AssetSpec("device")], executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(
        theirs, *(load_definitions(each.file, name) for name, each in folders.items())
    )
    dg.Definitions.validate_loadable(merged)
    assert merged.resolve_job_def("cars__build").execute_in_process(partition_key="desktop").success
    states = {name: each.states()["net/fp32/desktop"] for name, each in folders.items()}
    assert states == {"cars": "fresh", "faces": "missing"}


def test_a_run_that_covers_two_projects_can_be_run_again(tmp_path):
    both = (load_definitions(classifier_project(tmp_path / name).file, name) for name in "ab")
    assets, instance = [key("a/net/onnx"), key("b/net/onnx")], dg.DagsterInstance.ephemeral()
    job = dg.Definitions.merge(*both).resolve_implicit_job_def_def_for_assets(assets)
    first = job.execute_in_process(instance=instance, asset_selection=assets)
    tags = instance.get_run_by_id(first.run_id).tags
    assert {Path(path).parent.name for tag, path in tags.items() if tag.startswith("planforge/")} == {
        "a",
        "b",
    }
    assert job.execute_in_process(asset_selection=assets, tags=tags).success


def test_a_tick_before_any_build_leaves_a_store_that_opens(project, tmp_path):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        Viewer(project, instance).tick()
    assert set(project.states().values()) == {"missing"}


@pytest.mark.parametrize("prefix", ["a b", "1st"])
def test_a_prefix_that_cannot_start_a_key_is_refused(project, prefix):
    with pytest.raises(InputError, match=f"key_prefix '{prefix}'"):
        load_definitions(project.file, prefix)


@pytest.mark.parametrize("upstream", ["a b", "a//b", "net/int8/engine", "benchmark_table"])
def test_an_upstream_that_dagster_cannot_take_is_refused(project, upstream):
    project.content["models"]["net"]["upstream"] = upstream
    project.save()
    with pytest.raises(InputError, match="upstream"):
        load_definitions(project.file)


def test_another_projects_runs_in_the_same_instance_are_left_alone(ui, tmp_path):
    project = classifier_project(tmp_path / "theirs")
    tags = {"dagster/partition": "desktop"} | project_tag(project.planner().project)
    theirs = dg.DagsterRun("build", str(uuid4()), tags=tags, status=dg.DagsterRunStatus.STARTED)
    ui.instance.add_run(theirs)
    ui.folder.content["models"]["net"]["variants"] = ["fp32"]
    ui.load()
    ui.tick()
    assert {request.partition_key for request in ui.tick("watch")} == {"desktop", "laptop"}
    assert not ui.instance.get_run_by_id(theirs.run_id).is_finished


def test_engines_are_built_through_the_gpu_resource(tmp_path, monkeypatch):
    calls, real = [], GpuResource.call
    monkeypatch.setattr(
        GpuResource, "call", lambda *given: calls.append(type(given[2]).__name__) or real(*given)
    )
    job = load_definitions(classifier_project(tmp_path, ["fp32"]).file).resolve_job_def("build")
    assert job.execute_in_process(partition_key="desktop").success
    assert "Build" in calls


def test_one_module_has_all_of_dagsters_private_imports():
    root = Path(planforge.__file__).parent
    modules = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    private = re.compile(r"^\s*(from|import) dagster\w*\._", re.MULTILINE)
    found = [each for each in modules if each.suffix == ".py" and private.search(each.read_text())]
    assert found == [root / "resources" / "internals.py"]


@pytest.mark.slow
def test_a_training_asset_feeds_an_engine_in_a_dg_project(tmp_path):
    team, home = tmp_path / "team", tmp_path / "home"
    (defs := team / "src" / "team" / "defs").mkdir(parents=True)
    for package in (defs, defs.parent):
        (package / "__init__.py").touch()
    (defs.parent / "definitions.py").write_text(
        "import pathlib, dagster as dg\n"
        "defs = dg.load_from_defs_folder(path_within_project=pathlib.Path(__file__).parent)\n"
    )
    (team / "pyproject.toml").write_text(
        '[project]\nname = "team"\nversion = "1"\n[tool.dg]\ndirectory_type = "project"\n'
        '[tool.dg.project]\nroot_module = "team"\n'
    )
    folder = classifier_project(team / "vision", ["fp32"])
    folder.content["models"]["net"]["upstream"] = "training/weights"
    folder.save()
    model = folder.path / "net.onnx"
    trained = model.rename(tmp_path / "trained.onnx")
    (defs / "training.py").write_text(TRAINING.format(trained=str(trained), model=str(model)))
    home.mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    (home / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")
    programs = Path(sys.executable).parent
    environment = os.environ | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PYTHONPATH": str(team / "src"),
        "DAGSTER_HOME": str(home),
        "DG_CLI_CONFIG": str(home / "dg.toml"),
        "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
    }

    def run_dg(*arguments):
        done = subprocess.run(["dg", *arguments], cwd=team, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run_dg("scaffold", "defs", "planforge.PlanforgeComponent", "engines")
    file = defs / "engines" / "defs.yaml"
    assert "type: planforge.PlanforgeComponent" in file.read_text()
    file.write_text(blocks("dagster.md", "yaml", "In your own deployment")[0].text)
    run_dg("launch", "--assets", '+key:"vision/net/fp32/engine"', "--partition", "desktop")
    assert folder.states() == {"net/fp32/desktop": "fresh"}
    with dg.DagsterInstance.from_config(str(home)) as instance:
        made = instance.get_latest_materialization_events([key("training/weights"), key("vision/net/onnx")])
    assert made[key("training/weights")].timestamp < made[key("vision/net/onnx")].timestamp
