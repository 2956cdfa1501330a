"""A model's shapes from a command's flags."""

from dataclasses import dataclass, field

from planforge.graph.signature import Signature
from planforge.oneshot.scratch import Section, given
from planforge.project.guesses import dynamic_axes, guess_extents, is_batch, takes_tokens
from planforge.project.profiles import Extent, axis_names
from planforge.runtime.errors import InputError
from planforge.runtime.messages import TensorSpec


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
        """Several models share the flags, so each need apply to only one of them."""
        axes = [each for signature in signatures for each in dynamic_axes(signature).items()]
        inputs = {spec.name for signature in signatures for spec in signature.inputs}
        for name in self.dimensions.keys() - dict(axes).keys():
            found = ", ".join(dict(axes)) or "none"
            raise InputError(f"There is no dynamic dimension {name!r}. The dynamic ones are: {found}.")
        for name in {*self.shapes, *self.values} - inputs:
            raise InputError(f"There is no input {name!r}. The inputs are: {', '.join(sorted(inputs))}.")
        batch = self.max_batch or self.opt_batch
        batches = [(name, spec) for name, (spec, axis) in axes if is_batch(spec, axis)]
        if (
            batch
            and batches
            and all(name in self.dimensions or spec.name in self.shapes for name, spec in batches)
        ):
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
            if not (
                batch
                or most
                or takes_tokens(signature)
                or name in self.dimensions
                or "shape" in inputs[spec.name]
            ):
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
