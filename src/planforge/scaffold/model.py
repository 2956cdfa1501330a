"""The model that `init` looks at: its inputs' sizes, and the shapes of its outputs at those sizes."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.graph.io.files import load, read_signature
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.shapes import UnfitShapesError, fix_shapes
from planforge.graph.session import Session, SessionError
from planforge.project import guesses
from planforge.project.model import InputSettings, Shapes
from planforge.project.profiles import Extent, axis_names, model_inputs, resolve_profiles
from planforge.runtime.decoding.heads import Shape, Size
from planforge.scaffold.metadata import ExporterMetadata, Known


class ModelFile:
    def __init__(self, onnx: Path) -> None:
        self.onnx = onnx
        self.signature = read_signature(onnx)
        self.exported = ExporterMetadata(onnx, self.signature.metadata)
        self.pictures = [spec for spec in self.signature.inputs if guesses.is_picture(spec)]
        self.extents = self._fitting(guesses.guess_extents(self.signature) | self._exported_sides())

    @cached_property
    def session(self) -> Session:
        return Session(load(self.onnx))

    @property
    def values(self) -> dict[str, Known[str]]:
        """The `value` of each input that goes with the picture."""
        why = "by its name. image_size is [width, height], image_size_hw the reverse"
        values: dict[str, Known[str]] = {
            name: Known(size, why, assumed=True)
            for name, size in guesses.picture_sizes(self.signature).items()
        }
        if len(self.pictures) == 1 and any(spec.name == "pixel_mask" for spec in self.signature.inputs):
            values["pixel_mask"] = Known("1", "by its name, every pixel counts", assumed=True)
        return values

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        values = {name: InputSettings(value=known.value) for name, known in self.values.items()}
        shapes = Shapes(profiles=(self.extents,), inputs=values)
        return model_inputs(self.signature, shapes, resolve_profiles(self.signature, shapes))

    @property
    def picture(self) -> Input | None:
        """The input that takes a picture, if only one does."""
        names = [spec.name for spec in self.pictures]
        return next((each for each in self.inputs if [each.name] == names), None) if names else None

    def inputs_with(self, image: ImageSettings | None) -> tuple[Input, ...]:
        return tuple(replace(each, image=image) if each == self.picture else each for each in self.inputs)

    @property
    def size(self) -> Known[Size] | None:
        if not (picture := self.picture):
            return None
        size, stated = picture.picture_size(picture.range.opt), self.exported.size
        if all(isinstance(self.pictures[0].shape[axis], int) for axis in self._side_axes):
            return Known(size, "the input's shape")
        if stated and stated.value == size:
            return stated
        return Known(size, "the input is dynamic, and nothing names a size", assumed=True)

    @cached_property
    def outputs(self) -> dict[str, Shape]:
        """Where the file leaves sizes open, a run on a blank picture shows them."""
        declared: dict[str, Shape] = {
            spec.name: [size if isinstance(size, int) and size > 0 else None for size in spec.shape]
            for spec in self.signature.outputs
        }
        if not self.picture or all(shape and all(shape[1:]) for shape in declared.values()):
            return declared
        with suppress(SessionError):
            found = self.session.run({each.name: np.ones(each.range.opt, each.dtype) for each in self.inputs})
            return {name: [size or None for size in np.shape(array)] for name, array in found.items()}
        return declared

    @property
    def _side_axes(self) -> tuple[int, int]:
        return (2, 3) if self.pictures[0].shape[1] in (1, 3) else (1, 2)

    def _exported_sides(self) -> dict[str, Extent]:
        if len(self.pictures) != 1 or not (size := self.exported.size):
            return {}
        return {
            axis_names(self.pictures[0], axis)[-1]: (side, side, side)
            for axis, side in zip(self._side_axes, size.value, strict=True)
            if not isinstance(self.pictures[0].shape[axis], int)
        }

    def _fitting(self, extents: dict[str, Extent]) -> dict[str, Extent]:
        """Pins a picture's side that can have only one size."""
        if not extents or not self.pictures:
            return extents
        try:
            fix_shapes(
                prepare(load(self.onnx)), resolve_profiles(self.signature, Shapes(profiles=(extents,)))
            )
        except UnfitShapesError as error:
            if not error.fitting:
                return extents
            for name, (spec, axis) in guesses.dynamic_axes(self.signature).items():
                size = error.fitting[spec.name][axis]
                if isinstance(size, int) and size not in extents[name]:
                    extents[name] = (size, size, size)
        return extents
