"""Folding a model's preprocessing and decoding into its converted graph.

That is done last. So calibration, the search and the FP32 reference all see the model as it was exported,
and nothing that is added here can be quantized or cast.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from planforge.graph.ends.boxes import give_detections
from planforge.graph.ends.pixels import take_pixels
from planforge.graph.ends.spec import BoxOutput, Ends
from planforge.graph.nodes import dimensions, name_of, show
from planforge.graph.passes.shapes import fix_shapes
from planforge.precision.convert import Converted
from planforge.runtime.decoding.heads import Detector, Fit, Shape, choose_head
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile, ShapeRange


@dataclass(frozen=True)
class Decoding:
    """How a graph's outputs become `detections`."""

    boxes: BoxOutput
    fit: Fit
    shapes: dict[str, Shape]

    @classmethod
    def of(cls, model: ir.Model, boxes: BoxOutput, profile: Profile) -> "Decoding":
        # With a dynamic batch, inference may also lose the sizes that do not depend on it.
        best = {name: ShapeRange(each.opt, each.opt, each.opt) for name, each in profile.items()}
        shapes: dict[str, Shape] = {
            name_of(value): [size if isinstance(size, int) else None for size in dimensions(value) or ()]
            for value in fix_shapes(model, [best]).graph.outputs
        }
        fit = choose_head(Detector(shapes, boxes.size, boxes.classes, model.metadata_props), boxes.head)
        for name in fit.outputs:
            if not all(shapes[name][1:]):
                raise InputError(
                    f"`task.in_engine` needs outputs of a fixed size, but {name!r} is {show(shapes[name])}. "
                    "Export the model with a fixed number of rows, or remove `in_engine`"
                )
        return cls(boxes, fit, shapes)


def with_ends(converted: Converted, ends: Ends, decoding: Decoding | None) -> Converted:
    """Its model is edited in place."""
    model, ranges, exact = converted.model, dict(converted.ranges or {}), []
    for pixels in ends.pixels:
        normalised, arithmetic = take_pixels(model, pixels)
        exact += arithmetic
        if pixels.name in ranges:
            ranges[normalised] = ranges.pop(pixels.name)
    if decoding:
        for value in model.graph.outputs:  # with a range, TensorRT could now keep them in INT8
            ranges.pop(name_of(value), None)
        exact += give_detections(model, decoding.boxes, decoding.fit, decoding.shapes)
    typing = converted.typing
    if typing.flags:
        pins = (name_of(node) for node in exact if node.outputs[0].dtype == ir.DataType.FLOAT)
        typing = replace(typing, fp32_nodes=(*typing.fp32_nodes, *pins))
    return replace(converted, typing=typing, ranges=None if converted.ranges is None else ranges)
