"""An input that takes pixels: the nodes that normalise them, and the pixels for a sample of the model's."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from planforge.graph.ends.spec import ADDED, PixelInput
from planforge.graph.ends.writer import FLOAT, NodeWriter, floats
from planforge.graph.nodes import dimensions, name_of
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed


def take_pixels(model: ir.Model, pixels: PixelInput) -> tuple[str, list[ir.Node]]:
    """Edit the model in place. Returns the name of the tensor that was its input, and the new arithmetic."""
    value = next(each for each in model.graph.inputs if each.name == pixels.name)
    dtype, readers = value.dtype or FLOAT, list(value.uses())
    value.type, value.shape = (
        ir.TensorType(ir.DataType.UINT8),
        ir.Shape(pixels.shape(dimensions(value) or ())),
    )
    writer = NodeWriter(model, pixels.name + ADDED, before=model.graph[0])
    result = writer.cast(value)  # TensorRT can do nothing else with UINT8
    if pixels.channels_first:
        result = writer.op("Transpose", result, perm=[0, 3, 1, 2])
    if pixels.rgb:
        result = writer.op("Gather", result, [2, 1, 0], axis=1 if pixels.channels_first else 3)
    moves = len(writer.nodes)
    per_channel = (1, -1, 1, 1) if pixels.channels_first else (1, 1, 1, -1)
    if set(pixels.gain) != {1}:
        result = writer.op("Mul", result, floats(pixels.gain, *per_channel))
    if any(pixels.shift):
        result = writer.op("Add", result, floats(pixels.shift, *per_channel))
    arithmetic = writer.nodes[moves:]
    result = writer.cast(result, dtype)
    for node, index in readers:
        node.replace_input_with(index, result)
    return name_of(result), arithmetic


def with_pixels(feed: Feed, inputs: Sequence[PixelInput]) -> Feed:
    """A feed of the model's as one of the engine's. Values that came from 8-bit pixels give those back."""
    return feed | {each.name: _pixels(feed[each.name], each) for each in inputs}


def _pixels(values: np.ndarray, pixels: PixelInput) -> np.ndarray:
    per_channel = (-1, 1, 1) if pixels.channels_first else (-1,)
    found = np.rint((values - floats(pixels.shift, *per_channel)) / floats(pixels.gain, *per_channel))
    if found.size and not 0 <= found.min() <= found.max() <= 255:
        raise InputError(
            f"with `in_engine`, input {pixels.name!r} takes pixels from 0 to 255, but by its `image` a "
            f"sample stands for {found.min():g} to {found.max():g}. Correct its `scale`, `mean` and `std`, "
            "or remove `in_engine`"
        )
    found = found.astype(np.uint8)
    found = found.transpose(0, 2, 3, 1) if pixels.channels_first else found
    return np.ascontiguousarray(found[..., ::-1] if pixels.rgb else found)
