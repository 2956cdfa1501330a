"""Choosing what reads a detector's outputs: a known head, or the user's function."""

from collections.abc import Mapping, Sequence

import numpy as np

from planforge.datasets.inputs import Input, sizes_input
from planforge.functions.function import Function
from planforge.runtime.decoding.heads import Detector, Size, choose_head
from planforge.runtime.decoding.readers import ROWS, FunctionReader, HeadReader
from planforge.runtime.samples import Feed
from planforge.tasks.settings import TaskSettings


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


def _function_reader(function: Function, picture: Input) -> FunctionReader:
    loaded = function.load("outputs, size")

    def decode(outputs: Feed, size: Size) -> np.ndarray:
        return function.call(lambda: np.asarray(loaded(outputs, size), np.float32), ROWS)

    return FunctionReader(decode, str(function), picture.name)
