"""The manual's workflow, with each job in a fresh checkout and its commands in a real shell."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.detectors import detector_project, square_detector
from tests.support.docs import blocks

STEPS = yaml.safe_load(blocks("ci.md", "yaml")[0].text)["jobs"]["engines"]["steps"]


def job(repository, scripts):
    """Returns whether it passed, its log, and the job's summary."""
    checkout, summary = repository.path.with_name("checkout"), repository.path.with_name("summary.md")
    shutil.rmtree(checkout, ignore_errors=True)
    shutil.copytree(repository.path, checkout)
    summary.write_text("")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env, log = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": str(summary)}, ""
    for script in scripts:
        done = subprocess.run(["bash", "-ec", script], cwd=checkout, env=env, capture_output=True, text=True)
        log += done.stdout + done.stderr
        if done.returncode:
            return False, log, summary.read_text()
    return True, log, summary.read_text()


def on(event):
    wanted = (step for step in STEPS if "run" in step and step["name"] != "Install")
    return [step["run"] for step in wanted if f"'{event}'" in step.get("if", f"'{event}'")]


@pytest.mark.slow
def test_a_merge_a_good_pull_request_and_a_bad_one(tmp_path):
    repository = detector_project(tmp_path / "repository", ["fp16"], photos=6)
    repository.content |= {
        "remote": str(tmp_path / "remote"),
        "targets": {
            "orin": {"runtime": "rtx", "deploy_to": str(tmp_path / "robot"), "accept_simulated": True}
        },
        "releases": {"detector": {"models": ["net"], "max_task_drop": 0.01}},
    }
    repository.save()
    (tmp_path / "remote").mkdir()
    is_built, current = [blocks("ci.md", "sh")[0].text], tmp_path / "robot/detector/current"

    passed, log, summary = job(repository, on("pull_request"))
    assert (passed, "against nothing" in summary, current.exists()) == (True, True, False), log
    passed, log, _ = job(repository, [*is_built, *on("push")])
    assert (passed, "made in" in log, "current: " in log) == (True, False, True), log

    first = current.resolve()
    repository.write_model(square_detector((0, 2, 1)))
    passed, log, _ = job(repository, is_built)
    assert (passed, "stale, missing or failed" in log) == (False, True), log
    passed, log, summary = job(repository, on("pull_request"))
    assert (passed, "66.7 points below" in log, current.resolve()) == (False, True, first), log
    assert "predictions changed on" in summary
