"""`precision: auto` in the project file, and on the real TensorRT-RTX with no GPU."""

import json

import pytest

from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Plan, Race
from planforge.runtime.progress import SILENT
from tests.conftest import has_gpu
from tests.support import models
from tests.support.projects import classifier_project, planforge
from tests.support.sshd import sshd  # noqa: F401

no_gpu = pytest.mark.skipif(has_gpu(), reason="this machine has a GPU")


@no_gpu
def test_it_takes_fp16_and_says_so(tmp_path):
    folder = classifier_project(tmp_path, ["auto", "fp16"])
    engines = folder.run("build", "--json").engines
    auto = engines["net/auto/desktop"]
    assert (auto["ok"], auto["sha256"]) == (True, engines["net/fp16/desktop"]["sha256"])
    (only,) = auto["candidates"]
    assert (only["name"], only["chosen"], only["latency_ms"]) == ("fp16", True, None)
    assert "no GPU to race engines on, so `precision: auto` takes FP16" in folder.run("status").stdout
    assert engines["net/fp16/desktop"]["candidates"] == []


@no_gpu
def test_convert_takes_it(tmp_path):
    models.write_model(models.classifier(), onnx := tmp_path / "net.onnx")
    output = planforge("convert", onnx, "--precision", "auto", "--tune-minutes", 1)
    record = json.loads((tmp_path / "net.json").read_text())
    assert (output.status, record["precision"], record["candidates"][0]["name"]) == (0, "fp16", "fp16")
    assert "takes FP16" in output.stderr
    assert "--tune-minutes" in planforge("convert", onnx, "--tune-minutes", 1).stderr
    assert "Remove --no-check" in planforge("convert", onnx, "--precision", "auto", "--no-check").stderr


def test_init_writes_it_as_a_comment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.write_model(models.classifier(), "net.onnx")
    planforge("init", "net.onnx")
    file = tmp_path / "planforge.yaml"
    assert list(planforge("status", "--json").engines) == ["net/fp16/desktop", "net/fp32/desktop"]
    file.write_text(file.read_text().replace("# best:", "best:"))
    assert "net/best/desktop" in planforge("status", "--json").engines


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"fp16": {"tune": {"minutes": 1}}}, "`tune` applies to `precision: auto`"),
        ({"auto": {"tune": {"minutes": -1}}}, "minutes"),
        ({"auto": {"placement": "inputs"}}, "not to auto"),
        ({"auto": {}, "auto.int8": {"precision": "int8"}}, "are for the candidates of auto"),
    ],
)
def test_wrong_settings(project, variants, message):
    project.content["models"]["net"]["variants"] = variants
    project.save()
    with pytest.raises(InputError, match=message):
        project.planner()


@no_gpu
@pytest.mark.needs("sshd")
def test_over_ssh_it_builds_and_a_race_reaches_the_device(project, sshd, tmp_path):  # noqa: F811
    project.content["targets"]["desktop"] = sshd.section()
    project.content["models"]["net"]["variants"] = ["auto"]
    project.save()
    (result,) = project.build().values()
    assert (result.exit_status, result.status.candidates[0].name) == (0, "fp16")
    planner = project.planner()
    plan = Plan(planner.store.objects.path(result.status.engine.outputs["engine"]))
    with pytest.raises(PlanforgeError, match="GPU to time an engine"):
        planner.devices.call(
            "desktop", Race((plan, plan), {"images": (1, 3, 32, 32)}), tmp_path / "out", SILENT
        )
