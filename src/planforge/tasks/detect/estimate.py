"""The drop in mAP that labels would show, estimated without any.

Scoring a candidate against the FP32 model's own boxes charges it in full for every small move, although the
labels would favour about half of those moves. What is left after that cancelling grows with the square of the
moves. So a box's move is its squared distance, in score and in place, to the nearest box of its class on the
other side, and it weighs as much as its score. That box is looked for before NMS: which of two equally good
boxes survives is a coin toss that costs nothing.

The estimate is the greater of two costs. Noise moves every box a little, and costs a multiple of the typical
move: a geometric mean, since the slightest noise makes a few of DETR's boxes jump, to no harm. A fault that
spares most boxes shows only in the plain mean, where a loss that is matched by a new box counts in part.
The two factors are fitted to labelled drops, which benchmarks/estimate.py measures.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from planforge.runtime.decoding.boxes import Detections, Thresholds
from planforge.tasks.evaluator import bootstrap
from planforge.tasks.metric import TaskMetric

BEFORE_NMS = Thresholds(confidence=0.01, iou=1, max_boxes=3000)

_DROP_PER_MOVE, _SWAP_COST = 4, 1 / 3
LEAST_SCORE = 0.05
_TELLING_COST = 0.25**3  # of losing one box with a score of 0.25
# Moves below these count by their size, and those above by their logarithm.
_SLIGHT_MOVE, _LAYER_MOVE = 1e-5, 1e-3


class Moves(NamedTuple):
    """Sums over one photo's boxes, each weighted by its score."""

    weight: float
    whole: float
    """The cost of losing them all."""
    lost: float
    invented: float
    logarithms: float
    layer_logarithms: float

    @classmethod
    def of(cls, kept: Sequence[Detections], before_nms: Sequence[Detections]) -> Self:
        """Each pair is the reference's, then the candidate's."""
        scores, moves = _moves(kept[0], before_nms[1])
        sums = (
            scores.sum(),
            scores @ scores**2,
            scores @ moves,
            np.dot(*_moves(kept[1], before_nms[0])),
            scores @ np.log1p(moves / _SLIGHT_MOVE),
            scores @ np.log1p(moves / _LAYER_MOVE),
        )
        return cls(*map(float, sums))


def estimated_map(photos: Sequence[Moves], title: str, explain: bool) -> TaskMetric | None:
    """None if no photo has boxes that are likely enough for their loss to count."""
    if all(photo.whole < _TELLING_COST for photo in photos):
        return None
    sums = np.array(photos)

    def drops(counts: np.ndarray) -> np.ndarray:
        totals = sums.T @ counts
        _, whole, lost, invented, logarithms, _ = totals / np.maximum(totals[0], 1e-9)
        noise = _DROP_PER_MOVE * _SLIGHT_MOVE * np.expm1(logarithms)
        faults = abs(lost - invented) + _SWAP_COST * np.minimum(lost, invented)
        return np.asarray(np.minimum(np.maximum(noise, faults), whole))

    weight, whole = sums.sum(axis=0)[:2].tolist()
    drop, interval = float(drops(np.ones(len(sums)))), bootstrap(len(sums), drops) if explain else None
    return TaskMetric(title, whole / weight, whole / weight - drop, len(sums), "reference", interval)


def layer_distortion(photos: Sequence[Moves]) -> float:
    """A cost that adds up over layers, although some of them move only the boxes of one head."""
    total = Moves(*np.sum(photos, axis=0).tolist())
    weight = max(total.weight, 1e-9)
    noise = _DROP_PER_MOVE * _LAYER_MOVE * float(np.expm1(total.layer_logarithms / weight))
    return max(noise, abs(total.lost - total.invented) / weight)


def _moves(found: Detections, others: Detections) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the likely boxes, and how far each has moved."""
    likely = found.above(LEAST_SCORE)
    scores, sides = likely.scores.clip(max=1), np.maximum(likely.boxes[:, 2:] - likely.boxes[:, :2], 1)
    rows, columns = np.nonzero(likely.classes[:, None] == others.classes)
    shifts = (others.boxes[columns] - likely.boxes[rows]) / np.tile(sides, 2)[rows]
    distances = np.square(shifts).sum(axis=1) + np.square(others.scores[columns].clip(max=1) - scores[rows])
    nearest = np.square(scores)  # a box that is gone counts as one whose score fell to 0
    np.minimum.at(nearest, rows, distances)
    return scores, nearest
