"""From one call's outputs to each picture's boxes: by a known head, the engine itself or a function."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, Union

import numpy as np

from planforge.runtime.decoding.boxes import Detections, Thresholds, select
from planforge.runtime.decoding.decoders import decode
from planforge.runtime.decoding.heads import DETECTIONS, HEADS, Fit, Size
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed

ROWS = "an array [boxes, 6] of x1, y1, x2, y2 in the input's pixels, score and class"


@dataclass(frozen=True)
class HeadReader:
    fit: Fit
    sizes: str | None
    """The model's input that is not a picture, if it has one."""

    def boxes(self, inputs: Feed, outputs: Feed, size: Size, thresholds: Thresholds) -> list[Detections]:
        found = decode(self.fit, outputs, size, thresholds)
        if self.fit.head != "dfine" or not self.sizes:
            return found
        # The graph has scaled its boxes to the width and height that its second input gave.
        zooms = np.tile(size[::-1] / inputs[self.sizes].reshape(-1, 2), 2).astype(np.float32)
        return [replace(each, boxes=each.boxes * zoom) for each, zoom in zip(found, zooms)]


@dataclass(frozen=True)
class DetectionsReader:
    """For an engine that has decoded the outputs of `head` itself."""

    head: str

    def boxes(self, inputs: Feed, outputs: Feed, size: Size, thresholds: Thresholds) -> list[Detections]:
        likely = (rows[rows[:, 4] > thresholds.confidence] for rows in outputs[DETECTIONS])
        return [select(_detections(rows), thresholds, HEADS[self.head].needs_nms) for rows in likely]


@dataclass(frozen=True)
class FunctionReader:
    decode: Callable[[Feed, Size], Any]
    title: str
    picture: str
    """The input that takes it."""
    is_exact: bool = False
    """Whether classes must be whole numbers. An engine's rounding may blur them."""

    def boxes(self, inputs: Feed, outputs: Feed, size: Size, thresholds: Thresholds) -> list[Detections]:
        pictures = inputs[self.picture]
        count = len(pictures) if pictures.ndim == 4 else 1
        parts = [slice(row, row + 1) for row in range(count)] if count > 1 else [...]
        each_picture = ({name: array[part].copy() for name, array in outputs.items()} for part in parts)
        return [select(self._candidates(one, size), thresholds, nms=True) for one in each_picture]

    def _candidates(self, outputs: Feed, size: Size) -> Detections:
        rows = np.asarray(self.decode(outputs, size), np.float32)
        if rows.shape != (0,) and (rows.ndim != 2 or rows.shape[1] != 6):
            raise InputError(f"{self.title} returned the shape {list(rows.shape)}. It must return {ROWS}.")
        rows = rows.reshape(-1, 6)
        classes = np.nan_to_num(rows[:, 5])
        if self.is_exact and (fractions := classes[abs(classes - classes.round()) > 0.01]).size:
            raise InputError(
                f"{self.title} returned the class {fractions[0]:.3g}, which is not a whole number. "
                f"Check the order of its columns: it must return {ROWS}."
            )
        return _detections(rows)


BoxReader = Union[HeadReader, DetectionsReader, FunctionReader]


def _detections(rows: np.ndarray) -> Detections:
    with np.errstate(invalid="ignore"):  # a row that overflowed is dropped later
        return Detections.of(rows[:, :4], rows[:, 4], rows[:, 5].round())
