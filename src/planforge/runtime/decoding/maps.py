"""Which output of a segmentation model is its map, and in what layout.

Planning reads this module, so it imports no NumPy.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence, Tuple

from planforge.runtime.decoding.heads import Size
from planforge.runtime.errors import InputError

OutputTypes = Mapping[str, Tuple[Sequence[int], str]]
"""The shape and type of each."""


@dataclass(frozen=True)
class ClassMap:
    output: str
    channel_axis: int | None
    """Counted from the end. None if it has none."""
    classes: int
    holds_indices: bool
    """Rather than scores."""


def find_map(
    outputs: OutputTypes, size: Size, classes: int | None, batched: bool, input_axis: int | None
) -> ClassMap:
    """The first output that has the proportions of the input's `size`, and as many classes as are named.

    `input_axis` is that of the input's channels.
    """
    found = [
        (name, axis, shape[axis] if axis else 1, dtype)
        for name, (shape, dtype) in outputs.items()
        for axis in _channel_axes(shape[batched:], size, input_axis)
        if "float" in dtype or not axis or shape[axis] == 1
    ]
    if not found:
        shapes = ", ".join(f"{name!r} {list(shape)}" for name, (shape, _) in outputs.items())
        raise InputError(
            "the task segment needs an output of [N, C, H, W] or [N, H, W, C] scores, or of [N, H, W] class "
            f"indices, in the proportions of the {size[1]} x {size[0]} input, but the model has {shapes}; "
            "correct `task`"
        )
    for name, axis, channels, dtype in found:
        if channels > 1:
            if classes in (None, channels):
                return ClassMap(name, axis, channels, False)
        elif dtype == "bool":
            return ClassMap(name, axis, 2, True)
        elif "float" in dtype and (classes or 2) <= 2:
            return ClassMap(name, axis, 2, False)
        elif classes:
            return ClassMap(name, axis, max(classes, 2), True)
    name, _, channels, _ = found[0]
    if not classes:
        raise InputError(
            f"output {name!r} holds class indices, which do not show how many classes there are; give "
            "their names or their number, as in `task: {type: segment, classes: 21}`"
        )
    raise InputError(f"the task has {classes} `classes`, but output {name!r} scores {channels}; correct them")


def _channel_axes(own: Sequence[int], size: Size, input_axis: int | None) -> Iterator[int | None]:
    """Those that leave a height and width in proportion. The closest comes first, then the input's own."""
    layouts: dict[int | None, Sequence[int]] = {}
    if len(own) == 2:
        layouts = {None: own}
    elif len(own) == 3:
        layouts = {-3: own[1:], -1: own[:2]}
    skews = {axis: abs(h * size[1] - w * size[0]) for axis, (h, w) in layouts.items() if min(h, w) > 1}
    for axis in sorted(skews, key=lambda axis: (skews[axis], axis != input_axis)):
        if skews[axis] <= sum(size):  # strides round each side by up to a pixel
            yield axis
