"""A model's task, classes and head, from what its exporter says, its outputs' shapes and the labels."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from planforge.datasets.inputs import picture_input
from planforge.datasets.labels.files import LabelFiles
from planforge.project.guesses import takes_tokens
from planforge.runtime.decoding.heads import HEADS, Detector, Fit, fitting_heads
from planforge.runtime.decoding.maps import ClassMap
from planforge.runtime.errors import InputError
from planforge.scaffold.metadata import METADATA, Known
from planforge.scaffold.model import ModelFile
from planforge.scaffold.splits import Data
from planforge.tasks.maps import choose_map
from planforge.tasks.settings import TaskSettings
from planforge.tasks.table import TASKS
from planforge.tasks.tags import entity_types, require_known_types

IMAGENET_CLASSES = (1000, 1001)
_SHAPES = "the outputs' shapes"
_OUTPUT_NAMES = {"classify": "logit|prob|softmax|class", "segment": "logit|softmax|seg|mask"}


@dataclass(frozen=True)
class TaskGuess:
    type: Known[str] | None = None
    classes: Known[tuple[str, ...]] | None = None
    class_count: int | None = None
    """As the outputs show it."""
    head: Known[str] | None = None
    fits: tuple[Fit, ...] = ()
    """Every head that can read the outputs, the typical ones first."""
    warnings: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return self.type.value if self.type else None

    @property
    def choices(self) -> tuple[Fit, ...]:
        return tuple(fit for fit in self.fits if fit.typical) or self.fits

    @property
    def likely_heads(self) -> list[str | None]:
        """None alone for a task that has no head."""
        return [fit.head for fit in self.choices] or [None]

    @property
    def asks_for_head(self) -> bool:
        return bool(self.fits) and not self.head

    @property
    def asks_for_decode(self) -> bool:
        return self.name == "detect" and not self.fits

    @property
    def head_question(self) -> str:
        choices = "; ".join(f"{fit.head} ({HEADS[fit.head].layout})" for fit in self.choices)
        return f"the shapes do not tell how to read the outputs. Set `head` to one of: {choices}"


def guess_task(model: ModelFile, data: Data | None) -> TaskGuess:
    stated, labels = model.exported.task, data.labels if data else None
    if labels and labels.format == "CoNLL" and stated and stated.value != "tokens":
        labels = None  # any other text model may use just the sentences
    if stated and stated.value not in TASKS and not labels:
        why = f"by {stated.source}, the task is {stated.value}. It has no metric here, so decibels judge it"
        return TaskGuess(warnings=(why,))
    if not (task := _by_labels(labels, stated) if labels else stated or _by_shapes(model, data)):
        return TaskGuess()
    try:
        guess = (
            _detector(model, task, bool(labels))
            if task.value == "detect"
            else _without_head(model, task, data)
        )
        if task.value == "tokens":
            tags = TaskSettings(type="tokens", classes=guess.classes.value if guess.classes else None)
            entity_types(tags)
            if labels:
                require_known_types(tags, labels)
    except InputError as error:
        if labels and labels.format != "CoNLL":
            raise InputError(f"{error}. To get a project file for that, run `init` without labels") from None
        return TaskGuess(warnings=(f"the task {task.value} is left out, so decibels judge it: {error}",))
    return guess


def _without_head(model: ModelFile, task: Known[str], data: Data | None) -> TaskGuess:
    count, classes = _class_count(model, task.value), model.exported.classes
    if task.value == "segment" and not count:
        count = _class_map(model, len(classes.value) if classes else None).classes
    if classes and count not in (None, len(classes.value)):
        return TaskGuess(task, None, count, warnings=(_unfit(classes),))
    if not classes and task.value == "classify" and data and len(data.folders) == count:
        classes = Known(data.folders, "the class folders, in sorted order")
    return TaskGuess(task, classes, count)


def _by_labels(labels: LabelFiles, stated: Known[str] | None) -> Known[str]:
    able = [name for name, task in TASKS.items() if labels.format in task.label_formats]
    found = f"{labels.path} holds {labels.format}"
    if stated and stated.value not in able:
        raise InputError(
            f"{found}, which suits the task {able[0]}, but by {stated.source} the model's is {stated.value}; "
            + (f"give {TASKS[stated.value].labels}" if stated.value in TASKS else "leave the labels out")
        )
    return stated or Known(able[0], f"the labels' format, {labels.format}")


def _by_shapes(model: ModelFile, data: Data | None) -> Known[str] | None:
    """Many outputs merely look like a task's: an embedding, a depth map, a line of text. Those get none."""
    classes = model.exported.classes
    named = len(classes.value) if classes else -1
    if classes and takes_tokens(model.signature) and _class_count(model, "tokens") == named:
        return Known("tokens", f"{_SHAPES} and {classes.source}")
    if not model.picture:
        return None
    if any(fit.typical for fit in _fits(model, None)) or (classes and _fits(model, named)):
        return Known("detect", _SHAPES)
    if len(model.outputs) != 1:
        return None
    (output,) = model.outputs
    for task, sign in _OUTPUT_NAMES.items():
        if not (count := _class_count(model, task)):
            continue
        if classes and count == named:
            return Known(task, f"{_SHAPES} and {classes.source}")
        if task == "classify" and data and (data.has_class_numbers or len(data.folders) == count):
            return Known(task, f"{_SHAPES} and the pictures' classes")
        if count in IMAGENET_CLASSES or re.search(sign, output, re.IGNORECASE):
            return Known(task, f"output {output!r} looks like the scores of {count} classes", assumed=True)
    return None


def _class_count(model: ModelFile, task: str) -> int | None:
    if task == "segment":
        with suppress(InputError):
            return _class_map(model, None).classes
    for shape in model.outputs.values():
        sizes = [size for size in shape[1:] if size != 1]
        if task == "classify" and len(sizes) == 1:
            return sizes[0]
        if task == "tokens" and len(shape) == 3:
            return shape[2]
    return None


def _class_map(model: ModelFile, classes: int | None) -> ClassMap:
    picture = picture_input(model.inputs, "segment")
    maps = {
        spec.name: ([size or 1 for size in model.outputs[spec.name]], spec.dtype)
        for spec in model.signature.outputs
    }
    return choose_map(maps, picture, picture.picture_size(picture.range.opt), classes)


def _fits(model: ModelFile, classes: int | None) -> tuple[Fit, ...]:
    size = model.size.value if model.size else None
    return fitting_heads(Detector(model.outputs, size, classes, model.signature.metadata))


def _detector(model: ModelFile, task: Known[str], has_labels: bool) -> TaskGuess:
    picture_input(model.inputs, task.value)
    classes = model.exported.classes
    guess = TaskGuess(task, classes, fits=_fits(model, len(classes.value) if classes else None))
    if classes and classes.source != METADATA and not guess.fits:
        guess = TaskGuess(task, fits=_fits(model, None), warnings=(_unfit(classes),))
    if not guess.fits:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in model.outputs.items())
        unknown = (
            f"no known head ({', '.join(HEADS)}) reads {shapes}. Write a function that makes boxes of the "
            "outputs, and name it as the task's `decode`"
        )
        if not has_labels:  # decibels can judge it meanwhile
            raise InputError(unknown)
        untried = "No preprocessing could be tried on the labels, so check `image` too"
        return replace(guess, warnings=(*guess.warnings, f"{unknown}. {untried}"))
    if len(guess.choices) > 1:
        return guess
    (fit,) = guess.choices
    head = Known(fit.head, _SHAPES) if fit.typical else Known(fit.head, "no other can read the outputs", True)
    return replace(guess, head=head, class_count=fit.classes)


def _unfit(classes: Known[tuple[str, ...]]) -> str:
    return (
        f"the {len(classes.value)} classes of {classes.source} do not fit the outputs, so they are left out"
    )
