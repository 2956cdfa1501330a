"""COCO's mAP50-95, how sure a drop in it is, and the boxes and photos behind that drop.

hotcoco matches boxes to labels once. Precision is summed here, because a bootstrap needs it for many
weightings of the photos. Sequences hold one item for each photo, all in the same order and the same pixels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import hotcoco
import numpy as np
from numpy.typing import NDArray

from planforge.datasets.labels.boxes import Box
from planforge.runtime.decoding.boxes import Detections
from planforge.runtime.errors import InputError
from planforge.tasks.evaluator import bootstrap
from planforge.tasks.metric import LostBoxes

MAP_CONFIDENCE = 0.001
"""The score from which boxes are decoded for mAP."""

_IOUS = np.linspace(0.5, 0.95, 10).tolist()
_RECALLS = np.linspace(0, 1, 101)
_MOST_PER_CLASS = 100  # COCO's limit in each photo
_PHOTOS_AT_ONCE = 250

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Truth:
    """The objects in one photo."""

    boxes: NDArray[np.float64]
    """[n, 4]: x1, y1, x2, y2."""
    classes: NDArray[np.int64]
    crowd: NDArray[np.bool_]

    @classmethod
    def from_labels(cls, boxes: Sequence[Box]) -> Self:
        rows = np.array([(b.x1, b.y1, b.x2, b.y2, b.class_id, b.crowd) for b in boxes], float).reshape(-1, 6)
        return cls(rows[:, :4], rows[:, 4].astype(np.int64), rows[:, 5].astype(bool))

    @classmethod
    def from_detections(cls, detections: Detections, confidence: float) -> Self:
        found = detections.above(confidence)
        return cls(found.boxes.astype(float), found.classes, np.zeros(len(found), bool))


@dataclass(frozen=True, eq=False)
class _ClassMatches:
    """One class's boxes over all photos, best first."""

    objects: Array
    """How many each photo has."""
    photos: Array
    hits: Array
    """[boxes, IoU thresholds], like `ignored`, which marks boxes on a crowd."""
    ignored: Array

    def average_precision(self, weights: Array) -> Array:
        """For each column of `weights`, which says how often each photo counts. NaN with no objects."""
        objects = self.objects @ weights
        total = np.zeros(len(objects))
        # Precision matters only at hits, so each run of false boxes is summed once for all thresholds.
        rows = np.flatnonzero((self.hits | self.ignored).any(axis=1))
        if len(rows):
            counted = weights[self.photos[: rows[-1] + 1]]
            seen = np.add.reduceat(counted, np.r_[0, rows[:-1] + 1], dtype=np.int32).cumsum(axis=0)
            counted = counted[rows]
            for hit, ignored in zip(self.hits[rows].T, self.ignored[rows].T, strict=True):
                skipped = np.vstack([np.zeros_like(objects), counted[ignored]]).cumsum(axis=0)
                found = counted[hit].cumsum(axis=0)
                precision = found / np.maximum(seen[hit] - skipped[ignored.cumsum()[hit]], 1)
                best = np.maximum.accumulate(precision[::-1])[::-1]
                reached = np.searchsorted(_RECALLS, found / np.maximum(objects, 1), side="right")
                total += (best * np.diff(reached, axis=0, prepend=0)).sum(axis=0)
        return np.where(objects > 0, total / (len(_IOUS) * len(_RECALLS)), np.nan)


class Evaluation:
    """One model's detections, matched to the labels."""

    def __init__(self, truths: Sequence[Truth], detections: Sequence[Detections]) -> None:
        self.photos = len(truths)
        if all(truth.crowd.all() for truth in truths):
            raise InputError("no photo has an object, so there is no mAP; add some that do")
        self._classes = dict(_by_class(truths, [_best_of_each_class(found) for found in detections]))
        once = np.ones((self.photos, 1), np.uint8)
        self.by_class = {key: float(one.average_precision(once)[0]) for key, one in self._classes.items()}
        """AP50-95 of each class that has objects."""
        self.mean_ap = float(np.mean(list(self.by_class.values())))

    def resampled(self, weights: Array) -> Array:
        """The mAP for each column of [photos, resamples] counts. NaN where no object is left."""
        table = np.ma.masked_invalid([one.average_precision(weights) for one in self._classes.values()])
        return np.asarray(table.mean(axis=0).filled(np.nan))


def drop_interval(reference: Evaluation, candidate: Evaluation) -> tuple[float, float]:
    """Of the reference's mAP less the candidate's."""
    return bootstrap(
        reference.photos, lambda counts: reference.resampled(counts) - candidate.resampled(counts)
    )


def lost_boxes(
    reference: Sequence[Detections], candidate: Sequence[Detections], confidence: float
) -> LostBoxes:
    """The reference's boxes above `confidence` that no such box of the candidate matches, at IoU 0.5."""
    truths = [Truth.from_detections(found, confidence) for found in reference]
    missed, _ = _mistakes(truths, candidate, confidence)
    return LostBoxes(int(missed.sum()), sum(len(truth.classes) for truth in truths))


@dataclass(frozen=True)
class WorsePhoto:
    index: int
    missed: int
    """How many more objects the candidate misses than the reference does."""
    false: int
    """How many more false boxes it gives."""


def worst_photos(
    truths: Sequence[Truth],
    reference: Sequence[Detections],
    candidate: Sequence[Detections],
    confidence: float,
) -> list[WorsePhoto]:
    """The photos on which the candidate makes more mistakes above `confidence`, the worst first."""
    missed, false = _mistakes(truths, candidate, confidence) - _mistakes(truths, reference, confidence)
    worse = [
        WorsePhoto(int(at), int(missed[at]), int(false[at])) for at in np.flatnonzero(missed + false > 0)
    ]
    return sorted(worse, key=lambda photo: (-photo.missed - photo.false, -photo.missed))


def _mistakes(truths: Sequence[Truth], detections: Sequence[Detections], confidence: float) -> Array:
    """[2, photos]: missed objects and false boxes, at IoU 0.5."""
    confident = [found.above(confidence) for found in detections]
    hits, ignored = _match(truths, confident, [0.5])
    photos, objects = _photo_of_each(confident), np.array([(~truth.crowd).sum() for truth in truths], int)
    found, false = (
        np.bincount(photos[rows[:, 0]], minlength=len(truths)) for rows in (hits, ~hits & ~ignored)
    )
    return np.stack([objects - found, false])


def _best_of_each_class(found: Detections) -> Detections:
    order = np.lexsort((-found.scores, found.classes))
    classes = found.classes[order]
    return found.take(order[np.arange(len(order)) - np.searchsorted(classes, classes) < _MOST_PER_CLASS])


def _by_class(
    truths: Sequence[Truth], detections: Sequence[Detections]
) -> Iterator[tuple[int, _ClassMatches]]:
    hits, ignored = _match(truths, detections, _IOUS)
    photos = _photo_of_each(detections)
    classes = np.concatenate([found.classes for found in detections])
    scores = np.concatenate([found.scores for found in detections])
    real = ~np.concatenate([truth.crowd for truth in truths])
    object_photos = _photo_of_each(truths)[real]
    object_classes = np.concatenate([truth.classes for truth in truths])[real]
    for key in np.unique(object_classes):
        rows = np.flatnonzero(classes == key)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        objects = np.bincount(object_photos[object_classes == key], minlength=len(truths))
        yield int(key), _ClassMatches(objects, photos[rows], hits[rows], ignored[rows])


def _photo_of_each(photos: Sequence[Truth | Detections]) -> Array:
    return np.repeat(np.arange(len(photos)), [len(photo.classes) for photo in photos])


def _match(
    truths: Sequence[Truth], detections: Sequence[Detections], ious: list[float]
) -> tuple[Array, Array]:
    """For every box and IoU threshold: whether it found an object, and whether it lies on a crowd."""
    # A box of a class that its photo lacks is false at any threshold. Most are, and they skip the evaluator.
    possible = [
        np.isin(found.classes, truth.classes) for truth, found in zip(truths, detections, strict=True)
    ]
    starts = np.cumsum([0, *map(len, detections)])
    hits, ignored = np.zeros((2, starts[-1], len(ious)), bool)
    for first in range(0, len(truths), _PHOTOS_AT_ONCE):
        part = slice(first, first + _PHOTOS_AT_ONCE)
        rows = starts[first] + np.flatnonzero(np.concatenate(possible[part]))
        if len(rows):
            boxes = [found.take(which) for found, which in zip(detections[part], possible[part], strict=True)]
            for cell in _evaluated(truths[part], boxes, ious):
                at = rows[np.array(cell["dtIds"]) - 1]
                hits[at], ignored[at] = np.transpose(cell["dtMatches"]) > 0, np.transpose(cell["dtIgnore"])
    return hits & ~ignored, ignored


def _evaluated(
    truths: Sequence[Truth], detections: Sequence[Detections], ious: list[float]
) -> list[dict[str, Any]]:
    """COCO's record of each class in each photo. Its ids number the boxes from 1."""
    known, classes = np.unique(np.concatenate([truth.classes for truth in truths]), return_inverse=True)
    labels = hotcoco.COCO.from_arrays(
        [{"id": photo, "width": 0, "height": 0} for photo in range(len(truths))],
        [{"id": index, "name": str(index)} for index in range(len(known))],
        _photo_of_each(truths),
        classes,
        _with_sizes(truths),
        ids=np.arange(len(classes)) + 1,
        iscrowd=np.concatenate([truth.crowd for truth in truths]),
    )
    scores = np.concatenate([found.scores for found in detections])
    found_classes = np.searchsorted(known, np.concatenate([found.classes for found in detections]))
    results = np.column_stack([_photo_of_each(detections), _with_sizes(detections), scores, found_classes])
    evaluator = hotcoco.COCOeval(labels, labels.load_res(results), "bbox")
    evaluator.params.iou_thrs = ious
    evaluator.params.max_dets = [max(map(len, detections))]
    evaluator.params.area_rng, evaluator.params.area_rng_lbl = [[0, 1e10]], ["all"]
    evaluator.evaluate()
    return [cell for cell in evaluator.eval_imgs if cell and cell["dtIds"]]


def _with_sizes(photos: Sequence[Truth | Detections]) -> Array:
    """All boxes as x, y, width, height."""
    boxes = np.concatenate([photo.boxes for photo in photos], dtype=float)
    return np.hstack([boxes[:, :2], np.maximum(boxes[:, 2:] - boxes[:, :2], 0)])
