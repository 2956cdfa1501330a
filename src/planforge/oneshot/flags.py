"""Turning a command's flags into a model's section of a project: its shapes, pictures and plugins."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from planforge.datasets.formats import PICTURES, format_of
from planforge.datasets.settings import DatasetSettings
from planforge.datasets.sources import read_source
from planforge.graph.signature import Signature
from planforge.oneshot.scratch import Section, given
from planforge.project.guesses import (
    dynamic_axes,
    guess_extents,
    is_batch,
    is_picture,
    picture_sizes,
    takes_tokens,
)
from planforge.project.profiles import Extent, axis_names
from planforge.runtime.errors import InputError
from planforge.runtime.messages import TensorSpec
from planforge.runtime.progress import Reporter
from planforge.sources.plugins import USUAL_FOLDERS, find_here


@dataclass(frozen=True)
class ShapeFlags:
    opt_batch: int | None = None
    max_batch: int | None = None
    opt_sequence: int | None = None
    max_sequence: int | None = None
    dimensions: dict[str, Extent] = field(default_factory=dict)
    """By dimension name."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """By input name."""
    values: Section = field(default_factory=dict)
    """By input name, as a project file has them."""

    def require_used(self, signatures: list[Signature]) -> None:
        """Refuse flags that contradict each other, or that apply to none of the models."""
        axes = [each for signature in signatures for each in dynamic_axes(signature).items()]
        inputs = {spec.name for signature in signatures for spec in signature.inputs}
        for name in self.dimensions.keys() - dict(axes).keys():
            found = ", ".join(dict(axes)) or "none"
            raise InputError(f"There is no dynamic dimension {name!r}. The dynamic ones are: {found}.")
        for name in {*self.shapes, *self.values} - inputs:
            raise InputError(f"There is no input {name!r}. The inputs are: {', '.join(sorted(inputs))}.")
        batch = self.max_batch or self.opt_batch
        batches = [(name, spec) for name, (spec, axis) in axes if is_batch(spec, axis)]
        are_given = all(name in self.dimensions or spec.name in self.shapes for name, spec in batches)
        if batch and batches and are_given:
            raise InputError("The batch size was given twice, once with --dim or --shape. Give it once.")
        if self.max_batch and (self.opt_batch or 0) > self.max_batch:
            raise InputError(f"The best batch, {self.opt_batch}, is above the greatest. Raise --max-batch.")
        fixed = {spec.shape[:1] for signature in signatures for spec in signature.inputs}
        if batch and not any(is_batch(*axis) for _, axis in axes) and (batch,) not in fixed:
            raise InputError(
                f"A batch of {batch} was asked for, but the model's batch size is fixed. "
                "Export it with a dynamic batch dimension, or leave the batch size out."
            )
        if (self.opt_sequence or self.max_sequence) and all(is_batch(*axis) for _, axis in axes):
            raise InputError(
                "A sequence length was asked for, but the model has no dynamic one. "
                "Export it with a dynamic sequence dimension, or leave the length out."
            )

    def section(self, signature: Signature, pictures: dict[str, Section]) -> tuple[Section, list[str]]:
        """The model's `profiles` and `inputs`, and the dimensions whose ranges are only guesses."""
        inputs = {
            spec.name: pictures.get(spec.name, {})
            | given(shape=self.shapes.get(spec.name), value=self.values.get(spec.name))
            for spec in signature.inputs
        }
        extents, guessed = {}, []
        guesses = guess_extents(signature)
        for name, (spec, axis) in dynamic_axes(signature).items():
            batch = is_batch(spec, axis)
            best, most = (self.opt_batch, self.max_batch) if batch else (self.opt_sequence, self.max_sequence)
            extents[name] = self.dimensions.get(name) or _adjusted(guesses[name], best, most)
            is_given = most or name in self.dimensions or "shape" in inputs[spec.name]
            if not (is_given or batch or takes_tokens(signature)):
                guessed.append(name)
        for spec in signature.inputs if self.opt_batch or self.max_batch else ():
            # --input-size gives a whole shape, but is to fix only a picture's sides.
            shape, batches = pictures.get(spec.name, {}).get("shape"), extents.get(_batch_name(spec))
            if shape and batches and spec.name not in self.shapes:
                ends = ([size, *shape[1:]] for size in batches)
                inputs[spec.name]["shape"] = dict(zip(("min", "opt", "max"), ends, strict=True))
        return given(profiles=extents, inputs=given(**inputs)), guessed


def _batch_name(spec: TensorSpec) -> str:
    return axis_names(spec, 0)[-1] if spec.shape and is_batch(spec, 0) else ""


def _adjusted(guess: Extent, best: int | None, most: int | None) -> Extent:
    most = most or max(guess[2], best or 1)
    best = best or min(guess[1], most)
    return min(guess[0], best), best, most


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
        """The picture inputs' sections. `dynamic_size`, if given, fixes the sides that nothing else does."""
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
        """Values for the inputs that seem to take the picture's size, unless they are `known` already."""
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


def plugin_sections(signature: Signature, libraries: Sequence[str], symbols: Sequence[str]) -> list[Section]:
    """A model's `plugins`. With no library given, look in the usual folders for those named after its ops."""
    ops = [op.name for op in signature.custom_ops]
    paths = [find_here(library, Path.cwd()) for library in libraries] or _named_after(ops)
    return [given(library=str(path), register=list(symbols) or _registration(path, ops)) for path in paths]


def _named_after(ops: Sequence[str]) -> list[Path]:
    found = [path for folder in USUAL_FOLDERS for path in sorted(Path.cwd().glob(f"{folder}/*.so"))]
    matches = (next((path for path in found if _bare(op) in _bare(path.stem)), None) for op in ops)
    return list(dict.fromkeys(filter(None, matches)))


def _registration(library: Path, ops: Sequence[str]) -> list[str]:
    """A library's likely registration functions, such as `register_volume` or `initVolumePlugin`."""
    subjects = (*ops, library.name.removeprefix("lib").partition(".")[0])
    own = {verb + _bare(subject) for subject in subjects for verb in ("register", "init")}
    names = re.findall(rb"(?<=\0)(?:register|init)\w+(?=\0)", library.read_bytes(), re.IGNORECASE)
    return sorted(
        name
        for name in set(map(bytes.decode, names))
        if _bare(name) in own or re.fullmatch(r"register\w*plugins?", name, re.IGNORECASE)
    )


def _bare(name: str) -> str:
    """Normalise a name, so that `Cost_Volume_TRT`, `CostVolumePlugin` and `cost-volume` compare equal."""
    return re.sub(r"(plugins?|trt)+$", "", re.sub(r"[^a-z0-9]", "", name.lower()))
