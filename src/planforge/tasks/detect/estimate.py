"""The drop in mAP that labels would show, estimated without any.

Scoring a candidate against the FP32 model's own boxes charges it in full for every small move, although the
labels would favour about half of those moves: the drop comes out some fifteen times too large. What is left
after that cancelling grows with the square of the moves. So each box is charged its squared distance to the
nearest box of its class on the other side, in score and in place, and weighs as much as it is likely to be an
object. benchmarks/estimate.py holds this against labelled drops.
"""

from collections.abc import Sequence

import numpy as np

from planforge.runtime.decoding.boxes import Detections
from planforge.tasks.evaluator import bootstrap
from planforge.tasks.metric import TaskMetric

_LEAST_SCORE = 0.05
_TELLING_SCORE = 0.25


def estimated_map(
    reference: Sequence[Detections], candidate: Sequence[Detections], title: str, explain: bool
) -> TaskMetric | None:
    """None if the reference has no box that is likely enough for its loss to count."""
    if not any(len(found.above(_TELLING_SCORE)) for found in reference):
        return None
    sums = np.array([_sums(*photo) for photo in zip(reference, candidate, strict=True)])

    def drops(weights: np.ndarray) -> np.ndarray:
        weight, whole, lost, invented = sums.T @ weights
        return np.asarray(np.minimum(np.maximum(lost, invented), whole) / np.maximum(weight, 1e-9))

    weight, whole = sums.sum(axis=0)[:2].tolist()
    drop, interval = float(drops(np.ones(len(sums)))), bootstrap(len(sums), drops) if explain else None
    return TaskMetric(title, whole / weight, whole / weight - drop, len(sums), "reference", interval)


def _sums(reference: Detections, candidate: Detections) -> tuple[float, ...]:
    """The weight of a photo's boxes, the cost of losing them all, and the cost in each direction."""
    scores = reference.above(_LEAST_SCORE).scores.clip(max=1)
    return scores.sum(), (scores**3).sum(), _cost(reference, candidate), _cost(candidate, reference)


def _cost(found: Detections, others: Detections) -> float:
    likely = found.above(_LEAST_SCORE)
    scores, sides = likely.scores.clip(max=1), np.maximum(likely.boxes[:, 2:] - likely.boxes[:, :2], 1)
    shifts = (others.boxes - likely.boxes[:, None]) / np.tile(sides, 2)[:, None]
    distances = np.square(shifts).sum(axis=2) + np.square(others.scores.clip(max=1) - scores[:, None])
    distances[others.classes != likely.classes[:, None]] = np.inf
    # A box that is gone counts as one whose score fell to 0.
    return float(np.minimum(distances.min(axis=1, initial=np.inf), np.square(scores)) @ scores)
