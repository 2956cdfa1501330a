"""Giving a model the input shapes of its profiles, and noticing where the graph has others baked in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product

import onnx_ir as ir

from planforge.graph.nodes import Dimension, constant, dimensions, show, static_shape
from planforge.graph.passes.fold import Folding, fold
from planforge.graph.passes.infer import ShapeError
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile, Shape

Shapes = dict[str, list[Dimension]]

_COMMON_SIZES = (48, 32, 64, 224)


class UnfitShapesError(InputError):
    def __init__(self, message: str, fitting: Mapping[str, Sequence[Dimension]] | None = None) -> None:
        super().__init__(message)
        self.fitting = fitting
        """Shapes that the model does accept, close to the requested ones, if any were found."""


def fix_shapes(model: ir.Model, profiles: Sequence[Profile]) -> ir.Model:
    """Copy and fold a model, with the profiles' constant dimensions fixed. No activation is removed."""
    shapes = _merged(model, profiles)
    traced: list[Shapes] = []
    for profile, end in product(profiles, ("min", "opt", "max")):
        corner: Shapes = {name: list(getattr(span, end)) for name, span in profile.items()}
        if corner not in traced and any(shape != shapes.get(name, shape) for name, shape in corner.items()):
            _with_shapes(model, corner, Folding.NOTHING)
            traced.append(corner)
    return _with_shapes(model, shapes, Folding.SHAPES)


def forget_shapes(model: ir.Model) -> None:
    """Erase the sizes of all tensors but the inputs and weights, in place. Their ranks stay."""
    inner = [value for graph in model.graph.subgraphs() for value in graph.inputs]
    for value in (*inner, *(value for node in model.graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([None] * value.shape.rank())


def _merged(model: ir.Model, profiles: Sequence[Profile]) -> Shapes:
    """Each input's shape: a number where all profiles agree on one, else a symbolic name."""
    shapes: Shapes = {}
    ranges_by_name: dict[str, list[tuple[int, int]]] = {}
    for value in model.graph.inputs:
        name, shape = value.name or "", dimensions(value) or []
        spans = [profile[name] for profile in profiles if name in profile]
        if wrong := [end for span in spans for end in (span.min, span.max) if len(end) != len(shape)]:
            raise InputError(
                f"Input {name!r} is {show(shape)}, but was given the shape {show(wrong[0])}. "
                f"Give it {len(shape)} dimensions."
            )
        for axis, size in enumerate(shape if spans else ()):
            ranges = [(span.min[axis], span.max[axis]) for span in spans]
            if len({end for ends in ranges for end in ends}) == 1:
                shape[axis] = ranges[0][0]
            # TensorRT takes dimensions of one name to be equal.
            elif not isinstance(size, str) or ranges_by_name.setdefault(size, ranges) != ranges:
                shape[axis] = f"{name}_{axis}"
        shapes[name] = shape
    return shapes


def _with_shapes(original: ir.Model, shapes: Shapes, folding: Folding) -> ir.Model:
    try:
        return _resized(original, shapes, folding)
    except ShapeError as error:
        problem = f"The model cannot take {_shown(shapes)}: {error.cause}."
    own = {value.name or "": dimensions(value) or [] for value in original.graph.inputs}
    for nearby in _nearby(shapes, own):
        with suppress(ShapeError):
            _resized(original, nearby, Folding.NOTHING)
            remedy = f"It does take {_shown(nearby)}; give it sizes like those."
            raise UnfitShapesError(f"{problem} {remedy}", nearby)
    raise UnfitShapesError(
        f"{problem} It was exported for {_shown(own)}. Use shapes that it was made for, "
        "or export it again with these."
    )


def _shown(shapes: Shapes) -> str:
    return ", ".join(f"{name} {show(shape)}" for name, shape in shapes.items())


def _nearby(shapes: Shapes, own: Shapes) -> Iterator[Shapes]:
    """Other image sizes to try: a side exported as dynamic often needs a multiple of 32, or one size."""
    sides = {
        (name, axis): size
        for name, shape in shapes.items()
        for axis, size in enumerate(shape if len(shape) == 4 else ())
        if axis and isinstance(size, int) and size > 4 and not isinstance(own[name][axis], int)
    }
    rounded = {side: max(round(size / 32), 1) * 32 for side, size in sides.items()}
    for changes in (rounded, *({side: size} for side in sides for size in _COMMON_SIZES)):
        if any(sides[side] != size for side, size in changes.items()):
            yield {
                name: [changes.get((name, axis), size) for axis, size in enumerate(shape)]
                for name, shape in shapes.items()
            }


def _resized(original: ir.Model, shapes: Shapes, folding: Folding) -> ir.Model:
    model = original.clone()
    changes = {
        value: list(zip(dimensions(value) or (), shapes[value.name], strict=True))
        for value in model.graph.inputs
        if value.name in shapes
    }
    pairs = [pair for axes in changes.values() for pair in axes]
    overridden = any(isinstance(old, int) and old != new for old, new in pairs)
    if overridden:
        forget_shapes(model)
    else:
        _rename_dimensions(model, {old: new for old, new in pairs if isinstance(old, str)})
    for value, axes in changes.items():
        value.shape = ir.Shape(new for _, new in axes)
    fold(model, folding)
    if overridden:
        _check_reshapes(original, model)
    return model


def _rename_dimensions(model: ir.Model, sizes: dict[Dimension, Dimension]) -> None:
    """Substitute sizes for symbolic names everywhere, since inference cannot update custom ops' outputs."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if (shape := dimensions(value)) is not None:
                value.shape = ir.Shape(sizes.get(size, size) for size in shape)


def _check_reshapes(original: ir.Model, resized: ir.Model) -> None:
    """Refuse a Reshape whose -1 absorbs a changed size on the wrong axis: it would scramble the data."""
    earlier = {node.name: node for node in original.graph if node.op_type == "Reshape"}
    for node in resized.graph:
        if node.op_type != "Reshape" or (old := earlier.get(node.name)) is None:
            continue
        target = constant(old.inputs[1])
        before, after, result = (static_shape(v) for v in (old.inputs[0], node.inputs[0], old.outputs[0]))
        if target is None or -1 not in target or not (before and after and result):
            continue
        changed = [axis for axis, (a, b) in enumerate(zip(before, after, strict=False)) if a != b]
        if not all(_follows(axis, before, target.tolist(), result) for axis in changed):
            raise ShapeError(node, f"it has the shape {show(target.tolist())} baked in")


def _follows(axis: int, before: Shape, target: list[int], result: Shape) -> bool:
    """Whether a change to one axis of a Reshape's input lands in the part of the output that holds it."""
    if axis < len(target) and target[axis] == 0:
        return True
    if axis == 0 and target[0] == before[0]:
        return False
    free = target.index(-1)
    start, end = math.prod(before[:axis]), math.prod(before[: axis + 1])
    free_start, free_end = math.prod(result[:free]), math.prod(result[: free + 1])
    inside = free_start <= start and end <= free_end
    return inside or (free_start < end and start < free_end)
