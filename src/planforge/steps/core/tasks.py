"""Checking a model's task against its outputs and its labels, before anything is built."""

from collections.abc import Sequence

from planforge.datasets.inputs import Input, picture_input, text_inputs
from planforge.graph.signature import Signature
from planforge.runtime.decoding.heads import Detector, choose_head
from planforge.runtime.errors import InputError
from planforge.sources.files import Selection
from planforge.tasks.maps import choose_map
from planforge.tasks.settings import TaskSettings
from planforge.tasks.table import TASKS
from planforge.tasks.tags import choose_tags, entity_types, require_known_types


def require_fitting_labels(task: TaskSettings | None, samples: Selection | None) -> None:
    labels = samples.labels if samples else None
    if labels and labels.format == "CoNLL":  # any other text model may use just the sentences
        if task and task.type == "tokens":
            require_known_types(task, labels.tags, labels.path)
        return
    if not (samples and labels) or labels.is_empty or (task and labels.format in task.task.label_formats):
        return
    found = f"dataset {samples.dataset} is labelled by {labels.format}"
    able = " or ".join(name for name, each in TASKS.items() if labels.format in each.label_formats)
    if not task:
        raise InputError(f"{found}, but the model names no task, so they would go unused; add `task: {able}`")
    raise InputError(f"{found}, which suits the task {able}. For {task.type}, give {task.task.labels}")


def require_fitting_text(samples: Selection | None, inputs: Sequence[Input]) -> None:
    if samples and samples.is_text:
        text_inputs(inputs)


def require_known_head(task: TaskSettings, signature: Signature, inputs: Sequence[Input]) -> None:
    """Refuse outputs that the task cannot decode. Undeclared shapes are checked on the first outputs."""
    if task.type == "tokens":
        entity_types(task)
        if all(output.shape for output in signature.outputs):
            declared = {output.name: (output.shape, output.dtype) for output in signature.outputs}
            choose_tags(declared, len(task.class_names))
    if task.type not in ("detect", "segment"):
        return
    picture = picture_input(inputs, task.type)
    shapes = {
        output.name: [size if isinstance(size, int) and size > 0 else None for size in output.shape]
        for output in signature.outputs
    }
    if task.decode or not all(shape and all(shape[1:]) for shape in shapes.values()):
        return
    size = picture.picture_size(picture.range.opt)
    if task.type == "segment":
        maps = {each.name: ([n or 1 for n in shapes[each.name]], each.dtype) for each in signature.outputs}
        choose_map(maps, picture, size, task.class_count)
    else:
        choose_head(Detector(shapes, size, task.class_count, signature.metadata), task.head)
