"""What the UI shows of a check and its task's metric. Figures are numbers, so that it plots them."""

from collections.abc import Iterable
from typing import Any

from planforge.reports.markdown import literal
from planforge.reports.text import by_drop, printable
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep, TaskFacts
from planforge.steps.core.records import CheckFacts
from planforge.steps.core.step import Asset, Step
from planforge.store.manifest import Manifest
from planforge.tasks.metric import ClassScore

_CLASSES_SHOWN = 15  # the plots come below them


def check_description(step: Step, asset: Asset) -> str:
    task = step.model.section.task if isinstance(step, AccuracyStep) else None
    return f"The drop in {task.task.title}, in points. {asset.description}" if task else asset.description


def result_description(check: Manifest) -> str | None:
    """The UI reads it as Markdown."""
    facts = AccuracyFacts.of(check) if check.slot.kind == AccuracyStep.kind else None
    if not (facts and (task := facts.task)):
        failures = "; ".join(CheckFacts.of(check).failures)
        return literal(failures) if failures else None
    return "\n".join(
        [
            f"**{task.headline}**: {task.evidence}\n",
            *(f"- Failed: {literal(failure)}" for failure in facts.failures),
            *(f"- Note: {literal(note)}" for note in facts.notes),
        ]
    )


def task_figures(task: TaskFacts) -> dict[str, float | None]:
    """In points. The UI sorts by name, so a prefix puts these first.

    An estimate has names of its own, so that no plot joins it to a drop on labels.
    """
    drop = f"{task.title} drop{' (estimate)' * task.is_estimate}"
    low, high = task.interval or (None, None)
    figures = {
        task.title: None if task.is_estimate else task.value,
        drop: task.drop,
        f"{drop}, 95% low": low,
        f"{drop}, 95% high": high,
        f"{task.title} of FP32": None if task.is_estimate else task.reference,
        "percent of boxes lost": task.lost_boxes,
    }
    return {f"accuracy: {name}": None if share is None else _points(share) for name, share in figures.items()}


def class_rows(classes: Iterable[ClassScore]) -> list[dict[str, Any]]:
    return [
        {
            "class": printable(each.name),
            "labelled": each.support,
            "FP32": _points(each.reference),
            "engine": _points(each.candidate),
            "drop": _points(each.reference - each.candidate),
        }
        for each in by_drop(classes)[:_CLASSES_SHOWN]
    ]


def _points(share: float) -> float:
    return round(100 * share, 2) + 0.0
