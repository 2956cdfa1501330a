"""The drop in mAP that labels would show, estimated without any.

Scoring a candidate against the FP32 model's own boxes charges it in full for every small move, although the
labels would favour about half of those moves. What is left after that cancelling grows with the square of the
moves. So each box is charged its squared distance to the nearest box of its class on the other side, in score
and in place, and weighs as much as its score. That nearest box is looked for before NMS: which of two equally
good boxes survives is a coin toss that costs nothing. benchmarks/estimate.py holds this against labels.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from planforge.runtime.decoding.boxes import Detections, Thresholds
from planforge.tasks.evaluator import bootstrap
from planforge.tasks.metric import TaskMetric

BEFORE_NMS = Thresholds(confidence=0.01, iou=1, max_boxes=3000)

_LEAST_SCORE = 0.05
_TELLING_COST = 0.25**3  # of losing one box with a score of 0.25


class Moves(NamedTuple):
    """Sums over one photo's boxes."""

    weight: float
    whole: float
    """The cost of losing them all."""
    lost: float
    invented: float

    @classmethod
    def of(cls, kept: Sequence[Detections], before_nms: Sequence[Detections]) -> Self:
        """Each pair is the reference's, then the candidate's."""
        scores = kept[0].above(_LEAST_SCORE).scores.clip(max=1)
        lost, invented = _cost(kept[0], before_nms[1]), _cost(kept[1], before_nms[0])
        return cls(float(scores.sum()), float((scores**3).sum()), lost, invented)


def estimated_map(photos: Sequence[Moves], title: str, explain: bool) -> TaskMetric | None:
    """None if no photo has boxes that are likely enough for their loss to count."""
    if all(photo.whole < _TELLING_COST for photo in photos):
        return None
    sums = np.array(photos)

    def drops(counts: np.ndarray) -> np.ndarray:
        weight, whole, lost, invented = sums.T @ counts
        return np.asarray(np.minimum(np.maximum(lost, invented), whole) / np.maximum(weight, 1e-9))

    weight, whole = sums.sum(axis=0)[:2].tolist()
    drop, interval = float(drops(np.ones(len(sums)))), bootstrap(len(sums), drops) if explain else None
    return TaskMetric(title, whole / weight, whole / weight - drop, len(sums), "reference", interval)


def _cost(found: Detections, others: Detections) -> float:
    likely = found.above(_LEAST_SCORE)
    scores, sides = likely.scores.clip(max=1), np.maximum(likely.boxes[:, 2:] - likely.boxes[:, :2], 1)
    rows, columns = np.nonzero(likely.classes[:, None] == others.classes)
    shifts = (others.boxes[columns] - likely.boxes[rows]) / np.tile(sides, 2)[rows]
    distances = np.square(shifts).sum(axis=1) + np.square(others.scores[columns].clip(max=1) - scores[rows])
    nearest = np.square(scores)  # a box that is gone counts as one whose score fell to 0
    np.minimum.at(nearest, rows, distances)
    return float(nearest @ scores)
