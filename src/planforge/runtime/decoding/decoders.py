"""A decoder for each head in `heads.HEADS`. Each takes one picture's outputs and gives candidate boxes."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

import numpy as np

from planforge.runtime.decoding.boxes import Detections, Thresholds, select
from planforge.runtime.decoding.heads import HEADS, Fit, Size, grid_strides
from planforge.runtime.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

_LARGEST_OFFSET = 16
"""In cells. YOLOX's centres lie within a few of their own."""


def decode(fit: Fit, outputs: Mapping[str, Array], size: Size, thresholds: Thresholds) -> list[Detections]:
    """Each picture's boxes in the pixels of an input of `size`, best first.

    D-FINE scales its boxes by its input `orig_target_sizes`, which must hold that width and height.
    """
    decoder, nms = _DECODERS[fit.head], HEADS[fit.head].needs_nms
    batches = [np.asarray(outputs[name], np.float32) for name in fit.outputs]
    with np.errstate(over="ignore", invalid="ignore"):  # an engine that overflows just loses those boxes
        return [select(decoder(one, size, thresholds.confidence), thresholds, nms) for one in zip(*batches)]


def _corners(centred: Array) -> Array:
    centres, halves = centred[:, :2], np.maximum(centred[:, 2:4], 0) / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def _scaled_corners(fractions: Array, size: Size) -> Array:
    height, width = size
    return _corners(fractions) * np.array([width, height, width, height], np.float32)


def _each_class(boxes: Array, scores: Array, confidence: float) -> Detections:
    """A box counts once for every class that scores above the confidence, as in the heads' own validation."""
    rows, classes = np.divmod(np.flatnonzero(scores > confidence), scores.shape[1])
    return Detections.of(boxes[rows], scores[rows, classes], classes)


def _yolov5(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    rows = outputs[0][outputs[0][:, 4] > confidence]
    return _each_class(_corners(rows), rows[:, 5:] * rows[:, 4:5], confidence)


def _yolov8(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    rows = outputs[0].T[(outputs[0][4:] > confidence).any(axis=0)]
    return _each_class(_corners(rows), rows[:, 4:], confidence)


def _yolox(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    grid = cell_grid(len(outputs[0]), size)
    if _LARGEST_OFFSET < np.median(outputs[0][:, :2]) < np.inf:
        raise InputError(
            "head yolox reads offsets on a grid, but these boxes are in pixels; set `head: yolov5`"
        )
    likely = outputs[0][:, 4] > confidence
    rows, cells, strides = outputs[0][likely], grid[likely, :2], grid[likely, 2:]
    centred = np.concatenate([rows[:, :2] + cells, np.exp(rows[:, 2:4])], axis=1) * strides
    return _each_class(_corners(centred), rows[:, 5:] * rows[:, 4:5], confidence)


@lru_cache(maxsize=8)
def cell_grid(cells: int, size: Size) -> Array:
    """The column, row and stride of each cell."""
    height, width = size
    strides = grid_strides(cells, size)
    if strides is None:
        raise InputError(
            f"head yolox needs a row for each cell of the grids over {width} x {height} pixels, but no usual "
            f"strides give {cells}; check `head`, or name a `decode` function"
        )
    grid = [(x, y, s) for s in strides for y in range(-(-height // s)) for x in range(-(-width // s))]
    return np.array(grid, np.float32)


def _yolov10(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    rows = outputs[0]
    return Detections.of(rows[:, :4], rows[:, 4], rows[:, 5].round())


def _rtdetr(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    rows = outputs[0]
    return Detections.of(_scaled_corners(rows, size), rows[:, 4], rows[:, 5].round())


def _rtdetr_scores(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    scores = outputs[0][:, 4:]
    return Detections.of(_scaled_corners(outputs[0], size), scores.max(axis=1), scores.argmax(axis=1))


def _dfine(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    return Detections.of(*outputs)


def _rfdetr(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    logits, boxes = outputs
    return _each_class(_scaled_corners(boxes, size), 1 / (1 + np.exp(-logits)), confidence)


def _detr(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    logits, boxes = outputs
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores = odds[:, :-1] / odds.sum(axis=1, keepdims=True)  # the last class is "no object"
    return Detections.of(_scaled_corners(boxes, size), scores.max(axis=1), scores.argmax(axis=1))


def _efficient_nms(outputs: Sequence[Array], size: Size, confidence: float) -> Detections:
    boxes, scores, classes, count = outputs
    return Detections.of(boxes, scores, classes).take(np.arange(len(scores)) < count.item())


_DECODERS: dict[str, Callable[[Sequence[Array], Size, float], Detections]] = {
    "yolov5": _yolov5,
    "yolov8": _yolov8,
    "yolox": _yolox,
    "yolov10": _yolov10,
    "rtdetr": _rtdetr,
    "rtdetr_scores": _rtdetr_scores,
    "dfine": _dfine,
    "rfdetr": _rfdetr,
    "detr": _detr,
    "efficient_nms": _efficient_nms,
}
