from math import inf, log, nan

import cv2
import numpy as np
import pytest

from planforge.datasets.settings import ImageSettings
from planforge.runtime.decoding.boxes import Detections, Thresholds, select
from planforge.runtime.decoding.decoders import decode
from planforge.runtime.decoding.heads import HEADS, Detector, choose_head
from planforge.runtime.decoding.placement import place
from planforge.runtime.errors import InputError
from planforge.runtime.preprocessing import Preprocessor

SIZE = (32, 64)
BOX, CENTRED, FRACTIONS = [16, 4, 32, 12], [24, 8, 16, 8], [0.375, 0.25, 0.25, 0.25]


def table(rows, row, at=0):
    array = np.zeros((rows, len(row)))
    array[at] = row
    return array


# Each holds BOX, of class 1 of 2, at a score of 0.6.
OUTPUTS = {
    "yolov5": {"y": table(126, [*CENTRED, 0.8, 0.25, 0.75])},
    "yolov8": {"y": table(42, [*CENTRED, 0.2, 0.6]).T},
    # 32 cells of stride 8 come first, so row 33 is column 1 of row 0 at stride 16.
    "yolox": {"y": table(42, [0.5, 0.5, 0, log(0.5), 0.8, 0.25, 0.75], at=33)},
    "yolov10": {"y": table(300, [*BOX, 0.6, 1])},
    "rtdetr": {"y": table(300, [*FRACTIONS, 0.6, 1])},
    "rtdetr_scores": {"y": table(300, [*FRACTIONS, 0.3, 0.6])},
    "dfine": {"labels": [0, 1], "boxes": [BOX, BOX], "scores": [0.1, 0.6]},
    "rfdetr": {"dets": [FRACTIONS], "labels": [[-200, log(1.5)]]},
    "detr": {"logits": np.log([[3, 6, 1], [1, 1, 8]]) + 100, "pred_boxes": [FRACTIONS] * 2},
    "efficient_nms": {"num_dets": [1], "boxes": [BOX, BOX], "scores": [0.6, 0.9], "classes": [1, 0]},
}


def decoded(head, outputs):
    batch = {name: np.array([array, array]) for name, array in outputs.items()}
    fit = choose_head(Detector({name: array.shape for name, array in batch.items()}, SIZE), head)
    return decode(fit, batch, SIZE, Thresholds())


def rows(found):
    return np.column_stack([found.boxes, found.scores, found.classes])


@pytest.mark.parametrize("head", HEADS)
def test_each_head_gives_corners_in_the_inputs_pixels(head):
    for_each_picture = [rows(found) for found in decoded(head, OUTPUTS[head])]
    np.testing.assert_allclose(for_each_picture, [[[*BOX, 0.6, 1]]] * 2, rtol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("head", HEADS)
def test_an_engine_that_overflows_finds_nothing(head, value):
    outputs = {name: np.full(np.shape(array), value) for name, array in OUTPUTS[head].items()}
    assert [len(found) for found in decoded(head, outputs)] == [0, 0]


def test_only_heads_that_need_nms_get_it():
    assert len(decoded("yolov5", {"y": [[*CENTRED, 1, 0.9]] * 126})[0]) == 1
    assert len(decoded("yolov10", {"y": [[*BOX, 0.9, 0]] * 5})[0]) == 5


def test_a_yolox_that_decodes_its_own_boxes_is_not_decoded_twice():
    with pytest.raises(InputError, match="set `head: yolov5`"):
        decoded("yolox", {"y": [[40, 20, 16, 8, 1, 1]] * 42})


def test_nms_is_greedy_and_keeps_classes_apart():
    # Neighbours overlap by 8 / 12, and the outer two by 6 / 14. The dropped middle one drops no other.
    boxes = [[4, 0, 14, 10], [2, 0, 12, 10], [0, 0, 10, 10], [0, 0, 10, 10], [50, 0, 60, 10]]
    candidates = Detections.of(boxes, [0.7, 0.8, 0.9, 0.5, 0.25], [0, 0, 0, 1, 0])
    assert select(candidates, Thresholds(), nms=True).scores == pytest.approx([0.9, 0.7, 0.5])
    assert select(candidates, Thresholds(iou=0.7, max_boxes=2), nms=True).scores == pytest.approx([0.9, 0.8])


def test_nms_of_many_boxes_equals_opencvs():
    random = np.random.default_rng(0)
    corners, sizes = random.uniform(0, 60, (2000, 2)), random.uniform(30, 60, (2000, 2))
    found = Detections.of(
        np.hstack([corners, corners + sizes]), random.random(2000), random.integers(0, 3, 2000)
    )
    expected = cv2.dnn.NMSBoxesBatched(
        np.hstack([corners, sizes]), found.scores, found.classes.tolist(), 0, 0.6
    )
    kept = select(found, Thresholds(confidence=0, max_boxes=2000), nms=True)
    assert kept.scores.tolist() == found.scores[expected].tolist()


@pytest.mark.parametrize(
    ("resize", "fraction", "expected"),
    [
        ("stretch", 1, [40, 40, 200, 160]),
        ("letterbox", 1, [40, 0, 200, 200]),
        ("letterbox_top_left", 1, [40, 80, 200, 200]),
        ("crop", 1, [120, 40, 200, 160]),
        ("crop", 0.5, [160, 70, 200, 130]),
    ],
)
def test_boxes_go_back_to_the_photo(resize, fraction, expected):
    found = Detections.of([[10, 20, 50, 80]], [1], [0])
    assert place(resize, (200, 400), (100, 100), fraction).to_photo(found).boxes.tolist() == [expected]


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_a_patch_is_traced_back_through_the_preprocessor(resize):
    photo = np.zeros((201, 333, 3), np.uint8)
    photo[60:120, 130:190] = 255
    settings = ImageSettings(resize=resize, pad=0, crop_fraction=0.875)
    pixels = Preprocessor.of(dict(settings), (320, 416, 3), "uint8", -1).fitted(photo)
    ys, xs = np.nonzero(pixels[..., 0] > 127)
    found = Detections.of([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], [1], [0])
    back = place(resize, (201, 333), (320, 416), 0.875).to_photo(found)
    assert back.boxes[0] == pytest.approx([130, 60, 190, 120], abs=0.5)


def test_a_box_in_the_padding_is_not_on_the_photo():
    found = Detections.of([[10, 0, 30, 20], [10, 20, 30, 50]], [0.9, 0.5], [0, 1])
    back = place("letterbox", (200, 400), (100, 100)).to_photo(found)
    assert (back.boxes.tolist(), back.classes.tolist()) == ([[40, 0, 120, 100]], [1])
