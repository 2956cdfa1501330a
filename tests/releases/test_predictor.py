"""`planforge.Predictor` on deployed releases, with a stand-in for TensorRT and the GPU."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest

import planforge
from planforge.runtime.errors import InputError, PlanforgeError
from tests.runtime.conftest import world  # noqa: F401
from tests.support.detectors import CLASSES, SIDE, write_squares
from tests.support.docs import blocks
from tests.support.frames import colours, deployed, edited, in_this_process, squares
from tests.support.models import INT64, Builder
from tests.support.standin.world import on

pytestmark = on("8.5")

RED, GREEN, BLUE = (0, 0, 255), (0, 255, 0), (255, 0, 0)
DECODE = """
import numpy as np

def boxes(outputs, size):
    rows = outputs["output0"][0].T
    centre, half = rows[:, :2], rows[:, 2:4] / 2
    return np.column_stack([centre - half, centre + half, rows[:, 4:].max(1), rows[:, 4:].argmax(1)])
"""


@pytest.fixture(autouse=True)
def _on_the_stand_in(world, monkeypatch):  # noqa: F811
    in_this_process(monkeypatch)


def plain(colour, height=20, width=30):
    return np.full((height, width, 3), colour, np.uint8)


def objects(found):
    return sorted(zip(found.names, map(tuple, found.boxes.round().tolist()), strict=True))


def expected_objects(listed, zoom=1):
    return sorted(
        (CLASSES[colour], tuple(zoom * at for at in (x, y, x + SIDE, y + SIDE))) for colour, x, y in listed
    )


def colour_release(path, task, model, in_engine=False, **image):
    folder = squares(path)
    folder.content["datasets"].pop("val")
    folder.write_model(model)
    inputs = {"images": {"image": image | {"in_engine": in_engine}}}
    task = {"type": task, "classes": list(CLASSES)}
    return deployed(edited(folder, task=task, inputs=inputs, profiles={"batch": [1, 1, 2]}, validation=None))


def without(release, change):
    record = json.loads((file := release / "release.json").read_text())
    change(record["models"]["net"])
    file.chmod(0o644)
    file.write_text(json.dumps(record))
    return release


@pytest.mark.parametrize("boxes", [False, True])
@pytest.mark.parametrize("pixels", [False, True])
def test_boxes_are_on_the_frame_whatever_its_size_and_whatever_the_engine_does(tmp_path, pixels, boxes):
    release = deployed(squares(tmp_path / "p", pixels, boxes))
    listed = write_squares(tmp_path / "new", 3, seed=5)
    zooms = (1, 3, 2)
    frames = [
        cv2.imread(str(tmp_path / "new" / name)).repeat(zoom, 0).repeat(zoom, 1)
        for name, zoom in zip(listed, zooms, strict=True)
    ]
    with planforge.Predictor(release) as detect:
        found = detect(frames)
        assert len(detect(plain(0, 200, 50))) == 0  # nothing is left of the last frame
        assert objects(detect(frames[0])) == objects(found[0])
        assert (detect([]), detect.task, detect.class_names) == ([], "detect", CLASSES)
    assert isinstance(found[0], planforge.DetectResult)
    assert list(map(objects, found)) == list(map(expected_objects, listed.values(), zooms))


def test_it_finds_what_validation_found(tmp_path):
    folder = squares(tmp_path / "p", variant="int8")
    with planforge.Predictor(deployed(folder)) as detect:
        store, (status,) = folder.planner().store, folder.statuses().values()
        (check,) = (each for each in status.current.values() if "predictions" in each.details)
        recorded = store.records.get(check.details["predictions"])
        assert len(recorded) == 6
        for each in recorded:
            found = detect(cv2.imread(str(folder.path / "val" / each["name"])))
            assert objects(found) == sorted((name, tuple(box)) for name, _, box in each["found"])


def test_a_fixed_batch_is_filled_and_threads_take_turns(tmp_path):
    release = deployed(squares(tmp_path / "p", batch=2))
    listed = write_squares(tmp_path / "new", 5, seed=5)
    frames, expected = (
        [cv2.imread(str(tmp_path / "new" / name)) for name in listed],
        list(map(expected_objects, listed.values())),
    )
    with planforge.Predictor(release) as detect, ThreadPoolExecutor(4) as pool:
        assert list(map(objects, detect(frames))) == expected
        assert list(map(objects, pool.map(detect, frames * 4))) == expected * 4


def test_thresholds_can_be_replaced(tmp_path):
    release, frame = deployed(squares(tmp_path / "p")), plain(RED, 64, 64)
    counts = []
    for given in ({}, {"max_boxes": 5}, {"confidence": 0.99999}):
        with planforge.Predictor(release, **given) as detect:
            counts.append(len(detect(frame)))
    assert counts == [16, 5, 0]
    with pytest.raises(InputError, match="`confidence` and `iou` run from 0 to 1"):
        planforge.Predictor(release, confidence=25)


def test_a_decode_function_is_passed_in(tmp_path):
    folder = squares(tmp_path / "p")
    (folder.path / "head.py").write_text(DECODE)
    release = deployed(edited(folder, task={"type": "detect", "decode": "head.py:boxes"}))
    with pytest.raises(InputError, match=r"read by head\.py:boxes.*pass it as `decode`"):
        planforge.Predictor(release)
    exec(DECODE, names := {})
    with planforge.Predictor(release, decode=names["boxes"]) as detect:
        assert detect(plain(GREEN, 64, 64)).names == ["green"] * 16


@pytest.mark.parametrize("in_engine", [False, True])
def test_a_second_input_gets_each_frames_size(tmp_path, in_engine):
    net = Builder()
    means = net.op("Flatten", net.op("GlobalAveragePool", net.input("images", ["batch", 3, 16, 16])))
    net.op("TopK", means, [1], out=["scores", "labels"])
    sizes = net.op("Cast", net.input("sizes", ["batch", 2], INT64), to=onnx.TensorProto.FLOAT)
    net.op(
        "Mul",
        net.op("Unsqueeze", net.op("Concat", sizes, sizes, axis=1), [1]),
        [0.25, 0.25, 0.5, 1.0],
        out="boxes",
    )
    folder = squares(tmp_path / "p")
    folder.write_model(net.model(labels=(["batch", 1], INT64), boxes=["batch", 1, 4], scores=["batch", 1]))
    cv2.imwrite(str(folder.path / "train" / "red.png"), plain(RED))
    inputs = {"images": {"image": {"in_engine": in_engine}}, "sizes": {"value": "image_size"}}
    task = {"type": "detect", "in_engine": in_engine}
    release = deployed(
        edited(
            folder, task=task, inputs=inputs, profiles={"batch": [1, 1, 2]}, validation={"dataset": "train"}
        )
    )
    with planforge.Predictor(release) as detect:
        found = detect([plain(RED, 40, 80), plain(BLUE, 400, 200)])
    assert list(map(objects, found)) == [[("class 0", (20, 10, 40, 40))], [("class 2", (50, 100, 100, 400))]]
    with pytest.raises(InputError, match="no value for the input 'sizes'"):
        planforge.Predictor(without(release, lambda entry: entry.pop("values")))


@pytest.mark.parametrize("in_engine", [False, True])
def test_a_classifier_gives_names_and_probabilities(tmp_path, in_engine):
    release = colour_release(
        tmp_path / "p", "classify", colours(pooled=True), in_engine, mean=[0.5, 0.4, 0.5], std=2
    )
    with planforge.Predictor(release) as classify:
        found = classify([plain(RED), plain(BLUE, 90, 7), plain(GREEN).astype(np.uint16) * 257])
        gray, clear = classify(np.zeros((9, 9), np.uint8)), classify(np.full((9, 9, 4), (*BLUE, 0), np.uint8))
    assert [each.name for each in (*found, gray, clear)] == ["red", "blue", "green", "green", "blue"]
    odds = np.exp([2, -1.6, -2])
    np.testing.assert_allclose(found[0].probabilities, odds / odds.sum(), atol=1e-3)
    assert found[0].top(2) == [("red", found[0].score), ("green", found[0].probabilities[1])]
    with pytest.raises(InputError, match="`iou` applies to detect, not to classify"):
        planforge.Predictor(release, iou=0.5)


@pytest.mark.parametrize("in_engine", [False, True])
@pytest.mark.parametrize(("resize", "edge"), [("letterbox", 0), ("crop", -1)])
def test_a_mask_has_the_frames_size(tmp_path, in_engine, resize, edge):
    release = colour_release(tmp_path / "p", "segment", colours(pooled=False), in_engine, resize=resize)
    with planforge.Predictor(release) as segment:
        found = segment(np.hstack([plain(RED, 32, 32), plain(BLUE, 32, 32)]))
    assert (found.mask.shape, found.mask[16, [0, 24, 40]].tolist()) == ((32, 64), [edge, 0, 2])
    assert found.shares == dict.fromkeys(("red", "blue"), 0.25 if edge else 0.5)


def test_what_is_no_frame_is_refused(tmp_path):
    with planforge.Predictor(deployed(squares(tmp_path / "p"))) as detect:
        for frame, message in [
            (None, "OpenCV"),
            ("street.jpg", "this is str"),
            (np.zeros((8, 8, 3), np.float32), r"this is float32 \[8, 8, 3\]"),
            (np.zeros((3, 8, 8), np.uint8), r"this is uint8 \[3, 8, 8\]"),
            (np.zeros((0, 8, 3), np.uint8), r"this is uint8 \[0, 8, 3\]"),
        ]:
            with pytest.raises(InputError, match=message):
                detect(frame)
        assert len(detect(plain(BLUE, 64, 128)[:, ::2, ::-1])) == 16
    with pytest.raises(PlanforgeError, match="closed"):
        detect(plain(RED))


def test_a_release_that_lacks_something_says_what(tmp_path, monkeypatch):
    release = deployed(squares(tmp_path / "p"))
    (tmp_path / "alone.engine").write_bytes((release / "net.engine").read_bytes())
    with pytest.raises(InputError, match="only a release tells"):
        planforge.Predictor(tmp_path / "alone.engine")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cv2", None)
        with pytest.raises(PlanforgeError, match="Install opencv-python-headless"):
            planforge.Predictor(release)
        with planforge.Engine(release) as engine:
            assert engine(np.zeros((1, 64, 64, 3), np.uint8))["detections"].shape == (1, 252, 6)
    for change, message in [
        (lambda entry: entry["preprocessing"].update(right={}), "a picture as each of images, right"),
        (lambda entry: entry["preprocessing"].clear(), "Give the input an `image` section"),
        (lambda entry: entry["task"].update(type="tokens"), "takes no frames"),
        (lambda entry: entry.pop("task"), "Give the model a `task`"),
    ]:
        with pytest.raises(InputError, match=message):
            planforge.Predictor(without(release, change))


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    release = deployed(squares(tmp_path / "p"))
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("street.jpg", plain(BLUE, 64, 64))
    exec(blocks("predictor.md", "python")[0].text.replace("/opt/models/detector/current", str(release)), {})
    assert capsys.readouterr().out.count("blue") == 16
