"""What `image.in_engine` and `task.in_engine` ask for, and the shapes that the engine then has.

The planner imports this module, so it must import neither NumPy nor ONNX.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from planforge.graph.signature import Signature
from planforge.runtime.decoding.heads import DETECTIONS
from planforge.runtime.messages import Profile, Shape, ShapeRange, TensorSpec

Length = TypeVar("Length")

ADDED = "/in_engine"
"""What is added to a graph is named after the input or output that it serves, followed by this."""


def as_exported(tensor: str) -> str:
    """The model's name for a tensor. Only an input gets another, once the engine normalises it."""
    return tensor.partition(f"{ADDED}/")[0]


@dataclass(frozen=True)
class PixelInput:
    """The engine takes it as uint8 [N, H, W, C] in BGR, and the model as `gain * pixel + shift`."""

    name: str
    channels_first: bool
    rgb: bool
    gain: tuple[float, ...]
    """One for each of the model's channels, as is `shift`."""
    shift: tuple[float, ...]

    def shape(self, own: Sequence[Length]) -> tuple[Length, ...]:
        """The engine's, for one of the model's."""
        return (own[0], *own[2:], own[1]) if self.channels_first else tuple(own)


@dataclass(frozen=True)
class BoxOutput:
    """What it takes to decode a detector's outputs into `detections`."""

    picture: str
    size: tuple[int, int]
    sizes: str | None
    """The input that takes no picture, if there is one."""
    head: str | None
    classes: int | None
    max_boxes: int


@dataclass(frozen=True)
class Ends:
    pixels: tuple[PixelInput, ...] = ()
    boxes: BoxOutput | None = None

    def shapes(self, own: Mapping[str, Shape]) -> dict[str, Shape]:
        return {**own, **{each.name: each.shape(own[each.name]) for each in self.pixels}}

    def profiles(self, own: Sequence[Profile]) -> tuple[Profile, ...]:
        def turned(pixels: PixelInput, sizes: ShapeRange) -> ShapeRange:
            return ShapeRange.of(map(pixels.shape, (sizes.min, sizes.opt, sizes.max)))

        return tuple(
            profile | {each.name: turned(each, profile[each.name]) for each in self.pixels} for profile in own
        )

    def inputs(self, own: Sequence[TensorSpec]) -> list[TensorSpec]:
        by_name = {spec.name: spec for spec in own}
        for each in self.pixels:
            by_name[each.name] = TensorSpec(each.name, "uint8", each.shape(by_name[each.name].shape))
        return list(by_name.values())

    def outputs(self, own: Signature) -> Sequence[TensorSpec]:
        """As far as the model's file tells."""
        if not self.boxes:
            return own.outputs
        batch = next(spec.shape[:1] for spec in own.inputs if spec.name == self.boxes.picture)
        return [TensorSpec(DETECTIONS, "float32", (*batch, None, 6))]
