"""The drop in mAP that labels would show, estimated without any.

Scored against the FP32 model's own boxes, a candidate is charged for every difference, although labels would
side with it about half of the time. So labels are drawn instead, as they would be if the FP32 model knew how
good it is: each box is an object with the probability of its score, and lies a little beside it. Both models
are scored on those labels.
"""

from collections.abc import Sequence

import numpy as np

from planforge.runtime.decoding.boxes import Detections
from planforge.tasks.detect.coco import Evaluation, Truth, drop_interval
from planforge.tasks.metric import TaskMetric

_PHOTOS = 1000
"""Labels are drawn again and again, until there are about this many photos' worth."""
_SURE_SPREAD, _UNSURE_SPREAD = 0.03, 0.12
"""How far an edge lies from its label's, as a share of the box's side, at a score of 1 and of 0."""
_LEAST_SCORE = 0.05


def expected_map(
    reference: Sequence[Detections], candidate: Sequence[Detections], title: str, explain: bool
) -> TaskMetric | None:
    """None if the reference has no box that could be an object."""
    draws, random = min(max(_PHOTOS // max(len(reference), 1), 1), 32), np.random.default_rng(0)
    truths = [_drawn(found, random) for _ in range(draws) for found in reference]
    if not any(len(truth.classes) for truth in truths):
        return None
    before, after = (Evaluation(truths, [*side] * draws) for side in (reference, candidate))
    interval = drop_interval(before, after, draws) if explain else None
    return TaskMetric(title, before.mean_ap, after.mean_ap, len(reference), "reference", interval)


def distortion(reference: Sequence[Detections], candidate: Sequence[Detections]) -> float:
    """The squared distance from each likely box to the nearest of its class, in score and in place."""
    total, weight = 0.0, 1e-9
    for found, others in zip(reference, candidate, strict=True):
        likely = found.above(_LEAST_SCORE)
        shifts = (others.boxes - likely.boxes[:, None]) / np.maximum(_sides(likely), 1)[:, None]
        distances = np.square(shifts).sum(axis=2) + np.square(others.scores - likely.scores[:, None])
        distances[others.classes != likely.classes[:, None]] = np.inf
        # A box that is gone counts as one whose score fell to 0.
        nearest = np.minimum(distances.min(axis=1, initial=np.inf), np.square(likely.scores))
        total, weight = total + float(nearest @ likely.scores), weight + float(likely.scores.sum())
    return total / weight


def _drawn(found: Detections, random: np.random.Generator) -> Truth:
    found = found.above(_LEAST_SCORE)
    objects = found.take(random.random(len(found)) < found.scores)
    spread = np.interp(objects.scores, (0, 1), (_UNSURE_SPREAD, _SURE_SPREAD))[:, None] * _sides(objects)
    return Truth(random.normal(objects.boxes, spread), objects.classes, np.zeros(len(objects), bool))


def _sides(found: Detections) -> np.ndarray:
    """[boxes, 4]: width, height, width, height."""
    return np.tile(np.maximum(found.boxes[:, 2:] - found.boxes[:, :2], 0), 2)
