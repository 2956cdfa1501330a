"""A gate that the user set and that could not be checked refuses, and says why."""

import re
import shutil

import pytest

from planforge.datasets.loader import Loader
from planforge.graph.io.files import load
from planforge.graph.session import Session
from planforge.steps.accuracy import AccuracyStep
from tests.support import models

FP32 = "net/fp32/desktop"


@pytest.fixture
def labelled(built):
    """With `answers`, what the model says of each picture."""
    model = built.planner().model("net")
    samples = model.sources.dataset("photos").samples
    session = Session(load(built.path / "net.onnx"))
    feeds = Loader(samples, model.layout(model.section)[1])
    built.answers = {
        sample.name: session.run(feed)["logits"].argmax() for sample, feed in zip(samples, feeds, strict=True)
    }
    built.content["datasets"]["labelled"] = "labels.txt"
    built.content["models"]["net"] |= {"validation": {"dataset": "labelled"}, "variants": ["fp32"]}
    built.content["models"]["net"]["accuracy"]["max_top1_drop"] = 0
    return built


def judged(project, label_of=None):
    if label_of:
        lines = (f"images/{name} {label_of(name, answer)}" for name, answer in project.answers.items())
        (project.path / "labels.txt").write_text("\n".join(lines))
    project.save()
    return project.build()[FP32].status.current[AccuracyStep].facts


def test_sound_labels_pass(labelled):
    facts = judged(labelled, lambda name, answer: answer)
    assert (facts["verdict"], facts["top1"]) == ("pass", 1)


@pytest.mark.parametrize(
    ("label_of", "cause"),
    [
        (lambda name, answer: answer + 1, "count from another number|the labels go up to 10"),
        (lambda name, answer: 10, "the labels go up to 10, but the model's classes are 0 to 9"),
        (
            lambda name, answer: answer if name == "0000.png" else "",
            "11 of 12 lines of labels.txt have no label",
        ),
        (lambda name, answer: "", "it needs labelled samples"),
    ],
)
def test_labels_that_cannot_tell_fail_the_gate_and_give_no_figure(labelled, label_of, cause):
    facts = judged(labelled, label_of)
    assert (facts["verdict"], facts["top1"]) == ("fail", None)
    assert re.search(f"`max_top1_drop` could not be checked: .*({cause})", facts["failures"][0])


def test_a_stray_picture_beside_the_class_folders_is_named(labelled):
    for name in ("cat", "dog"):
        models.write_images(labelled.path / "classes" / name, 2)
    shutil.copy(labelled.path / "images" / "0000.png", labelled.path / "classes" / "cover.png")
    labelled.content["datasets"]["labelled"] = "classes"
    assert "cover.png lies beside the class folders" in judged(labelled)["failures"][0]
    del labelled.content["models"]["net"]["accuracy"]["max_top1_drop"]
    facts = judged(labelled)
    assert (facts["verdict"], "cover.png" in facts["warnings"][0]) == ("pass", True)


def test_a_gate_on_values_that_no_output_has_fails(built):
    net = models.Builder()
    net.op("ArgMax", net.conv(net.input("images", [1, 3, 8, 8]), 3, 4), axis=1, out="classes")
    built.write_model(net.model(classes=([1, 1, 8, 8], models.INT64)))
    built.content["models"]["net"] |= {"variants": ["fp32"], "accuracy": {"min_cosine": 0.99}}
    assert judged(built)["failures"] == [
        "`min_cosine` could not be checked: no output has values that it applies to. Remove the gate"
    ]


def test_an_accuracy_function_imports_its_neighbours_and_goes_stale_with_them(built):
    (built.path / "checks.py").write_text(
        "def good(a, b):\n    from limits import strict\n    return strict.OK\n"
    )
    (built.path / "limits").mkdir()
    (built.path / "limits" / "strict.py").write_text("OK = 1\n")
    built.content["models"]["net"]["variants"] = ["fp32"]
    built.content["models"]["net"]["accuracy"]["outputs"] = {"logits": {"function": "checks.py:good"}}
    assert judged(built)["verdict"] == "pass"
    (built.path / "limits" / "strict.py").write_text("OK = 0\n")
    assert "limits/strict.py changed" in built.statuses()[FP32].reasons[0]
    assert judged(built)["verdict"] == "fail"


def test_what_weakens_a_verdict_is_said_at_every_build(built):
    built.content["models"]["net"]["validation"] = {"dataset": "photos"}
    built.save()
    said = built.run("status").stdout
    assert "12 of 12 validation samples are calibration samples too" in said
    assert (
        "input 'images' has no `image` section, so this assumes color rgb, resize stretch, scale 255" in said
    )


def test_mending_a_line_that_was_not_judged_clears_the_failure(labelled):
    labelled.content["datasets"]["labelled"] = {"path": "labels.txt", "samples": 4}
    assert judged(labelled, lambda name, answer: "" if name == "0001.png" else answer)["verdict"] == "fail"
    assert judged(labelled, lambda name, answer: answer)["verdict"] == "pass"


def test_a_pass_that_an_earlier_version_gave_unchecked_is_judged_again(labelled, monkeypatch):
    wrong = (labelled.answers["0000.png"] + 5) % 10
    with monkeypatch.context() as earlier:
        earlier.setattr("planforge.steps.run.accuracy.require_checked", lambda verdict, *_: verdict)
        earlier.delattr("planforge.steps.accuracy.AccuracyStep.fault_in")
        earlier.setattr("planforge.planning.runner.__version__", "0.1.0")
        facts = judged(labelled, lambda name, answer: 0 if answer else wrong)
    assert (facts["verdict"], bool(facts["top1"])) == ("pass", False)
    assert "an upgrade of planforge" in labelled.statuses()[FP32].reasons[0]
    assert judged(labelled)["verdict"] == "fail"
