"""A model's input, as a dataset must fill it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from planforge.datasets.settings import ImageSettings
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Shape, ShapeRange

MAX_ELEMENTS = 2**31 - 1

ImageSize = Literal["image_size", "image_size_hw"]
"""The picture's own width and height, or height and width."""

Role = Literal[
    "given", "mask", "flags", "picture", "floats",
    "types", "positions", "sample rate", "sizes", "tokens", "bytes", "unknown",
]  # fmt: skip
_INTEGERS: dict[Role, str] = {
    "types": "type|segment",
    "positions": "position",
    "sample rate": "^(sr|fs)$|sampl.*rate",
    "sizes": "size|shape|len",
    "tokens": "ids|token|word",
}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    range: ShapeRange
    image: ImageSettings | None = None
    """None where the user wrote no `image` section: pictures then get the defaults."""
    value: ImageSize | tuple[float, ...] | None = None
    """Used when a sample has no array for it: numbers that are repeated to fill it, or the picture's size."""

    def accepts(self, shape: Shape) -> bool:
        return len(shape) == len(self.range.min) and all(
            least <= size <= most
            for size, least, most in zip(shape, self.range.min, self.range.max, strict=True)
        )

    @property
    def channel_axis(self) -> int | None:
        """Where a picture's channels go, counted from the end, or None if the shape is not a picture's."""
        if len(self.range.opt) not in (3, 4):
            return None
        return next((axis for axis in (-3, -1) if self.range.opt[axis] in (1, 3)), None)

    def picture_size(self, shape: Shape) -> tuple[int, int]:
        """The height and width of the pictures in an array for this input."""
        height, width = shape[-2:] if self.channel_axis == -3 else shape[-3:-1]
        return height, width

    def require_fitting_image(self) -> None:
        """For an input that takes pictures."""
        image, channels = self.image or ImageSettings(), self.range.opt[self.channel_axis or 0]
        for key, values in (("mean", image.mean), ("std", image.std)):
            if len(set(values)) > 1 and len(values) != channels:
                raise InputError(
                    f"{self} has {channels} channel(s), but its `{key}` has {len(values)} values; "
                    "give one value, or one per channel"
                )
        is_normalised = image.scale not in (1, 255) or set(image.mean) != {0} or set(image.std) != {1}
        if is_normalised and "float" not in self.dtype:
            raise InputError(
                f"{self} takes pixels as they are; remove `scale`, `mean` and `std` from its `image`"
            )

    @property
    def role(self) -> Role:
        """What it seems to hold, by its type, shape and name."""
        name, is_float = self.name.lower(), "float" in self.dtype
        is_picture = len(self.range.opt) == 4 and self.channel_axis is not None and self.dtype != "int8"
        if self.value is not None or self.range.values:
            return "given"
        if "mask" in name and not (is_float and is_picture):
            return "mask"
        if self.dtype == "bool":
            return "flags"
        if self.image is not None or is_picture:
            return "picture"
        if is_float:
            return "floats"
        unnamed: Role = "bytes" if self.dtype in ("uint8", "int8") else "unknown"
        return next((role for role, sign in _INTEGERS.items() if re.search(sign, name)), unnamed)

    @property
    def is_guessed(self) -> bool:
        """Whether generated values for this input may be meaningless to the model."""
        return self.role in ("sample rate", "sizes", "bytes", "unknown")

    def __str__(self) -> str:
        least, most = list(self.range.min), list(self.range.max)
        return f"input {self.name!r} ({self.dtype}, {least if least == most else f'{least} to {most}'})"


def picture_input(inputs: Sequence[Input], task: str) -> Input:
    """The input whose picture a task's outputs refer to: the first that takes one."""
    for each in inputs:
        if each.value is None and each.channel_axis is not None:
            return each
    raise InputError(
        f"the task {task} needs an input that takes pictures, as NCHW or NHWC with 1 or 3 channels, but the "
        f"model has {', '.join(map(str, inputs))}; correct `task`"
    )


def sizes_input(inputs: Sequence[Input]) -> str | None:
    """The input by which a head like D-FINE's scales its boxes: the first that takes no picture."""
    return next((each.name for each in inputs if each.channel_axis is None), None)


def text_inputs(inputs: Sequence[Input]) -> dict[Input, Role]:
    """What a tokenizer fills each input with. One whose name says nothing takes the ids, if no other does."""
    roles: dict[Input, Role] = {each: each.role for each in inputs if each.value is None}
    if "tokens" not in roles.values():
        roles |= dict.fromkeys([each for each in roles if roles[each] == "unknown"][:1], "tokens")
    for each, role in roles.items():
        if len(each.range.opt) != 2 or role not in ("tokens", "mask", "types", "positions"):
            raise InputError(
                f"sentences cannot fill {each}: they give inputs of [batch, sequence] with names like "
                "input_ids, attention_mask, token_type_ids and position_ids. Give it a `value`, or use "
                ".npz files"
            )
    if len(takers := [repr(each.name) for each in roles if roles[each] == "tokens"]) != 1:
        raise InputError(
            f"sentences need one input for their ids, but the model has {' and '.join(takers) or 'none'}; "
            "give any others a `value`, or use .npz files"
        )
    return roles


def require_holdable(name: str, shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"input {name!r} would have {math.prod(shape):,} elements at the shape {list(shape)}, above the "
            f"limit of {MAX_ELEMENTS:,}; give it a smaller shape, and cut the data into tiles"
        )
