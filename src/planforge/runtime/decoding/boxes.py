"""One picture's boxes, and the choice among them by confidence and non-maximum suppression (NMS)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_MOST_CANDIDATES = 30_000  # as in Ultralytics' NMS
_BLOCK = 256


@dataclass(frozen=True)
class Thresholds:
    confidence: float = 0.25
    """Only boxes that score above this are kept."""
    iou: float = 0.6
    """NMS drops a box that overlaps a better one of its class by more than this."""
    max_boxes: int = 300


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: NDArray[np.float32]
    """[n, 4]: x1, y1, x2, y2."""
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]

    @classmethod
    def of(cls, boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike) -> Detections:
        return cls(
            np.asarray(boxes, np.float32).reshape(-1, 4),
            np.asarray(scores, np.float32),
            np.asarray(classes).astype(np.int64, copy=False),
        )

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, which: NDArray[Any]) -> Detections:
        return Detections(self.boxes[which], self.scores[which], self.classes[which])

    def above(self, confidence: float) -> Detections:
        return self.take(self.scores > confidence)


def select(candidates: Detections, thresholds: Thresholds, nms: bool) -> Detections:
    """The boxes that pass the thresholds, best first. Those with NaN or infinity in them never do."""
    scores = candidates.scores
    valid = np.flatnonzero((scores > thresholds.confidence) & (scores < np.inf))
    most = max(_MOST_CANDIDATES, thresholds.max_boxes)
    if len(valid) > most:
        valid = np.sort(valid[np.argpartition(-scores[valid], most)[:most]])
    valid = valid[np.isfinite(candidates.boxes[valid]).all(axis=1)]
    ranked = candidates.take(valid[np.argsort(-scores[valid], kind="stable")])
    kept = _survivors(ranked, thresholds) if nms and thresholds.iou < 1 else np.arange(len(ranked))
    return ranked.take(kept[: thresholds.max_boxes])


def _survivors(ranked: Detections, thresholds: Thresholds) -> NDArray[Any]:
    """Greedy NMS within each class.

    A box's fate depends only on better ones, so this goes down the ranking in blocks and stops once it has
    enough. At a low confidence that leaves most of the candidates untouched.
    """
    kept: NDArray[Any] = np.empty(0, np.intp)
    for start in range(0, len(ranked), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(ranked)))
        if len(kept):
            block = block[~_suppresses(ranked, kept, block, thresholds.iou).any(axis=0)]
        suppresses = _suppresses(ranked, block, block, thresholds.iou)
        alive = np.ones(len(block), bool)
        for row in np.flatnonzero(suppresses.any(axis=1)):
            if alive[row]:
                alive[suppresses[row]] = False
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= thresholds.max_boxes:
            break
    return kept


def _suppresses(ranked: Detections, rows: NDArray[Any], columns: NDArray[Any], iou: float) -> NDArray[Any]:
    """For each pair, whether the row's box is the better one, of the same class, and overlaps too much."""
    pairs: NDArray[Any] = (ranked.classes[rows, None] == ranked.classes[columns]) & (rows[:, None] < columns)
    row, column = np.nonzero(pairs)
    corners = ranked.boxes.T
    first, second = corners.take(rows[row], axis=1), corners.take(columns[column], axis=1)
    with np.errstate(over="ignore", invalid="ignore"):
        sides = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
        shared = sides[0] * sides[1]
        areas = (first[2:] - first[:2]).prod(axis=0) + (second[2:] - second[:2]).prod(axis=0)
        pairs[row, column] = shared > iou * (areas - shared)
    return pairs
