"""One picture's boxes, and the choice among them by confidence and non-maximum suppression (NMS)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Iterator

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_MOST_CANDIDATES = 30_000  # as in Ultralytics' NMS
_FIRST_BLOCK, _BLOCK = 24, 256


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
    with np.errstate(over="ignore", invalid="ignore"):
        x1, y1, x2, y2 = corners = ranked.boxes.T
        table = np.vstack([corners, (x2 - x1) * (y2 - y1)])
        for start, stop in _blocks(len(ranked)):
            block = np.arange(start, stop)
            if len(kept):
                block = np.delete(block, _overlaps(table, ranked.classes, kept, block, thresholds.iou)[1])
            better, worse = _overlaps(table, ranked.classes, block, block, thresholds.iou)
            alive = [True] * len(block)
            for row, column in zip(better.tolist(), worse.tolist()):
                if alive[row]:
                    alive[column] = False
            kept = np.concatenate([kept, block[np.array(alive, bool)]])
            if len(kept) >= thresholds.max_boxes:
                break
    return kept


def _blocks(count: int) -> Iterator[tuple[int, int]]:
    """The first is short: its few survivors drop most of the next before those are compared in pairs."""
    edges = [0, *range(_FIRST_BLOCK, count, _BLOCK), count]
    return zip(edges, edges[1:])


def _overlaps(
    table: NDArray[Any], classes: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any], iou: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The pairs in which the row's box is the better one, of the same class, and overlaps too much.

    `table` is [5, boxes]: the corners and the area. The pairs are in the order of their rows.
    """
    row, column = np.nonzero((classes[rows, None] == classes[columns]) & (rows[:, None] < columns))
    first, second = table.take(rows[row], axis=1), table.take(columns[column], axis=1)
    sides = np.maximum(np.minimum(first[2:4], second[2:4]) - np.maximum(first[:2], second[:2]), 0)
    shared = sides[0] * sides[1]
    too_much = shared > iou * (first[4] + second[4] - shared)
    return row[too_much], column[too_much]
