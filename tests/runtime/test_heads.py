import subprocess
import sys

import pytest

from planforge.runtime.decoding.heads import Detector, choose_head, class_names, fitting_heads
from planforge.runtime.errors import InputError

SIZE = (640, 640)
SIX = {"output0": (1, 300, 6)}
FINISHED = {"labels": (None, 300), "boxes": (None, 300, 4), "scores": (None, 300)}
PLUGIN = {"num_dets": (1, 1), "det_boxes": (1, 100, 4), "det_scores": (1, 100), "det_classes": (1, 100)}


@pytest.mark.parametrize(
    ("detector", "head", "classes"),
    [
        (Detector({"y": (1, 25200, 85)}, SIZE), "yolov5", 80),
        (Detector({"y": (1, 25200, 6)}, SIZE), "yolov5", 1),
        (Detector({"y": (1, 25200, 85), "p3": (1, 3, 80, 80, 85)}, SIZE), "yolov5", 80),
        (Detector({"y": (1, 84, 8400)}, SIZE), "yolov8", 80),
        (Detector({"y": (None, 6, None)}), "yolov8", 2),
        (Detector({"y": (1, 3549, 85)}, (416, 416)), "yolox", 80),
        (Detector({"y": (1, 300, 84)}, SIZE), "rtdetr_scores", 80),
        (Detector(SIX, SIZE, metadata={"end2end": "True"}), "yolov10", None),
        (Detector(SIX, SIZE, metadata={"description": "Ultralytics rt-detr-l model"}), "rtdetr", None),
        (Detector(FINISHED, SIZE), "dfine", None),
        (Detector(PLUGIN, SIZE), "efficient_nms", None),
        (Detector(dict(zip("abcd", PLUGIN.values(), strict=True))), "efficient_nms", None),
        (Detector({"dets": (1, 300, 4), "labels": (1, 300, 4)}, classes=3), "rfdetr", 4),
        (Detector({"logits": (1, 100, 92), "pred_boxes": (1, 100, 4)}), "detr", 91),
        (Detector({"logits": (1, 100, 4), "pred_boxes": (1, 100, 4)}, classes=3), "detr", 3),
        (Detector({"logits": (1, 300, 80), "pred_boxes": (1, 300, 4)}, classes=80), "rfdetr", 80),
    ],
)
def test_the_head_follows_from_the_file(detector, head, classes):
    fit = choose_head(detector)
    assert (fit.head, fit.classes) == (head, classes)


@pytest.mark.parametrize(
    ("outputs", "choices"),
    [
        (SIX, "yolov10 .*; rtdetr "),
        ({"y": (None, None, 85)}, "yolov5 .*; yolox "),
        ({"logits": (1, 300, 80), "pred_boxes": (1, 300, 4)}, "rfdetr .*; detr "),
    ],
)
def test_ambiguous_shapes_are_refused_with_the_choices(outputs, choices):
    with pytest.raises(InputError, match=f"Set `head` to one of: {choices}"):
        choose_head(Detector(outputs, SIZE))


def test_a_named_head_need_only_be_able_to_read_the_outputs():
    decoded_yolox = Detector({"y": (1, 8400, 85)}, SIZE)
    assert [fit.head for fit in fitting_heads(decoded_yolox)] == ["yolox", "yolov5"]
    assert choose_head(decoded_yolox, "yolov5").classes == 80


@pytest.mark.parametrize(
    ("detector", "head", "message"),
    [
        (Detector({"y": (1, 25200, 85)}, SIZE), "yolov8", r"has y \[1, 25200, 85\]. Set `head` .*: yolov5"),
        (Detector({"y": (1, 84, 8400)}, SIZE, classes=3), None, "for 3 classes. Check `classes`"),
        (Detector({"y": (1, 56, 8400)}, SIZE, metadata={"task": "pose"}), None, "no known head"),
        (Detector({"y": (1, 85, 22, 22)}), None, "name a `decode` function"),
        (Detector(SIX), "ssd", "there is no head 'ssd'"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(detector, head, message):
    with pytest.raises(InputError, match=message):
        choose_head(detector, head)


@pytest.mark.parametrize(
    ("written", "names"),
    [("{1: 'dog', 0: 'cat'}", ("cat", "dog")), ("['cat']", ("cat",)), ("cat, dog", ()), ("{5: 'cat'}", ())],
)
def test_class_names_come_from_the_metadata(written, names):
    assert class_names({"names": written}) == names


def test_heads_and_labels_are_read_without_numpy():
    names = ("runtime.decoding.heads", "datasets.labels.coco", "datasets.labels.data_yaml")
    modules = ", ".join(f"planforge.{name}" for name in names)
    code = f"import sys, {modules}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
