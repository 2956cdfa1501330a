"""What `init` reads from a model's metadata, its shapes and the files beside it."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from planforge.datasets.settings import ImageSettings
from tests.support import models
from tests.support.detectors import square_detector
from tests.support.projects import planforge

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
DETR = {"logits": [1, 100, 92], "pred_boxes": [1, 100, 4]}


def shaped(outputs, metadata=(), extra=(), divides=False):
    """A model of 64 x 64 pictures whose outputs have these shapes, and mean nothing."""
    net = models.Builder()
    x = net.input("images", [1, 3, 64, 64])
    mean = net.op("ReduceMean", net.op("Div", x, 255.0) if divides else x, keepdims=0)
    for name, shape in dict(extra).items():
        net.input(name, shape, TensorProto.INT64)
    for name, shape in outputs.items():
        net.op("Mul", mean, np.ones(shape, np.float32), out=name)
    model = net.model(**outputs)
    helper.set_model_props(model, dict(metadata))
    return model


def write_config(names, **more):
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate(names)), **more}))


@pytest.mark.parametrize(
    ("outputs", "head", "image"),
    [
        ({"y": [1, 252, 8]}, "yolov5", {"resize": "letterbox"}),
        ({"y": [1, 7, 84]}, "yolov8", {"resize": "letterbox"}),
        ({"y": [1, 84, 8]}, "yolox", {"color": "bgr", "scale": 1, "resize": "letterbox_top_left"}),
        (DETR, "detr", IMAGENET),
    ],
)
def test_a_head_gets_its_usual_preprocessing_marked_as_assumed(init, outputs, head, image):
    written = init(shaped(outputs))
    assert (written.net.task.type, written.net.task.head) == ("detect", head)
    assert written.image == ImageSettings(**image)
    assert "from the outputs' shapes" in written.line("head")
    assert f"ASSUMED: usual for {head}" in written.line("color")
    assert f"# color: ASSUMED: usual for {head}" in written.text
    assert "Check what is assumed (color, resize, scale)" in written.said


def test_an_ambiguous_head_is_asked_for_and_nothing_builds_until_one_is_chosen(init):
    written = init(shaped({"y": [1, 300, 6]}, {"names": "['a', 'b', 'c']"}))
    assert (written.net.task.type, written.net.task.head) == ("detect", None)
    assert "Set `head` to one of: yolov10" in written.said
    assert "Set `head` to one of" in planforge("status").stderr
    Path("planforge.yaml").write_text(written.text.replace("# head: rtdetr ", "head: rtdetr "))
    assert planforge("status").status == 0


def test_a_graph_that_divides_gets_raw_pixels_whatever_its_head(init):
    written = init(shaped(DETR, divides=True))
    assert written.image == ImageSettings(scale=1)
    assert "from the graph" in written.line("scale")


def test_the_inputs_beside_the_picture_get_values(init):
    outputs = {"labels": [1, 300], "boxes": [1, 300, 4], "scores": [1, 300]}
    extra = {"orig_target_sizes": [1, 2], "pixel_mask": [1, 64, 64]}
    net = init(shaped(outputs, extra=extra), "--images", models.write_images("photos", 2)).net
    assert (net.task.head, net.inputs["orig_target_sizes"].value) == ("dfine", "image_size")
    assert net.inputs["pixel_mask"].value.opt == (1,)


def test_a_dynamic_export_gets_the_size_in_its_metadata(init):
    model = models.detector(batch="batch", size="side")
    names = str(dict(enumerate("abcd")))
    helper.set_model_props(model, {"task": "detect", "imgsz": "[96, 96]", "stride": "32", "names": names})
    written = init(model)
    assert (written.net.profiles[0]["side"], written.net.task.head) == ((96, 96, 96), "yolov8")
    assert "96 x 96" in written.line("size")
    assert "metadata" in written.line("size")


def test_names_in_the_onnx_file_are_left_there_for_a_retrained_model_to_change(init):
    written = init(square_detector())
    assert written.net.task.classes is None
    assert "3: red, green, blue" in written.line("classes")


def test_class_names_survive_yaml(init):
    names = [
        "no",
        "010",
        "1e3",
        "~",
        'a "b"',
        "it's",
        "a: b",
        "#1",
        "[x], y",
        "",
        " z ",
        "é猫🙂",
        "a\nb\x85\u2028\x7f",
    ]
    names += ["back\\slash", "N/A", "N/A", "{{ x }}", "long name " * 20]
    write_config(names)
    assert init(models.classifier(classes=len(names))).net.task.classes == tuple(names)


def test_hugging_faces_files_give_the_names_the_size_and_the_normalisation(init):
    write_config("abcdefghij", architectures=["ViTForImageClassification"])
    stated = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": 48}
    Path("preprocessor_config.json").write_text(json.dumps(stated), encoding="utf-8-sig")
    written = init(models.classifier(size="side"))
    assert (written.net.task.type, written.net.profiles[0]["side"]) == ("classify", (48, 48, 48))
    assert (written.image.scale, written.image.std) == (255, (0.25,) * 3)


@pytest.mark.parametrize("model", [shaped(DETR), models.classifier()])
def test_the_config_of_another_model_is_left_out_aloud(init, model):
    write_config(["cat", "dog"])
    written = init(model)
    assert written.net.task.classes is None
    assert "the 2 classes of config.json do not fit" in written.said


def test_a_broken_config_is_named(init):
    Path("config.json").write_text("{")
    assert "config.json cannot be read as JSON" in init(models.classifier()).said


@pytest.mark.parametrize(
    "model",
    [
        shaped({"embedding": [1, 512]}),
        shaped({"text": [1, 40, 97]}),
        shaped({"depth": [1, 1, 64, 64]}),
        shaped({"y": [1, 56, 84]}, {"task": "pose"}),
    ],
)
def test_a_model_that_shows_no_task_gets_none_and_one_dataset(init, model):
    written = init(model, "--images", models.write_images("photos", 4))
    assert (written.net.task, written.net.validation, written.image) == (None, None, ImageSettings())
    assert list(written.project.datasets) == ["calibration"]
    assert ('# task: {type: detect, decode: "head.py:boxes"}' in written.text) != bool(model.metadata_props)
