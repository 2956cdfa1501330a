"""Generated inputs for a model with no dataset. They can reveal a broken conversion, but not calibrate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planforge.datasets.images import preprocessor_for
from planforge.datasets.inputs import Input, require_holdable
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Shape
from planforge.runtime.samples import Feed

# An index beyond its table stops ONNX Runtime, and a table's size is not part of an input's type.
_SMALLEST_VOCABULARY = 16
_FAR, _SMALL = 16, 8192


def generate(inputs: Sequence[Input], count: int, seed: int = 0) -> list[Feed]:
    """`count` feeds: the second at the min shapes, the third at max, and the rest at opt.

    Where max is far above opt, the third has all dimensions but the batch at max, and the fourth has only
    the batch at max. Both at once would take gigabytes of activations.
    """
    random = np.random.default_rng(seed)
    corners = {1: (inputs, "min"), 2: (inputs, "max")}
    if any(math.prod(each.range.max) > max(_FAR * math.prod(each.range.opt), _SMALL) for each in inputs):
        corners[2] = _greatest_in(inputs, batch=False), "max"
        corners[3] = _greatest_in(inputs, batch=True), "max"
    return [_feed(*corners.get(index, (inputs, "opt")), random) for index in range(count)]


def _greatest_in(inputs: Sequence[Input], batch: bool) -> list[Input]:
    """The batch is the first input's first dimension, and any other that has the same range."""
    axes = [list(zip(each.range.min, each.range.opt, each.range.max, strict=True)) for each in inputs]
    greatest = (tuple(axis[2 if ([axis] == axes[0][:1]) == batch else 1] for axis in own) for own in axes)
    return [
        replace(each, range=replace(each.range, max=most))
        for each, most in zip(inputs, greatest, strict=True)
    ]


def _feed(inputs: Sequence[Input], end: str, random: np.random.Generator) -> Feed:
    feed = {}
    for target in inputs:
        shape: Shape = getattr(target.range, end)
        require_holdable(target.name, shape)
        if target.role == "given":
            given: Any = getattr(target.range.values, end, None) or target.value
            given = _size_of_picture(inputs, end, given) if isinstance(given, str) else given
            values = np.resize(given, shape)
        else:
            values = _values(target, shape, random)
        feed[target.name] = np.asarray(values, target.dtype)
    return feed


def _size_of_picture(inputs: Sequence[Input], end: str, order: str) -> Shape:
    picture = next((each for each in inputs if each.channel_axis and each.value is None), None)
    if picture is None:
        raise InputError(f"`value: {order}` needs another input that is a picture; give numbers instead")
    shape = getattr(picture.range, end)
    height, width = shape[-2:] if picture.channel_axis == -3 else shape[-3:-1]
    return (width, height) if order == "image_size" else (height, width)


def _values(target: Input, shape: Shape, random: np.random.Generator) -> NDArray[Any]:
    match target.role:
        case "mask":
            return _mask(shape)
        case "picture":
            pixels = random.integers(0, 256, shape, np.uint8)
            return preprocessor_for(target).normalisation.apply(pixels)
        case "floats":
            return random.standard_normal(shape, np.float32)
        case "positions" if shape:
            return np.broadcast_to(np.arange(shape[-1]), shape).copy()
        case "types" | "sizes" | "sample rate" as role:
            return np.full(shape, {"types": 0, "sizes": 1, "sample rate": 16000}[role])
        case "bytes":
            return random.integers(0, 256, shape, np.uint8).view(target.dtype)
    return random.integers(0, _SMALLEST_VOCABULARY if target.role == "tokens" else 2, shape)


def _mask(shape: Shape) -> NDArray[Any]:
    """Ones, and in every row but the first a tail of padding. No row is empty, which would give NaN."""
    mask = np.ones(shape, np.int8)
    if len(shape) > 1:
        mask[1:, ..., shape[-1] - shape[-1] // 4 :] = 0
    return mask
