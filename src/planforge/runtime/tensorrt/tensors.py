"""TensorRT's types and shapes in NumPy's terms."""

from __future__ import annotations

from typing import Any, Iterable

from planforge.runtime.messages import Shape, ShapeRange

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


def dtype_name(data_type: Any) -> str:
    """`tensorrt.nptype` will not do: in 8.5 it needs an alias that NumPy 1.24 removed."""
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
