"""A full disk, a damaged store, two builds at once, a changing input, and Ctrl-C."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import dagster as dg
import pytest

from planforge.resources.instance import open_instance
from planforge.steps.registry import STEPS
from planforge.steps.run import conversion
from tests.support import models

FP32, FP16, INT8 = (f"net/{variant}/desktop" for variant in ("fp32", "fp16", "int8"))


def assert_the_next_build_finishes(folder):
    assert {(result.status.state, result.exit_status) for result in folder.build().values()} == {("fresh", 0)}
    assert folder.run("verify").status == 0


def start_build(folder):
    """With SIGINT ignored, as a shell starts it with `&`."""
    command = [
        "sh",
        "-c",
        'trap "" INT; exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "planforge",
        "build",
        "--json",
    ]
    return subprocess.Popen(
        command, cwd=folder.path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize("writes", [2, 9, 24])
def test_a_full_disk_says_so_and_loses_nothing(built, monkeypatch, writes):
    last, left, fsync = built.statuses()[FP32].engine, iter(range(writes)), os.fsync
    built.write_model(models.classifier(seed=1))
    built.planner().devices.refresh("desktop")

    def fill_up(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fill_up)
        result = built.build(variants=["fp32"])[FP32]
    assert (result.action, result.failure.transient, result.status.engine.id) == ("failed", True, last.id)
    assert "planforge gc" in result.failure.message
    assert built.run("verify").status == 0
    assert built.build(variants=["fp32"])[FP32].exit_status == 0


@pytest.mark.parametrize("kind", ["graph", "engine"])
@pytest.mark.parametrize(
    "spoil", [lambda path: path.write_bytes(b"rot"), lambda path: path.unlink()], ids=["rot", "gone"]
)
def test_a_damaged_object_is_found_and_made_again(built, kind, spoil):
    path = built.planner().store.objects.path(built.statuses()[FP16].current[STEPS[kind]].outputs[kind])
    path.chmod(0o644)
    spoil(path)
    verified = built.run("verify")
    assert (verified.status, path.name in verified.stdout) == (1, True)
    assert built.statuses()[FP16].reasons == [f"the stored {kind} is missing or damaged"]
    assert_the_next_build_finishes(built)


def test_lost_notes_and_caches_cost_no_build(built):
    for name in ("notes", "cache", "locks"):
        shutil.rmtree(built.path / ".planforge" / name, ignore_errors=True)
    assert {result.action for result in built.build().values()} == {"reused"}


def test_two_builds_at_once_make_each_engine_once(project):
    builds = [start_build(project) for _ in range(2)]
    outputs = [build.communicate() for build in builds]
    assert [build.returncode for build in builds] == [0, 0], outputs
    for one, other in zip(*(json.loads(stdout)["engines"] for stdout, _ in outputs), strict=True):
        assert (one["sha256"], {one["action"], other["action"]}) == (other["sha256"], {"built", "reused"})
    assert project.run("verify").status == 0


def test_a_model_that_changes_mid_build_is_not_stored_under_its_old_digest(built, monkeypatch):
    built.write_model(models.classifier(seed=1))
    load = conversion.load

    def replaced_just_before(path):
        built.write_model(models.classifier(seed=2))
        return load(path)

    with monkeypatch.context() as patched:
        patched.setattr(conversion, "load", replaced_just_before)
        result = built.build()[FP32]
    assert (result.action, "changed during the build" in result.failure.message) == ("failed", True)
    built.write_model(models.classifier(seed=1))
    assert built.statuses()[FP32].due[0].slot.kind == "prepared"
    assert_the_next_build_finishes(built)


def test_an_interrupted_build_cancels_its_run(project):
    with start_build(project) as build:
        assert any("made in" in line for line in build.stderr)
        build.send_signal(signal.SIGTERM)
        _, errors = build.communicate()
    assert (build.returncode, "Traceback" in errors) == (130, False)
    with open_instance(project.planner().store) as instance:
        assert [run.status for run in instance.get_runs()] == [dg.DagsterRunStatus.CANCELED]
    assert_the_next_build_finishes(project)
