"""A model's picture inputs from a command's flags."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from planforge.datasets.formats import PICTURES, format_of
from planforge.datasets.settings import DatasetSettings
from planforge.datasets.sources import read_source
from planforge.graph.signature import Signature
from planforge.oneshot.scratch import Section, given
from planforge.project.guesses import is_picture, picture_sizes
from planforge.runtime.errors import InputError
from planforge.runtime.messages import TensorSpec
from planforge.runtime.progress import Reporter


@dataclass(frozen=True)
class SampleFlags:
    path: Path | None = None
    count: int = DatasetSettings.model_fields["samples"].default
    method: str | None = None
    input_size: int | None = None
    """The side of a square picture."""
    image: Section = field(default_factory=dict)

    @property
    def datasets(self) -> Section:
        return given(samples=self.path and {"path": self.path, "samples": self.count})

    @property
    def calibration(self) -> Section:
        if self.method and not self.path:
            raise InputError("--method chooses ranges from samples. Name those with --images-dir.")
        return given(dataset=self.path and "samples", method=self.method)

    def inputs(self, signature: Signature, dynamic_size: int | None = None) -> dict[str, Section]:
        """`dynamic_size` is for sides that neither the model nor `input_size` fixes.

        None leaves them dynamic.
        """
        ranks = (3, 4) if self.image or self.input_size else (4,)
        size = self.input_size or dynamic_size
        pictures = {
            spec.name: given(shape=size and _picture_shape(spec, self.input_size, size), image=self.image)
            for spec in signature.inputs
            if len(spec.shape) in ranks
        }
        if not pictures and (self.image or self.input_size):
            raise InputError("No input of the model is a picture. Leave out its size and preprocessing.")
        return pictures

    def assumed_sizes(self, signature: Signature, reporter: Reporter, known: Section) -> dict[str, Section]:
        """For the inputs that seem to take a picture's size, unless they are `known`."""
        if self.path and any(format_of(name) is not PICTURES for name in read_source(self.path).files):
            return {}
        sizes = {name: size for name, size in picture_sizes(signature).items() if name not in known}
        for name, size in sizes.items():
            reporter.log("warning", f"input {name!r} has no value, so this assumes --value {name}={size}")
        return {name: {"value": size} for name, size in sizes.items()}


def _picture_shape(spec: TensorSpec, size: int | None, dynamic_size: int) -> list[int]:
    if len(spec.shape) == 3:
        return _picture_shape(replace(spec, shape=(1, *spec.shape)), size, dynamic_size)[1:]
    channels = 3 if is_picture(spec) and spec.shape[1] not in (1, 3) else 1
    shape = []
    for axis, own in enumerate(spec.shape):
        fixed = own if isinstance(own, int) else None
        shape.append(fixed or (3 if axis else 1) if axis in (0, channels) else size or fixed or dynamic_size)
    return shape
