"""Choosing what reads a detector's outputs: a known head, or the user's function."""

from collections.abc import Mapping, Sequence

import numpy as np

from planforge.datasets.inputs import Input, sizes_input
from planforge.functions.function import Function
from planforge.runtime.decoding.boxes import Thresholds
from planforge.runtime.decoding.heads import DETECTIONS, Detector, Size, choose_head
from planforge.runtime.decoding.readers import ROWS, FunctionReader, HeadReader
from planforge.runtime.samples import Feed
from planforge.tasks.settings import TaskSettings

_FLOORS = (1e-3, 1e-5, -np.inf)  # most pictures have enough boxes above the first, which is much quicker


def reader_for(
    settings: TaskSettings,
    inputs: Sequence[Input],
    picture: Input,
    outputs: Feed,
    size: Size,
    metadata: Mapping[str, str],
) -> HeadReader | FunctionReader:
    if settings.decode:
        return _function_reader(settings.decode, picture)
    shapes = {name: array.shape for name, array in outputs.items()}
    fit = choose_head(Detector(shapes, size, settings.class_count, metadata), settings.head)
    return HeadReader(fit, sizes_input(inputs))


def as_detections(reader: HeadReader, inputs: Feed, outputs: Feed, size: Size, count: int) -> Feed:
    """What an engine that keeps `count` boxes should make of these outputs."""
    for floor in _FLOORS:
        found = reader.boxes(inputs, outputs, size, Thresholds(floor, iou=1, max_boxes=count))
        if all(len(each) == count for each in found):
            break
    rows = np.zeros((len(found), count, 6), np.float32)
    for picture, each in zip(rows, found, strict=True):
        picture[: len(each)] = np.column_stack([each.boxes, each.scores, each.classes])
    return {DETECTIONS: rows}


def _function_reader(function: Function, picture: Input) -> FunctionReader:
    loaded = function.load("outputs, size")

    def decode(outputs: Feed, size: Size) -> object:
        return function.call(lambda: np.asarray(loaded(outputs, size), np.float32), ROWS)

    return FunctionReader(decode, str(function), picture.name)
