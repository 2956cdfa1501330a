"""From a feed's outputs to each picture's boxes, by a known head or by the user's function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from planforge.datasets.inputs import Input
from planforge.functions.function import Function
from planforge.runtime.decoding.boxes import Detections, Thresholds, select
from planforge.runtime.decoding.decoders import decode
from planforge.runtime.decoding.heads import Detector, Fit, Size, choose_head
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed
from planforge.tasks.settings import TaskSettings

_ROWS = "an array [boxes, 6] of x1, y1, x2, y2 in the input's pixels, score and class"


class HeadReader:
    def __init__(self, fit: Fit, inputs: Sequence[Input]) -> None:
        self.fit, self.outputs = fit, fit.outputs
        self._sizes = next((each for each in inputs if each.channel_axis is None), None)

    def boxes(
        self, inputs: Feed, outputs: Feed, size: Size, thresholds: Thresholds, is_reference: bool
    ) -> list[Detections]:
        found = decode(self.fit, outputs, size, thresholds)
        if self.fit.head != "dfine" or not self._sizes:
            return found
        # The graph has scaled its boxes to the width and height that its second input gave.
        zooms = np.tile(size[::-1] / inputs[self._sizes.name].reshape(-1, 2), 2).astype(np.float32)
        return [replace(each, boxes=each.boxes * zoom) for each, zoom in zip(found, zooms, strict=True)]


class FunctionReader:
    def __init__(self, function: Function, outputs: Sequence[str], picture: Input) -> None:
        self._function, self._decode = function, function.load("outputs, size")
        self._picture = picture
        self.fit, self.outputs = None, tuple(outputs)

    def boxes(
        self, inputs: Feed, outputs: Feed, size: Size, thresholds: Thresholds, is_reference: bool
    ) -> list[Detections]:
        pictures = inputs[self._picture.name]
        count = len(pictures) if pictures.ndim == 4 else 1
        parts = [slice(row, row + 1) for row in range(count)] if count > 1 else [...]
        each_picture = ({name: array[part].copy() for name, array in outputs.items()} for part in parts)
        return [
            select(self._candidates(one, size, is_reference), thresholds, nms=True) for one in each_picture
        ]

    def _candidates(self, outputs: Feed, size: Size, is_reference: bool) -> Detections:
        rows = self._function.call(lambda: np.asarray(self._decode(outputs, size), np.float32), _ROWS)
        if rows.shape != (0,) and (rows.ndim != 2 or rows.shape[1] != 6):
            raise InputError(
                f"{self._function} returned the shape {list(rows.shape)}. It must return {_ROWS}."
            )
        rows = rows.reshape(-1, 6)
        classes = np.nan_to_num(rows[:, 5])
        # An engine's rounding may blur a class index. That is for the metric to judge.
        if is_reference and (fractions := classes[abs(classes - classes.round()) > 0.01]).size:
            raise InputError(
                f"{self._function} returned the class {fractions[0]:.3g}, which is not a whole number. "
                f"Check the order of its columns: it must return {_ROWS}."
            )
        return Detections.of(rows[:, :4], rows[:, 4], classes.round())


def reader_for(
    settings: TaskSettings,
    inputs: Sequence[Input],
    picture: Input,
    outputs: Feed,
    size: Size,
    metadata: Mapping[str, str],
) -> HeadReader | FunctionReader:
    if settings.decode:
        return FunctionReader(settings.decode, list(outputs), picture)
    shapes = {name: array.shape for name, array in outputs.items()}
    fit = choose_head(Detector(shapes, size, settings.class_count, metadata), settings.head)
    return HeadReader(fit, inputs)
