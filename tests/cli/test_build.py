"""`status` and `build`, with the Dagster runs that they leave."""

import hashlib
import subprocess
import sys
from pathlib import Path

import dagster as dg
import onnx
import pytest

from planforge.assets.definitions import load_definitions
from planforge.calibration.cache import CalibrationCache
from planforge.resources.instance import open_instance
from planforge.runtime.tensorrt.header import read_header
from planforge.steps.convert import ConvertStep
from tests.support import models
from tests.support.docs import ROOT
from tests.support.projects import classifier_project, planforge_process

FP32, FP16, INT8 = (f"net/{variant}/desktop" for variant in ("fp32", "fp16", "int8"))


def runs(folder):
    with open_instance(folder.planner().store) as instance:
        return instance.get_runs()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A project, and what its first build printed, in a process of its own."""
    folder = classifier_project(tmp_path_factory.mktemp("first"))
    return folder, planforge_process("build", "--json", cwd=folder.path)


def test_status_before_any_build_says_missing_and_writes_nothing(project):
    engines = project.run("status", "--json").engines
    assert {each["state"] for each in engines.values()} == {"missing"}
    assert engines[FP16]["reasons"] == [
        "target desktop has not been asked yet with these settings; `planforge build` does that"
    ]
    assert [engines[FP16][field] for field in ("runtime", "path", "sha256", "accuracy")] == [None] * 4
    assert not (project.path / ".planforge").exists()


def test_build_makes_real_engines_and_judges_them(first):
    _, output = first
    assert output.status == 0, output.stderr
    for name, engine in output.engines.items():
        assert (engine["state"], engine["action"], engine["reasons"]) == ("fresh", "built", [])
        assert hashlib.sha256(Path(engine["path"]).read_bytes()).hexdigest() == engine["sha256"]
        assert read_header(Path(engine["path"])).runtime == "rtx"
        assert (engine["accuracy"]["verdict"], engine["accuracy"]["data"]) == ("pass", "held_out")
        assert (engine["accuracy"]["basis"] == "simulated") == (engine["latency_ms"] is None)
        assert engine["precision"] == name.split("/")[1]
    assert "net/int8/engine for desktop: made in" in output.stderr


def test_each_precision_is_in_its_graph(first):
    engines = first[1].engines
    graphs = {name: onnx.load(engine["graph"]).graph for name, engine in engines.items()}
    weights = {name: {tensor.data_type for tensor in graph.initializer} for name, graph in graphs.items()}
    assert onnx.TensorProto.FLOAT16 in weights[FP16] - weights[FP32]
    assert "QuantizeLinear" in {node.op_type for node in graphs[INT8].node}
    assert "images" in CalibrationCache.read(Path(engines[INT8]["calibration_cache"])).ranges


def test_a_second_build_reuses_everything_with_no_run_and_no_heavy_import(first):
    folder, before = first
    launched = len(runs(folder))
    command = [sys.executable, "-X", "importtime", "-m", "planforge", "build"]
    done = subprocess.run(command, cwd=folder.path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "planforge.planning.planner" in imported
    assert not imported & {"dagster", "numpy", "onnx", "pandas", "cv2", "tensorrt_rtx"}
    again = folder.run("build", "--json").engines
    assert {name: (each["action"], each["sha256"]) for name, each in again.items()} == {
        name: ("reused", each["sha256"]) for name, each in before.engines.items()
    }
    assert len(runs(folder)) == launched


def test_every_asset_is_described_and_shows_a_data_version_and_metadata(first):
    folder, output = first
    specs = load_definitions(folder.file).resolve_all_asset_specs()
    built = [spec for spec in specs if spec.key.path[-1] not in ("release", "deployment")]
    per_variant = ("graph", "engine", "timing_cache", "benchmark")
    assert {spec.key.to_user_string() for spec in built} == {
        *(
            "device",
            "datasets/photos",
            "benchmark_table",
            "net/onnx",
            "net/prepared",
            "net/calibration_cache",
        ),
        *(f"net/{variant}/{asset}" for variant in ("fp32", "fp16", "int8") for asset in per_variant),
    }
    with open_instance(folder.planner().store) as instance:
        shown = {
            spec.key: instance.get_latest_materialization_event(spec.key).asset_materialization
            for spec in built
        }
        check = instance.get_latest_asset_check_evaluation_record(
            dg.AssetCheckKey(dg.AssetKey(["net", "int8", "engine"]), "accuracy")
        )
    assert all(spec.description for spec in specs)
    assert all(each.metadata and each.tags["dagster/data_version"] for each in shown.values())
    engine = shown[dg.AssetKey(["net", "int8", "engine"])]
    assert (engine.partition, engine.metadata["sha256"].value) == ("desktop", output.engines[INT8]["sha256"])
    assert (check.evaluation.passed, check.evaluation.partition) == (True, "desktop")
    assert {run.status for run in runs(folder)} == {dg.DagsterRunStatus.SUCCESS}


def test_the_table_says_what_is_stale_and_why(built):
    built.write_model(models.classifier(seed=1))
    lines = built.run("status").stdout.splitlines()
    assert lines[1].split()[:4] == ["net", "fp32", "desktop", "stale"]
    assert any(line.endswith("net/int8 for desktop: the ONNX file changed") for line in lines)
    assert "(seen " in lines[-1]


def test_targets_with_different_variants_and_a_broken_one_do_not_hold_each_other_up(built):
    built.content["targets"] |= {
        "small": {"runtime": "rtx", "workspace": "64MiB"},
        "broken": {"python": "/absent/python"},
    }
    built.content["models"]["net"] |= {
        "variants": {
            "fp32": None,
            "half.v-2": {"precision": "fp16"},
            "dla": {"precision": "fp16", "dla_core": 0},
        },
        "overrides": {"desktop": {"variants": ["fp32", "dla"]}, "broken": {"variants": ["fp32"]}},
    }
    built.save()
    output = built.run("build", "--json")
    assert output.status != 0
    assert {name: each["action"] for name, each in output.engines.items()} == {
        FP32: "reused",
        "net/dla/desktop": "failed",
        "net/fp32/small": "built",
        "net/half.v-2/small": "built",
        "net/dla/small": "failed",
        "net/fp32/broken": "failed",
    }
    assert "/absent/python" in output.engines["net/fp32/broken"]["reasons"][0]
    failed = {
        run.tags["dagster/partition"] for run in runs(built) if run.status == dg.DagsterRunStatus.FAILURE
    }
    assert failed == {"desktop", "small", "broken"}


def test_materialising_one_asset_first_makes_and_reports_what_is_stale_upstream(project):
    job = load_definitions(project.file).resolve_job_def("build")
    selection = [dg.AssetKey(["net", "fp16", name]) for name in ("engine", "timing_cache")]

    instance = dg.DagsterInstance.ephemeral()

    def materialise(**tags):
        result = job.execute_in_process(
            instance=instance, partition_key="desktop", asset_selection=selection, tags=tags
        )
        return {event.asset_key.to_user_string() for event in result.get_asset_materialization_events()}

    assert materialise() >= {"net/prepared", "net/fp16/graph", "net/fp16/engine"}
    before = project.statuses()[FP16]
    assert materialise(**{"planforge/force": "true"}) == {"net/fp16/engine", "net/fp16/timing_cache"}
    after = project.statuses()[FP16]
    assert after.engine.id != before.engine.id
    assert after.current[ConvertStep].id == before.current[ConvertStep].id


def test_a_wrong_project_file_prints_no_traceback(project):
    project.file.write_text("modles: {}\n")
    output = planforge_process("status", env={"PLANFORGE_PROJECT": str(project.file)})
    assert (output.status, output.stdout) == (2, "")
    assert "did you mean 'models'?" in output.stderr
    assert "Traceback" not in output.stderr


def test_the_workspace_file_loads_the_example(tmp_path):
    command = [sys.executable, "-m", "dagster", "definitions", "validate", "-w", "workspace.yaml"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
