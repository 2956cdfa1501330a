"""Checking a model's task against its outputs and its labels, before anything is built."""

from collections.abc import Sequence
from pkgutil import resolve_name

from planforge.datasets.inputs import Input, text_inputs
from planforge.graph.signature import Signature
from planforge.runtime.errors import InputError
from planforge.sources.files import Selection
from planforge.tasks.settings import TaskSettings
from planforge.tasks.table import TASKS


def require_fitting_labels(task: TaskSettings | None, samples: Selection | None) -> None:
    labels = samples.labels if samples else None
    if task and labels and labels.format in task.task.label_formats:
        if task.task.label_check:
            resolve_name(task.task.label_check)(task, labels)
        return
    if not (samples and labels) or labels.is_empty or labels.format == "CoNLL":
        return  # any text model may use just the sentences of a CoNLL file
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
    if task.task.model_check:
        resolve_name(task.task.model_check)(task, signature, inputs)
