"""Checking a model's task against its outputs and its labels, before anything is built."""

from collections.abc import Sequence

from planforge.datasets.inputs import Input, picture_input
from planforge.graph.signature import Signature
from planforge.runtime.decoding.heads import Detector, choose_head
from planforge.runtime.errors import InputError
from planforge.sources.files import Selection
from planforge.tasks.settings import TaskSettings
from planforge.tasks.table import TASKS


def require_fitting_labels(task: TaskSettings | None, samples: Selection | None) -> None:
    labels = samples.labels if samples else None
    if not (samples and labels) or labels.is_empty or (task and labels.format in task.task.label_formats):
        return
    found = f"dataset {samples.dataset} is labelled by {labels.format}"
    able = " or ".join(name for name, each in TASKS.items() if labels.format in each.label_formats)
    if not task:
        raise InputError(f"{found}, but the model names no task, so they would go unused; add `task: {able}`")
    raise InputError(f"{found}, which suits the task {able}. For {task.type}, give {task.task.labels}")


def require_known_head(task: TaskSettings, signature: Signature, inputs: Sequence[Input]) -> None:
    """If the file declares its outputs' shapes. Otherwise the first outputs decide."""
    if task.type != "detect":
        return
    picture = picture_input(inputs, task.type)
    shapes = {
        output.name: [size if isinstance(size, int) and size > 0 else None for size in output.shape]
        for output in signature.outputs
    }
    if not task.decode and all(shape and all(shape[1:]) for shape in shapes.values()):
        size = picture.picture_size(picture.range.opt)
        choose_head(Detector(shapes, size, task.class_count, signature.metadata), task.head)
