"""Optimisation profiles: the project file's shapes, fitted to a model's inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from planforge.datasets.inputs import Input, require_holdable
from planforge.graph.signature import Signature
from planforge.project.model import (
    BenchmarkSettings,
    InputSettings,
    OverriddenShapes,
    Shapes,
    ShapeSettings,
    ValueRange,
)
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile, Shape, ShapeRange, TensorSpec
from planforge.settings import hint

Extent = tuple[int, int, int]
"""The min, opt and max of one dimension."""
Extents = Mapping[str, Extent]

_LONGEST_SHAPE_TENSOR = 64


def resolve_profiles(signature: Signature, shapes: Shapes) -> tuple[Profile, ...]:
    _require_known_names(signature, shapes)
    return tuple(
        {spec.name: _with_values(spec, shapes, _range(spec, shapes, extents)) for spec in signature.inputs}
        for extents in shapes.profiles or [{}]
    )


def model_inputs(signature: Signature, shapes: Shapes, profiles: Sequence[Profile]) -> tuple[Input, ...]:
    """The inputs as a dataset must fill them: opt from the first profile, min and max over all profiles."""

    def widest(name: str) -> ShapeRange:
        ranges = [profile[name] for profile in profiles]
        least = tuple(map(min, zip(*(each.min for each in ranges), strict=True)))
        most = tuple(map(max, zip(*(each.max for each in ranges), strict=True)))
        return replace(ranges[0], min=least, max=most)

    def described(spec: TensorSpec) -> Input:
        own = shapes.inputs.get(spec.name, InputSettings())
        value = own.value.opt if isinstance(own.value, ValueRange) else own.value
        return Input(spec.name, spec.dtype, widest(spec.name), own.image, value)

    return tuple(map(described, signature.inputs))


def benchmark_shapes(
    settings: BenchmarkSettings, profiles: Sequence[Profile]
) -> tuple[dict[str, Shape], ...]:
    best = [{name: each.opt for name, each in profile.items()} for profile in profiles]
    wanted = [_at_batch(size, profiles) for size in settings.batch_sizes]
    wanted += [best[0] | shapes for shapes in settings.shapes]
    for shapes in wanted:
        if not any(_fits(shapes, profile) for profile in profiles):
            raise InputError(
                f"the benchmark's shape {shapes} fits no profile; widen `profiles`, or change `benchmark`"
            )
    return tuple(wanted or best)


def _at_batch(size: int, profiles: Sequence[Profile]) -> dict[str, Shape]:
    # An input whose first dimension never varies, beside others where it does, has no batch dimension.
    firsts = {
        name: {shape[:1] for each in profiles for shape in (each[name].min, each[name].max)}
        for name in profiles[0]
    }
    free = {name for name, sizes in firsts.items() if len(sizes) > 1} or set(firsts)

    def batched(profile: Profile) -> dict[str, Shape]:
        return {name: (size, *each.opt[1:]) if name in free else each.opt for name, each in profile.items()}

    return next((batched(each) for each in profiles if _fits(batched(each), each)), batched(profiles[0]))


def _fits(shapes: Mapping[str, Shape], profile: Profile) -> bool:
    return all(
        name in profile and Input(name, "", profile[name]).accepts(shape) for name, shape in shapes.items()
    )


def axis_names(spec: TensorSpec, axis: int) -> list[str]:
    size = spec.shape[axis]
    return [f"{spec.name}[{axis}]", *([size] if isinstance(size, str) else [])]


def _require_known_names(signature: Signature, shapes: Shapes) -> None:
    inputs = [spec.name for spec in signature.inputs]
    for name in shapes.inputs.keys() - inputs:
        raise InputError(f"`inputs` names {name!r}, which the model does not have; {hint(name, inputs)}")
    axes = {name for spec in signature.inputs for i in range(len(spec.shape)) for name in axis_names(spec, i)}
    for name in {name for extents in shapes.profiles for name in extents} - axes:
        raise InputError(
            f"`profiles` names the dimension {name!r}, which no input has; {hint(name, sorted(axes))}"
        )


def _with_values(spec: TensorSpec, shapes: Shapes, sizes: ShapeRange) -> ShapeRange:
    """Adds `value` to the range of any input that may be a shape tensor. Only TensorRT knows which are."""
    require_holdable(spec.name, sizes.opt)
    value = shapes.inputs.get(spec.name, InputSettings()).value
    if value is None:
        return sizes
    count, given = math.prod(sizes.opt), 2 if isinstance(value, str) else len(value.opt)
    if given not in {math.prod(sizes.opt[axis:]) for axis in range(len(sizes.opt) + 1)}:
        raise InputError(
            f"input {spec.name!r} has the shape {_shown(spec)}, which a `value` of {given} numbers does not "
            "fill; give one number, one row or all"
        )
    if isinstance(value, str) or "float" in spec.dtype:
        return sizes
    ends = (value.min, value.opt, value.max)
    bits = int(spec.dtype.rpartition("int")[2]) if "int" in spec.dtype else 1
    least = -(2 ** (bits - 1)) if spec.dtype.startswith("int") else 0
    most = least + 2**bits - 1
    if not all(number.is_integer() and least <= number <= most for end in ends for number in end):
        raise InputError(
            f"input {spec.name!r} is {spec.dtype}; give its `value` in whole numbers from {least} to {most}"
        )
    if spec.dtype == "bool" or sizes.min != sizes.max or count > _LONGEST_SHAPE_TENSOR:
        return sizes
    return replace(sizes, values=ShapeRange.of(tuple(map(int, end)) * (count // given) for end in ends))


def _range(spec: TensorSpec, shapes: Shapes, extents: Extents) -> ShapeRange:
    settings = shapes.inputs.get(spec.name)
    given = _given(spec, settings.shape) if settings and settings.shape else None
    if given and not (isinstance(shapes, OverriddenShapes) and spec.name in shapes.inherited and spec.shape):
        return given
    sizes = [_extent(spec, axis, extents, given) for axis in range(len(spec.shape))]
    known = [size for size in sizes if size]
    if len(known) < len(sizes):
        unknown = [axis_names(spec, axis)[-1] for axis, size in enumerate(sizes) if not size]
        example = ", ".join(f"{_quoted(name)}: [MIN, OPT, MAX]" for name in unknown)
        raise InputError(
            f"input {spec.name!r} has the shape {_shown(spec)}, and the dynamic dimension "
            f"{', '.join(unknown)} has no range. Give the model `profiles: [{{{example}}}]`, "
            "or give the input a `shape`"
        )
    return ShapeRange.of(tuple(size[which] for size in known) for which in range(3))


def _extent(spec: TensorSpec, axis: int, extents: Extents, given: ShapeRange | None) -> Extent | None:
    size = spec.shape[axis]
    fixed = (size, size, size) if isinstance(size, int) else None
    if given:
        fixed = (given.min[axis], given.opt[axis], given.max[axis])
    return next((extents[name] for name in axis_names(spec, axis) if name in extents), fixed)


def _given(spec: TensorSpec, shape: ShapeSettings) -> ShapeRange:
    if spec.shape and len(shape.opt) != len(spec.shape):
        raise InputError(
            f"input {spec.name!r} has the shape {_shown(spec)}, but its `shape` has "
            f"{len(shape.opt)} dimensions; give all {len(spec.shape)}"
        )
    return ShapeRange(shape.min, shape.opt, shape.max)


def _shown(spec: TensorSpec) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in spec.shape) + "]"


def _quoted(name: str) -> str:
    return name if name.isidentifier() else repr(name)
