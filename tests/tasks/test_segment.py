"""mIoU, on masks and without them."""

import cv2
import numpy as np
import pytest

from planforge.datasets.labels.files import LabelFiles
from planforge.datasets.listing import Sample
from planforge.runtime.errors import InputError
from planforge.steps.accuracy import AccuracyStep
from planforge.tasks.evaluator import Comparison, TaskSetup
from planforge.tasks.segment import Segmentation
from planforge.tasks.settings import TaskSettings
from tests.datasets.helpers import fixed
from tests.support.models import Builder
from tests.support.projects import Folder


def stripes(*classes, size=(32, 32)):
    """Upright, and equally wide."""
    return cv2.resize(np.array([classes], np.uint8), size[::-1], interpolation=cv2.INTER_NEAREST)


def logits(picks, classes=3):
    return np.moveaxis(np.eye(classes, dtype=np.float32)[picks], -1, 0)[None] * 12 - 6


def scored(folder, reference, candidate, mask=None, classes=None, photo=None, **image):
    """One photo, for an input of 32 x 32."""
    sample = Sample("a.jpg", {"": "a.jpg"}, size=photo or (32, 32))
    labels = None
    if mask is not None:
        cv2.imwrite(file := str(folder / "a.png"), mask)
        labels = LabelFiles("masks", folder, {"a.jpg": file})
    task = TaskSettings(type="segment", classes=classes)
    evaluator = Segmentation(TaskSetup(task, [fixed((1, 3, 32, 32), **image)], [sample], labels))
    feed = {"images": np.zeros((1, 3, 32, 32), np.float32)}
    return evaluator, evaluator.read(Comparison(feed, {"y": reference}, {"y": candidate}, (sample,)))


FORMS = {
    "logits": lambda x: x,
    "channels last": lambda x: np.moveaxis(x, 1, -1),
    "probabilities": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "half precision": lambda x: x.astype(np.float16),
    "coarse": lambda x: x[..., ::4, ::4],
    "indices": lambda x: x.argmax(1),
    "coarse indices with a channel": lambda x: x.argmax(1)[:, None, ::2, ::2].astype(np.uint8),
    "indices as floats": lambda x: x.argmax(1).astype(np.float32),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_output_gives_the_same_miou(tmp_path, form):
    sides = (form(logits(stripes(*each))) for each in ((0, 0, 1, 2), (0, 1, 1, 2)))
    mask = stripes(0, 0, 1, 2, size=(24, 64))
    evaluator, records = scored(tmp_path, *sides, mask, ("road", "car", "sky"), photo=(48, 128))
    metric = evaluator.measured(records, explain=True)
    assert (metric.reference, metric.candidate) == (1, pytest.approx(2 / 3))
    assert [(each.name, each.candidate, each.support) for each in metric.by_class] == [
        ("road", 0.5, 768),
        ("car", 0.5, 384),
        ("sky", 1, 384),
    ]
    assert evaluator.estimated(records, explain=False).drop == pytest.approx(1 / 3, abs=1e-3)


def test_its_predictions_are_the_classes_that_the_candidate_finds(tmp_path):
    evaluator, (record,) = scored(
        tmp_path, logits(stripes(0, 1)), logits(stripes(0, 2)), classes=("a", "b", "c")
    )
    assert list(map(str, evaluator.predictions(record))) == ["a", "c"]


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: x[:, 0], lambda x: 1 / (1 + np.exp(-x[:, 0, ..., None])), lambda x: x > 0],
    ids=["logits", "no channel", "sigmoid", "booleans"],
)
def test_one_channel_scores_the_object(tmp_path, form):
    sides = (form(logits(stripes(*each), 2)[:, 1:]) for each in ((0, 0, 1, 1), (0, 0, 0, 1)))
    evaluator, records = scored(tmp_path, *sides, stripes(0, 255), classes=("person",))
    by_class = evaluator.measured(records, explain=True).by_class
    assert [(each.name, each.reference, each.candidate) for each in by_class] == [
        ("background", 1, pytest.approx(2 / 3)),
        ("person", 1, 0.5),
    ]


def test_ignored_pixels_and_absent_classes_do_not_count(tmp_path):
    sides = logits(stripes(0, 1, 1, 1)), logits(stripes(0, 1, 2, 0))
    evaluator, records = scored(tmp_path, *sides, stripes(0, 1, 1, 255))
    metric = evaluator.measured(records, explain=False)
    assert (metric.reference, metric.candidate) == (1, 0.75)


@pytest.mark.parametrize(
    ("resize", "seen", "truth"),
    [
        ("letterbox", (2, 0, 1, 2), (0, 1)),
        ("letterbox_top_left", (0, 1, 2, 2), (0, 1)),
        ("crop", (0, 0, 1, 1), (2, 0, 1, 2)),
    ],
)
def test_predictions_go_back_to_the_photo(tmp_path, resize, seen, truth):
    photo = (64, 128) if resize == "crop" else (128, 64)
    output = logits(stripes(*seen, size=(8, 8)))
    evaluator, records = scored(
        tmp_path, output, output, stripes(*truth, size=photo), photo=photo, resize=resize
    )
    assert evaluator.measured(records, explain=False).reference == 1
    assert records[0].expected[0, 1].tolist() == [4096 if resize != "crop" else 2048] * 2 + [0]


def test_a_coin_toss_that_falls_the_other_way_is_no_loss_but_a_confident_change_is(tmp_path):
    def drop(margin):
        sides = (np.float32([-8, each, -each, 8])[stripes(0, 1, 2, 3)][None] for each in (margin, -margin))
        evaluator, records = scored(tmp_path, *sides)
        assert evaluator.measured(records, False) is None
        return evaluator.estimated(records, False).drop, evaluator.distortion(records)

    assert drop(0.01) == pytest.approx((0, 0), abs=0.005)
    assert drop(8) == pytest.approx((2 / 3, 1 / 2), abs=0.01)


def test_classes_that_the_reference_never_finds_do_not_dilute_the_estimate(tmp_path):
    drops = []
    for classes in (2, 20):
        evaluator, records = scored(tmp_path, *(logits(stripes(0, each, 1, 1), classes) for each in (0, 1)))
        drops.append(evaluator.estimated(records, False).drop)
    assert drops[0] == pytest.approx(drops[1], abs=1e-3)


def test_a_candidate_of_nan_scores_badly(tmp_path):
    reference = logits(stripes(1, 2))
    evaluator, records = scored(tmp_path, reference, reference * np.nan, stripes(1, 2))
    assert evaluator.measured(records, True).drop == 1
    assert evaluator.distortion(records) > 0.3


@pytest.mark.parametrize(
    ("output", "classes", "message"),
    [
        (np.zeros((1, 10), np.float32), None, r"needs an output of \[N, C, H, W\].* has 'y' \[1, 10\]"),
        (np.zeros((1, 84, 8400), np.float32), None, "in the proportions of the 32 x 32 input"),
        (logits(stripes(0)), 5, "has 5 `classes`, but output 'y' scores 3"),
        (stripes(0)[None], None, "give their names or their number"),
        (stripes(7)[None], 5, "7 is not the index of one of the task's 5 `classes`"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(tmp_path, output, classes, message):
    with pytest.raises(InputError, match=message):
        scored(tmp_path, output, output, classes=classes)


def test_a_build_scores_the_photos_that_have_a_mask(tmp_path):
    net = Builder()
    brightest_channel = 10 * np.eye(3, dtype=np.float32)[..., None, None]
    net.op("Conv", net.input("images", [1, 3, 32, 32]), brightest_channel, out="scores")
    model = {
        "onnx": "net.onnx",
        "task": "segment",
        "inputs": {"images": {"image": {"color": "bgr", "resize": "letterbox"}}},
        "validation": {"dataset": "street"},
        "benchmark": {"seconds": 0.05},
        "variants": ["fp16"],
    }
    content = {
        "targets": {"here": {"runtime": "rtx"}},
        "datasets": {"street": {"path": "images", "labels": "masks"}},
        "models": {"net": model},
    }
    folder = Folder(tmp_path, content)
    folder.write_model(net.model(scores=[1, 3, 32, 32]))
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for index in range(3):
        mask = stripes(index, 1, 2, 0, size=(32, 64))
        cv2.imwrite(str(tmp_path / f"images/{index}.png"), np.eye(3, dtype=np.uint8)[mask] * 255)
        if index:
            cv2.imwrite(str(tmp_path / f"masks/{index}.png"), mask)

    (result,) = folder.build().values()
    facts = result.status.current[AccuracyStep].facts
    assert [facts["task"][key] for key in ("metric", "against", "value", "samples")] == [
        "miou",
        "labels",
        1,
        2,
    ]
    assert "mIoU leaves out 1 of 3 photos, for want of a mask: 0.png" in facts["notes"]

    cv2.imwrite(str(tmp_path / "masks/1.png"), stripes(9, size=(32, 64)))
    (result,) = folder.build().values()
    assert "holds 9, but the model's classes are 0 to 2" in str(result.failure)
