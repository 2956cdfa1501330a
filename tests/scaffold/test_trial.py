"""`init --labels` tries heads and preprocessing on labelled photos."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from planforge.datasets.settings import ImageSettings
from planforge.graph.session import Session
from planforge.project.loader import load_project
from tests.releases.test_retrain import DECODE
from tests.support import models
from tests.support.colours import colour_classifier, write_colours
from tests.support.detectors import CLASSES, square_detector, write_coco, write_squares, write_yolo
from tests.support.projects import planforge

COCO = ("--images", "photos", "--labels", "labels.json")


@pytest.fixture
def squares(tmp_path):
    found = write_squares(tmp_path / "photos", 24)
    write_coco(tmp_path / "labels.json", found)
    write_yolo(tmp_path / "yolo", found)
    return found


def ending_in(model, finish, shape):
    """The model, with `finish(net, output)` after its output."""
    net = models.Builder()
    net.initializers += model.graph.initializer
    net.inputs, net.nodes = list(model.graph.input), list(model.graph.node)
    net.op("Identity", finish(net, "output0"), out="y")
    return net.model(y=shape)


@pytest.mark.parametrize("labels", ["labels.json", "yolo"])
def test_the_usual_settings_stay_where_others_only_tie(init, squares, labels):
    written = init(square_detector(), "--images", "photos", "--labels", labels)
    assert (written.net.task.head, written.image) == ("yolov8", ImageSettings(resize="letterbox"))
    assert "mAP 100" in written.line("head")
    assert "ASSUMED: usual for yolov8, and no other is clearly better" in written.line("resize")
    table = written.said.partition("\n\n")[0].splitlines()
    assert all(f"#   {line}" in written.text for line in table)
    assert any(line.startswith("color bgr") for line in table)


def test_labels_overrule_the_usual_colour_order_and_the_project_builds(init, squares):
    written = init(square_detector(order=(2, 1, 0)), *COCO)
    assert written.image == ImageSettings(color="bgr", resize="letterbox")
    assert "from the labels: clearly the best" in written.line("color")
    engine = planforge("build", "--variant", "fp32", "--json").engines["net/fp32/desktop"]
    assert engine["accuracy"]["verdict"] == "pass"


def test_the_project_refuses_a_bad_retrain_and_shows_the_other_gates(init, squares):
    text = init(square_detector(), *COCO).text.replace("# accept_simulated", "accept_simulated")
    Path("planforge.yaml").write_text(text)
    for order, status in (((0, 1, 2), 0), ((1, 2, 0), 1)):
        models.write_model(square_detector(order), "net.onnx")
        assert planforge("build", "--variant", "fp32").status == 0
        assert (output := planforge("release", "net")).status == status
    assert "the release's `max_task_drop` allows 1.00" in output.stderr
    Path("planforge.yaml").write_text(re.sub(r"# (accuracy:|  m[a-z_]+: 0)", r"\1", text))
    gates = load_project().models["net"].accuracy
    assert (gates.max_task_drop, gates.min_task, gates.max_lost_boxes) == (0.01, 0.25, 0.1)


def test_without_labels_the_release_gate_is_only_shown(init, squares):
    written = init(square_detector(), "--images", "photos")
    assert not written.project.releases
    assert "#   net: {models: [net], max_task_drop: 0.01}" in written.text


def test_labels_overrule_the_usual_scale(init, squares):
    model = square_detector()
    means, _, _, bias = model.graph.initializer[:4]
    means.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(means) / 255, means.name))
    bias.CopyFrom(numpy_helper.from_array(np.float32([-8] * 3), bias.name))  # too low for dark pictures
    assert init(model, *COCO).image == ImageSettings(scale=1, resize="letterbox")


def test_labels_decide_between_heads_of_one_shape(init, squares):
    def as_rtdetr(net, output):
        rows = net.op("Transpose", output, perm=[0, 2, 1])
        boxes, scores = (net.op("Slice", rows, [start], [end], [2]) for start, end in ((0, 4), (4, 7)))
        classes = net.op("Cast", net.op("ArgMax", scores, axis=2), to=1)
        return net.op(
            "Concat", net.op("Div", boxes, 64.0), net.op("ReduceMax", scores, axes=[2]), classes, axis=2
        )

    written = init(ending_in(square_detector(), as_rtdetr, [1, 84, 6]), *COCO)
    assert (written.net.task.head, written.image.resize) == ("rtdetr", "letterbox")
    assert "head yolov10" in written.said
    assert "Set `head`" not in written.said


def test_an_unknown_head_gets_a_project_that_builds_once_it_has_a_decode_function(init, squares):
    model = ending_in(
        square_detector(), lambda net, output: net.op("Reshape", output, [1, 7, 6, 14]), [1, 7, 6, 14]
    )
    written = init(model, *COCO)
    assert "Set its `decode`, then run" in written.said
    assert "name a `decode` function" in planforge("status").stderr
    Path("head.py").write_text(DECODE.replace('["output0"][0]', '["y"].reshape(7, 84)'))
    text = written.text.replace("# decode:", "decode:").replace("resize: stretch", "resize: letterbox")
    Path("planforge.yaml").write_text(text)
    engine = planforge("build", "--variant", "fp32", "--json").engines["net/fp32/desktop"]
    assert engine["accuracy"]["task"]["value"] == 1


def test_a_model_without_names_takes_those_of_the_labels(init, squares):
    assert init(square_detector(names=()), *COCO).net.task.classes == CLASSES


def test_when_nothing_scores_that_is_said_and_nothing_is_claimed(init, squares):
    write_coco(Path("labels.json"), {name: [(0, 16, 16)] for name in squares})
    written = init(square_detector(), *COCO)
    assert "NO SETTING WORKS: the best mAP is 0.00" in written.said
    assert "# WARNING: NO SETTING WORKS" in written.text
    assert written.image == ImageSettings(resize="letterbox")
    assert "ASSUMED" in written.line("color")


def test_hopeless_settings_are_dropped_early_and_no_photo_is_run_twice(init, squares, monkeypatch):
    runs, run = [], Session.run
    monkeypatch.setattr(
        Session, "run", lambda self, feed: runs.append(feed["images"].tobytes()) or run(self, feed)
    )
    trials = init(square_detector(), *COCO, "--json").output.json["trials"]
    assert {each["photos"] for each in trials if each["image"]["color"] == "bgr"} == {3}
    assert len(runs) == len(set(runs))


def test_broken_and_unlabelled_photos_are_passed_over(init, squares):
    for name in list(squares)[::2]:
        Path("photos", name).write_bytes(b"")
    write_squares(Path("photos"), 40, seed=1)
    assert init(square_detector(order=(2, 1, 0), batch=2), *COCO).image.color == "bgr"


def test_class_folders_need_no_flag(init):
    write_colours(Path("photos"), ["1: red", "2 no", "3"])
    written = init(colour_classifier(), "--images", "photos")
    assert (written.net.task.type, written.net.task.classes) == ("classify", ("1: red", "2 no", "3"))
    assert written.image == ImageSettings(color="bgr")


@pytest.mark.parametrize(("green", "color"), [(20, "rgb"), (60, "bgr")])
def test_a_narrow_lead_changes_the_colour_order_only_on_many_photos(init, green, color):
    write_colours(Path("photos"), CLASSES, (2, green, 2))
    written = init(colour_classifier(CLASSES), "--images", "photos")
    assert written.image.color == color
    assert ("narrowly" if color == "bgr" else "ASSUMED") in written.line("color")


def test_class_folders_follow_the_order_of_the_models_names(init):
    write_colours(Path("photos"), CLASSES)
    written = init(colour_classifier(CLASSES), "--images", "photos")
    assert (written.project.datasets["validation"].classes, written.image.color) == (None, "bgr")
    assert "top-1" in written.said


def test_class_folders_of_other_names_are_not_tried(init):
    write_colours(Path("photos"), ["cat", "dog", "eel"])
    written = init(colour_classifier(CLASSES), "--images", "photos")
    assert "no setting was tried: the dataset shares no class name" in written.said
    assert not written.project.releases


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (square_detector(), ("--labels", "labels.json"), "name their folder with --images"),
        (square_detector(), ("--images", "photos", "--labels", "absent.json"), "correct --labels"),
        (square_detector(), ("--images", "photos", "--labels", "net.onnx"), "net.onnx"),
        (square_detector(names=("blue", "cat", "red")), COCO, "classes that the model lacks (green)"),
        (square_detector(names=("car", "bus", "van")), COCO, "shares no class name"),
        (square_detector(names=("car", "bus", "van")), COCO, "run `init` without labels"),
    ],
)
def test_labels_that_cannot_be_used_are_refused_and_nothing_is_written(init, squares, model, flags, message):
    output = planforge("init", models.write_model(model, "net.onnx"), *flags)
    assert (output.status, Path("planforge.yaml").exists()) == (2, False)
    assert message in output.stderr
