"""Odd folders, clocks, files and platforms."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from planforge.resources.instance import open_instance
from planforge.resources.store import _forced_since
from planforge.runtime.errors import InputError
from planforge.store.store import Store
from tests.support import shipping
from tests.support.projects import classifier_project, planforge_process

FP32 = "net/fp32/desktop"


def test_nothing_of_onnx_runtimes_telemetry_is_written(project, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home" / "cache")}
    assert planforge_process("convert", project.path / "net.onnx", env=home).status == 0
    assert [path for path in (tmp_path / "home").rglob("*") if "microsoft" in str(path).lower()] == []


@pytest.mark.parametrize("name", ["proj [v2]", "what?", "100%20"])
def test_dagster_keeps_its_settings_in_any_folder(tmp_path, name):
    with open_instance(Store(tmp_path / name)) as instance:
        assert (instance.telemetry_enabled, instance.get_runs()) == (False, [])
    assert (tmp_path / name / "dagster" / "history" / "runs.db").stat().st_size


def test_a_truncated_database_names_the_remedy_that_works(built):
    assert built.run("build").status == 0
    database = built.path / ".planforge" / "dagster" / "history" / "runs.db"
    database.write_bytes(database.read_bytes()[:5000])
    output = built.run("build", "--variant", "fp32", "--force")
    assert (output.status, f"delete {database.parent}" in output.stderr) == (1, True)
    shutil.rmtree(database.parent)
    assert built.run("build", "--variant", "fp32", "--force").status == 0


@pytest.mark.parametrize("text", ["[1]", '{"a": 3}', '"text"'])
def test_notes_of_the_wrong_shape_count_as_none(built, text):
    for name in (
        "cache/hashes",
        "notes/failures/engine+net+fp32+desktop",
        "notes/heads/graph+net+fp32+desktop",
    ):
        path = built.path / ".planforge" / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert built.build()[FP32].action == "reused"


def test_a_backup_can_be_verified_exported_and_measured(built, tmp_path):
    """Root ignores permissions, so it first gives up that right."""
    shipping.ship(shipping.shippable(built))
    store = built.path / ".planforge"
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    try:
        for command in (["verify"], ["gc", "--dry-run"], ["export", "net", "--out", tmp_path / "out"]):
            subprocess.run([*plain, sys.executable, "-m", "planforge", *command], cwd=built.path, check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", store], check=True)
    assert (tmp_path / "out" / "net.engine").exists()


def test_force_remakes_a_result_that_is_dated_in_the_future(built):
    store, engine = built.planner().store, built.statuses()[FP32].engine
    store.commit(replace(engine, created="2999-01-01T00:00:00.000000+00:00"))
    assert built.build(force=True, variants=["fp32"])[FP32].action == "built"


def test_the_force_tag_is_read_as_people_write_it():
    tags = ["true", "True", "1", "yes", "false", "0", "no", ""]
    assert [_forced_since(tag, "now") for tag in tags] == ["now"] * 4 + [""] * 4
    assert _forced_since("2026-01-01T01:00:00+01:00", "now") == "2026-01-01T00:00:00.000000+00:00"
    with pytest.raises(InputError, match="Set it to true or false"):
        _forced_since("maybe", "now")


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_targets_process_is_a_failure(tmp_path, monkeypatch):
    project = classifier_project(tmp_path, ["fp32"], ["desktop", "laptop"])
    project.content["targets"]["laptop"]["workspace"] = "1GiB"
    project.save()
    monkeypatch.setattr("planforge.assets.execution._run", die)
    output = project.run("build", "--json")
    assert [engine["action"] for engine in output.json["engines"]] == ["built", "failed"]
    assert (output.status, "built for laptop was killed by signal 9" in output.stderr) == (1, True)


def test_a_pipe_for_a_model_is_refused(project):
    (project.path / "net.onnx").unlink()
    os.mkfifo(project.path / "net.onnx")
    assert "net.onnx cannot be read: Not a regular file" in project.run("status").stderr


def test_windows_gets_one_line():
    program = "import sys; sys.platform = 'win32'; from planforge.cli.main import main"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "WSL 2" in done.stderr) == (1, 1, True)
