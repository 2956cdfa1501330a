"""A model's likely name and ranges of dynamic dimensions, for commands that run without a project file."""

import re
from pathlib import Path

from planforge.datasets.inputs import ImageSize
from planforge.graph.signature import Signature
from planforge.project.profiles import Extent, axis_names
from planforge.runtime.messages import TensorSpec

TOKEN_BATCH: Extent = (1, 1, 32)
SEQUENCE: Extent = (2, 128, 512)
_BATCH: Extent = (1, 1, 1)
_CHANNELS: Extent = (3, 3, 3)
_PIXELS: Extent = (128, 640, 1280)
_COUNT: Extent = (1, 512, 2048)


def name_for(onnx: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", onnx.stem).strip("_.-")[:64]
    return name if name and name != "datasets" else "model"


def is_picture(spec: TensorSpec) -> bool:
    return len(spec.shape) == 4 and (spec.shape[1] in (1, 3) or spec.shape[3] in (1, 3))


def takes_tokens(signature: Signature) -> bool:
    return bool(signature.inputs) and all(
        len(spec.shape) == 2 and spec.dtype in ("int32", "int64") for spec in signature.inputs
    )


def dynamic_axes(signature: Signature) -> dict[str, tuple[TensorSpec, int]]:
    """Each dynamic dimension by the name that `profiles` knows it by, with the first axis that has it."""
    axes: dict[str, tuple[TensorSpec, int]] = {}
    for spec in signature.inputs:
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, int):
                axes.setdefault(axis_names(spec, axis)[-1], (spec, axis))
    return axes


def is_batch(spec: TensorSpec, axis: int) -> bool:
    name = spec.shape[axis]
    counts_items = isinstance(name, str) and name.lower().startswith(("num", "n_", "seq", "len"))
    return axis == 0 and not counts_items


def guess_extents(signature: Signature) -> dict[str, Extent]:
    tokens = takes_tokens(signature)
    return {name: _guess(spec, axis, tokens) for name, (spec, axis) in dynamic_axes(signature).items()}


def _guess(spec: TensorSpec, axis: int, tokens: bool) -> Extent:
    if is_batch(spec, axis):
        return TOKEN_BATCH if tokens else _BATCH
    if len(spec.shape) == 4:
        return _CHANNELS if axis == 1 and not is_picture(spec) else _PIXELS
    return SEQUENCE if tokens else _COUNT


def picture_sizes(signature: Signature) -> dict[str, ImageSize]:
    """The inputs that seem to take the size of the model's only picture. SAM's has the height first."""
    if sum(map(is_picture, signature.inputs)) != 1:
        return {}
    return {
        spec.name: "image_size_hw" if re.search("im_s|hw", spec.name) else "image_size"
        for spec in signature.inputs
        if spec.shape[-1:] == (2,) and len(spec.shape) <= 2 and re.search("size|shape", spec.name.lower())
    }
