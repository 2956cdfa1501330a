import pytest

from planforge.cli.terminal import Terminal, print_table
from planforge.project.loader import load_project
from tests.support import models
from tests.support.projects import Folder, planforge


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("make", [models.detector, models.token_classifier, models.matcher])
def test_init_writes_a_project_that_can_be_planned(make):
    models.write_model(make(), "my model: #2.onnx")
    assert planforge("init", "my model: #2.onnx").status == 0
    assert list(planforge("status", "--json").engines) == [
        f"my_model_2/{each}/desktop" for each in ("fp16", "fp32")
    ]


def test_init_with_images_adds_int8_and_keeps_paths_relative(tmp_path):
    models.write_model(models.classifier(batch="batch"), "net.onnx")
    models.write_images("photos")
    assert planforge("init", "net.onnx", "--images", "photos", "-p", "sub/planforge.yaml").status == 0
    assert "../photos" in (tmp_path / "sub/planforge.yaml").read_text()
    assert list(load_project("sub").models["net"].variants) == ["fp16", "fp32", "int8"]


def test_init_overwrites_nothing(tmp_path):
    models.write_model(models.classifier(), "net.onnx")
    (tmp_path / "planforge.yaml").write_text("mine")
    assert planforge("init", "net.onnx").status == 2
    assert (tmp_path / "planforge.yaml").read_text() == "mine"


def test_doctor_proves_a_target_and_explains_a_broken_one(tmp_path):
    targets = {"here": {"runtime": "rtx", "compute_capability": 8.9}, "broken": {"python": "/absent/python"}}
    output = Folder(tmp_path, {"targets": targets, "models": {"net": "net.onnx"}}).run("doctor", "--json")
    here, broken = output.json["targets"]
    assert (output.status, here["ok"], broken["ok"]) == (1, True, False)
    assert {"fp32", "fp16"} <= {proof["precision"] for proof in here["proofs"]}
    assert "/absent/python" in broken["problem"]


def test_users_text_reaches_the_terminal_as_text(capsys):
    print_table(["name"], [["[red]x\x1b[2J"]])
    Terminal().reporter("net").log("warning", "\x1b]0;title\x07")
    out, err = capsys.readouterr()
    assert (out, err) == ("name\n[red]x\\x1b[2J\n", "net: warning: \\x1b]0;title\\x07\n")


def test_init_finds_the_one_height_that_a_text_recogniser_takes(tmp_path):
    net = models.Builder()
    strip = net.op(
        "AveragePool", net.input("x", [1, 3, "height", "width"]), kernel_shape=[48, 1], strides=[32, 1]
    )
    net.op("Squeeze", strip, [2], out="y")
    model = models.write_model(net.model(y=[1, 3, "width"]), tmp_path / "ocr.onnx")
    assert "It does take x [1, 3, 48, 640]" in planforge("convert", model).stderr
    assert planforge("init", model, "-p", tmp_path).status == 0
    assert "height: [48, 48, 48]" in (tmp_path / "planforge.yaml").read_text()
