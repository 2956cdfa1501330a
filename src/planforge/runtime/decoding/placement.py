"""Where a resized photo lies in a model's input, and the way back for boxes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Tuple

import numpy as np

from planforge.runtime.decoding.boxes import Detections
from planforge.runtime.decoding.heads import Size

Resize = Literal["stretch", "letterbox", "letterbox_top_left", "crop"]
Window = Tuple[slice, slice]
"""Rows and columns."""


@dataclass(frozen=True)
class Placement:
    """`photo[source]` is stretched over `input[target]`. The rest of the input is padding."""

    source: Window
    target: Window

    def to_photo(self, detections: Detections) -> Detections:
        """Boxes in the input's pixels as boxes in the photo's, cut to the part that the model saw.

        A box with no area on the photo, such as one in the padding, is dropped: it could match nothing.
        """
        (source_start, source_stop), (target_start, target_stop) = map(_bounds, (self.source, self.target))
        zoom = (source_stop - source_start) / (target_stop - target_start)
        boxes = np.clip((detections.boxes - target_start) * zoom + source_start, source_start, source_stop)
        placed = replace(detections, boxes=boxes.astype(np.float32))
        return placed.take(np.flatnonzero(~np.any(placed.boxes[:, 2:] <= placed.boxes[:, :2], axis=1)))


def place(resize: Resize, photo: Size, size: Size, crop_fraction: float = 1.0) -> Placement:
    (rows, columns), (height, width) = photo, size
    source, target = (slice(0, rows), slice(0, columns)), (slice(0, height), slice(0, width))
    if resize == "crop":
        zoom = max(width / columns, height / rows) / crop_fraction
        source = _span(rows, height / zoom, True), _span(columns, width / zoom, True)
    elif resize != "stretch":
        zoom, centred = min(width / columns, height / rows), resize == "letterbox"
        target = _span(height, rows * zoom, centred), _span(width, columns * zoom, centred)
    return Placement(source, target)


def _span(whole: int, part: float, centred: bool) -> slice:
    length = min(max(round(part), 1), whole)
    start = (whole - length) // 2 if centred else 0
    return slice(start, start + length)


def _bounds(window: Window) -> tuple[np.ndarray, np.ndarray]:
    """A window's first and last corner, each as x, y, x, y."""
    rows, columns = window
    return np.array([columns.start, rows.start] * 2), np.array([columns.stop, rows.stop] * 2)
