"""Tensor types, shapes and optimisation profiles. The pipeline uses these too, so NumPy is not imported."""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping, Sequence

from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile, Shape, ShapeRange

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


def dtype_name(data_type: Any) -> str:
    """NumPy's name for a TensorRT type. In 8.5, `tensorrt.nptype` needs an alias that NumPy 1.24 removed."""
    return _DTYPES.get(data_type.name, str(data_type.name).lower())


def within(shape: Shape, allowed: ShapeRange) -> bool:
    return len(shape) == len(allowed.min) and all(
        least <= size <= most for least, size, most in zip(allowed.min, shape, allowed.max)
    )


def show_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def show_range(allowed: ShapeRange) -> str:
    return show_shape(
        least if least == most else f"{least}..{most}" for least, most in zip(allowed.min, allowed.max)
    )


def choose_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    """The index of the profile that admits these shapes and has the nearest opt shapes."""

    def distance(index: int) -> float:
        return sum(
            abs(math.log((size + 1) / (best + 1)))
            for name, shape in shapes.items()
            for size, best in zip(shape, profiles[index][name].opt)
        )

    holding = [
        index
        for index, profile in enumerate(profiles)
        if all(within(shape, profile[name]) for name, shape in shapes.items())
    ]
    if not holding:
        raise InputError(_out_of_range(profiles, shapes))
    return min(holding, key=distance)


def _out_of_range(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> str:
    for name, shape in shapes.items():
        if not any(within(shape, profile[name]) for profile in profiles):
            allowed = " or ".join(dict.fromkeys(show_range(profile[name]) for profile in profiles))
            return f"Input {name!r} has the shape {show_shape(shape)}, but the engine takes {allowed}."
    allowed = "; or ".join(", ".join(f"{name} {show_range(p[name])}" for name in shapes) for p in profiles)
    return f"No one profile holds {show_shapes(shapes)}. The engine takes {allowed}."


def show_shapes(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {show_shape(shape)}" for name, shape in shapes.items())


def complete_shapes(profiles: Sequence[Profile], given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """Fill in shapes for the inputs that `given` leaves out, in the engine's order.

    An engine does not record which dimensions must be equal, so those with the same axis and range are
    assumed to be. The others get their opt size.
    """
    if unknown := sorted(given.keys() - profiles[0].keys()):
        raise InputError(
            f"The engine has no input {', '.join(unknown)}. Its inputs are {', '.join(profiles[0])}."
        )
    shapes = {name: tuple(shape) for name, shape in given.items()}
    profile = profiles[choose_profile(profiles, shapes)]
    axes = {name: list(enumerate(zip(each.min, each.opt, each.max))) for name, each in profile.items()}
    sizes = {axis: size for name, shape in shapes.items() for axis, size in zip(axes[name], shape)}
    return {
        name: shapes.get(name, tuple(sizes.get(axis, best) for axis, best in zip(axes[name], allowed.opt)))
        for name, allowed in profile.items()
    }
