import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from planforge.datasets.labels.boxes import Box
from planforge.runtime.decoding.boxes import Detections
from planforge.runtime.errors import InputError
from planforge.tasks.detect.coco import Evaluation, Truth, WorsePhoto, drop_interval, lost_boxes, worst_photos

A, B, C = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)


def truth(*boxes):
    return Truth.from_labels([Box(0, *box) for box in boxes])


def found(*scored, label=0):
    return Detections.of([box for box, _ in scored], [score for _, score in scored], [label] * len(scored))


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        (found((A, 0.9), (B, 0.8)), 1),
        (found(), 0),
        (found((A, 0.9), (B, 0.8), label=7), 0),
        (found((A, 0.9)), 51 / 101),  # 51 of the 101 recall levels are at most a half
        (found((A, 0.9), (C, 0.8), (B, 0.7)), (51 + 50 * 2 / 3) / 101),
        (found(((0, 0, 10, 7.2), 0.9)), 51 / 101 / 2),  # an IoU of 0.72 passes 5 of the 10 thresholds
    ],
)
def test_map_of_one_photo(detections, expected):
    assert Evaluation([truth(A, B)], [detections]).mean_ap == pytest.approx(expected)


def test_crowds_count_neither_way_and_each_class_weighs_the_same():
    labels = Truth.from_labels(
        [Box(0, *A), Box(0, 15, 0, 35, 20, crowd=True), Box(5, *C), Box(6, *C, crowd=True)]
    )
    evaluation = Evaluation([labels], [found((B, 0.9), (A, 0.8))])
    assert (evaluation.by_class, evaluation.mean_ap) == ({0: 1, 5: 0}, 0.5)


def test_photos_without_objects_give_no_map():
    with pytest.raises(InputError, match="no photo has an object"):
        Evaluation([truth(), truth()], [found((A, 0.9)), found()])


def random_photos(count, decimals):
    random = np.random.default_rng(1)
    for photo in range(count):
        corners = random.uniform(0, 60, (random.integers(0, 5), 2))
        boxes = np.hstack([corners, corners + random.uniform(20, 50, corners.shape)])
        labels = Truth(boxes, random.choice([0, 1, 4], len(boxes)), random.random(len(boxes)) < 0.15)
        near = np.repeat(boxes, 3, axis=0) + random.normal(0, 2.5, (3 * len(boxes), 4))
        false = 400 if photo == 3 else 2  # past COCO's 100 of a class
        classes = np.r_[np.repeat(labels.classes, 3), random.choice([0, 1, 2], false)]
        scores = random.random(len(classes)).round(decimals)
        yield labels, Detections.of(np.vstack([near, [A] * false]), scores, classes)


def by_pycocotools(photos):
    def entry(photo, box, label):
        x1, y1, x2, y2 = map(float, box)
        bbox = [x1, y1, x2 - x1, y2 - y1]
        return {"image_id": photo, "category_id": int(label), "bbox": bbox, "area": bbox[2] * bbox[3]}

    objects, results = [], []
    for photo, (labels, detections) in enumerate(photos):
        for box, label, crowd in zip(labels.boxes, labels.classes, labels.crowd, strict=True):
            objects.append(entry(photo, box, label) | {"id": len(objects) + 1, "iscrowd": int(crowd)})
        for box, label, score in zip(detections.boxes, detections.classes, detections.scores, strict=True):
            results.append(entry(photo, box, label) | {"score": float(score)})
    coco = COCO()
    images, categories = ([{"id": key} for key in range(count)] for count in (len(photos), 5))
    coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": objects}
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][:, :, [0, 1, 4], 0, -1].mean(axis=(0, 1))


def test_ap_equals_pycocotools_with_crowds_and_tied_scores():
    photos = list(random_photos(260, decimals=2))
    by_class = Evaluation(*zip(*photos, strict=True)).by_class
    assert list(by_class.values()) == pytest.approx(by_pycocotools(photos), abs=1e-9)


def test_a_weight_counts_as_that_many_copies_of_the_photo():
    photos = list(random_photos(40, decimals=7))
    weights = np.random.default_rng(2).integers(0, 4, (40, 2), np.uint8)
    copies = [[photos[at] for at in np.repeat(range(40), column)] for column in weights.T]
    resampled = Evaluation(*zip(*photos, strict=True)).resampled(weights)
    assert resampled == pytest.approx([by_pycocotools(each).mean() for each in copies], abs=1e-9)


def test_the_interval_is_paired():
    evaluation = Evaluation(*zip(*random_photos(10, decimals=7), strict=True))
    assert drop_interval(evaluation, evaluation) == (0, 0)


def test_losing_20_of_100_photos_gives_the_binomial_interval():
    truths, hits = [truth(A)] * 100, [found((A, 0.9))] * 100
    interval = drop_interval(Evaluation(truths, hits), Evaluation(truths, hits[:80] + [found()] * 20))
    assert interval == pytest.approx((0.2 - 1.96 * 0.04, 0.2 + 1.96 * 0.04), abs=0.015)


def test_boxes_are_lost_to_a_low_score_another_class_or_a_merge():
    reference = [found((A, 0.9), (B, 0.9), (C, 0.1)), found((A, 0.9)), found((A, 0.9), ((0, 0, 10, 9), 0.8))]
    candidate = [found((A, 0.3), (B, 0.2)), found((A, 0.9), label=1), found((A, 0.9))]
    result = lost_boxes(reference, candidate, 0.25)
    assert (result.lost, result.confident, result.share) == (3, 5, 0.6)
    assert lost_boxes(reference, candidate, 0.95).share is None


def test_a_busy_photo_loses_nothing_to_cocos_limit():
    busy = [found(*[((20 * at, 0, 20 * at + 10, 10), 0.9) for at in range(150)])]
    assert lost_boxes(busy, busy, 0.25).share == 0


def test_the_worst_photos_are_those_with_the_most_new_mistakes():
    both = found((A, 0.9), (B, 0.9))
    reference = [both, both, found(), both, found()]
    candidate = [found((A, 0.9), (B, 0.9), (C, 0.9)), found((A, 0.1)), found(), both, both]
    assert worst_photos([truth(A, B)] * 5, reference, candidate, 0.25) == [
        WorsePhoto(1, 2, 0),
        WorsePhoto(0, 0, 1),
    ]
