"""`planforge.Project`, and `status --check`."""

import logging
import subprocess
import sys

import pytest

import planforge
from tests.support import models
from tests.support.projects import classifier_project
from tests.support.shipping import flip_byte, live


def test_a_retrain_from_status_to_rollback(twice, caplog):
    project, was = planforge.Project(twice.path), live(twice).resolve().name
    assert project.status().ok
    twice.write_model(models.classifier(seed=2))
    (engine,) = project.status(model="net", target=["desktop"]).engines
    assert (engine.ok, engine.state, engine.reasons) == (False, "stale", ["the ONNX file changed"])
    with caplog.at_level(logging.INFO, "planforge"):
        (built,) = project.build().engines
    assert (built.action, built.accuracy.verdict, built.path.is_file()) == ("built", "pass", True)
    assert "net/int8/engine for desktop: made in" in caplog.text
    deployed = project.deploy("net")
    assert (deployed.ok, deployed.release.models["net"].sha256) == (True, built.sha256)
    assert [each.verdict for each in project.audit().files] == ["current"]
    assert [each.live for each in project.rollback("net").hosts] == [was]
    flip_byte(live(twice) / "net.engine")
    assert not project.audit(live(twice)).ok


def test_what_stops_a_call_is_raised(twice, tmp_path):
    with pytest.raises(planforge.InputError, match="nett"):
        planforge.Project(twice.path).status(model="nett")
    with pytest.raises(planforge.InputError, match="planforge init"):
        planforge.Project(tmp_path / "nowhere")


def test_an_audit_of_nothing_is_not_ok(ready):
    assert not planforge.Project(ready.path).audit().ok


def test_a_script_builds_two_targets_without_a_main_guard(tmp_path):
    folder = classifier_project(tmp_path, ["fp32"], ["one", "two"])
    script = folder.path / "make.py"
    script.write_text("import planforge\nprint([e.action for e in planforge.Project().build().engines])\n")
    done = subprocess.run([sys.executable, script], cwd=folder.path, capture_output=True, text=True)
    assert done.stdout == "['built', 'built']\n", done.stderr


@pytest.mark.parametrize(
    "change",
    [
        {"variants": ["int8", "bf16"]},
        {"calibration": {"dataset": "photos", "method": "percentile"}},
        {"benchmark": {"seconds": 0.06}},
        {"accuracy": {"min_top1_agreement": 0, "min_cosine": 0.5}},
    ],
    ids=["missing", "stale", "benchmark due", "check due"],
)
def test_status_check_fails_on_what_is_left_to_do(twice, change):
    assert twice.run("status", "--check").status == 0
    twice.content["models"]["net"] |= change
    twice.save()
    output = twice.run("status", "--check", "--json")
    assert (output.status, "stale, missing or failed: net/" in output.stderr) == (1, True)
    assert not all(each["ok"] for each in output.json["engines"])
    assert twice.run("status").status == 0


def test_status_check_fails_on_a_failed_verdict(twice):
    twice.content["models"]["net"]["accuracy"] = {"min_snr_db": 150, "fallback": "none"}
    twice.save()
    twice.build()
    output = twice.run("status", "--check", "--json")
    assert (output.status, output.json["engines"][0]["accuracy"]["verdict"]) == (1, "fail")
