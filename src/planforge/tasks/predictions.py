"""What an engine found in a sample, in a form that is kept and compared with another engine's."""

from collections.abc import Sequence
from typing import NamedTuple

_LEAST_IOU = 0.5


class Prediction(NamedTuple):
    label: str
    is_confident: bool = True
    """One that just misses its threshold is kept too, so that crossing the threshold is no change."""
    corners: tuple[int, ...] = ()
    """A box's x1, y1, x2, y2 in the photo's pixels."""

    def __str__(self) -> str:
        return f"{self.label} at {list(self.corners)}" if self.corners else self.label


NEAR_MISS = 0.8
"""The share of a threshold from which a prediction is kept."""


def unmatched(ours: Sequence[Prediction], theirs: Sequence[Prediction]) -> list[Prediction]:
    """Our confident predictions that they lack. Each of theirs stands for one of ours."""
    left, lacking = list(theirs), []
    for one in (each for each in ours if each.is_confident):
        overlaps = {other: _iou(one.corners, other.corners) for other in left if other.label == one.label}
        best = max(overlaps, key=overlaps.__getitem__, default=None)
        if best and overlaps[best] >= _LEAST_IOU:
            left.remove(best)
        else:
            lacking.append(one)
    return lacking


def _iou(a: Sequence[int], b: Sequence[int]) -> float:
    if a == b or not (a and b):
        return float(a == b)
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared and shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared)
