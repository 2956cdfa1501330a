"""Holding a task's metric to its gates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from planforge.accuracy.energy import decibels
from planforge.accuracy.gates import Check, broken, check_misses
from planforge.accuracy.settings import AccuracySettings
from planforge.tasks.classify import Classification, changed_answers
from planforge.tasks.evaluator import Comparison, Evaluator, TaskSetup
from planforge.tasks.metric import LostBoxes, TaskMetric, points
from planforge.tasks.settings import TaskSettings

Purpose = Literal["verdict", "search", "ranking"]
"""A search needs no explanations. Ranking layers needs only a smooth measure of each one's harm."""

NEAR_ZERO = 0.05
_TINY = 1e-6  # so that a limit of 0 still has a margin
_FEWEST_SAMPLES = 30


@dataclass(frozen=True)
class TaskFindings:
    metric: TaskMetric | None
    checks: list[Check]
    notes: tuple[str, ...] = ()
    label_problem: str | None = None
    lost_boxes: LostBoxes | None = None


class TaskJudge:
    """Without an evaluator the model names no task, and only top-1 accuracy on labels is looked for."""

    def __init__(
        self, settings: AccuracySettings, evaluator: Evaluator[Any] | None, purpose: Purpose
    ) -> None:
        self.evaluator = evaluator or Classification(TaskSetup(TaskSettings(type="classify")))
        self._is_named = evaluator is not None
        self._settings, self._purpose = settings, purpose
        self._records: list[Any] = []

    def add(self, comparison: Comparison) -> None:
        self._records += self.evaluator.read(comparison)

    def findings(self) -> TaskFindings:
        evaluator, records, limit = self.evaluator, self._records, self._settings.max_task_drop
        explain = self._purpose == "verdict"
        if self._purpose == "ranking" and self._is_named and limit is not None and records:
            return TaskFindings(None, [Check(_margin(limit, evaluator.distortion(records)), "", "noise")])
        measured, problem = evaluator.measured(records, explain), evaluator.label_problem(records)
        checks = self._check_top1(measured)
        if not self._is_named or limit is None:
            return TaskFindings(measured, checks, label_problem=problem)
        # Labels on which the FP32 model scores less than the limit could not fail any engine.
        telling = measured if measured and measured.reference > limit else None
        estimated = None if telling and explain else evaluator.estimated(records, explain)
        gated = [metric for metric in (telling, estimated) if metric]
        checks += [check_drop(metric, limit) for metric in gated] or [broken(self._why_unscored())]
        wants_boxes = explain or self._settings.max_lost_boxes is not None
        lost = evaluator.lost_boxes(records) if wants_boxes else None
        checks += check_lost_boxes(lost, self._settings.max_lost_boxes)
        checks += check_least(measured, self._settings.min_task) if explain else []
        notes = (*self._notes(measured, gated, limit), *evaluator.notes(records))
        return TaskFindings(measured or estimated, checks, notes, problem, lost)

    def _check_top1(self, metric: TaskMetric | None) -> list[Check]:
        limit = self._settings.max_top1_drop
        if limit is None or metric is None:
            return []
        change = f"top-1 accuracy fell from {metric.reference:.1%} to {metric.candidate:.1%}"
        # McNemar's test: rows that change between right and wrong at random cancel out but for this many.
        chance = math.floor(2 * math.sqrt(changed_answers(self._records)))
        lost = round(metric.drop * metric.samples, 4) - (0 if self._settings.gates_on_labels else chance)
        return [check_misses(f"{change}, by more than {limit:.1%}", lost, metric.samples, limit, False)]

    def _why_unscored(self) -> str:
        task = self.evaluator.task
        if not self._records:
            return "`max_task_drop` could not be checked: no output fits the task. Correct `task`"
        return (
            f"`max_task_drop` could not be checked: the FP32 model finds nothing in these {task.samples}. "
            "Check the preprocessing, or use other samples"
        )

    def _notes(self, measured: TaskMetric | None, gated: list[TaskMetric], limit: float) -> Iterator[str]:
        task = self.evaluator.task
        if measured and measured.reference < NEAR_ZERO:
            yield (
                f"the FP32 model itself scores only {points(measured.reference)} {task.title}, so the "
                "preprocessing, the `task` or the order of the classes is likely wrong. "
                "`planforge init --labels` tries the usual settings"
            )
        for metric in gated[:1]:
            if metric.against == "reference":
                why = "these labels cannot show one" if measured else f"the {task.samples} have no labels"
                yield f"the drop in {task.title} is an estimate from the FP32 model's scores, since {why}"
            low, high = metric.interval or (metric.drop, metric.drop)
            if low <= limit < high or metric.samples < _FEWEST_SAMPLES:
                yield (
                    f"{metric.samples} {task.samples} are too few to tell whether the drop is within "
                    f"{points(limit)} points: its 95% interval is {points(low)} to {points(high)}. "
                    "Validate on more"
                )


def check_drop(metric: TaskMetric, limit: float) -> Check:
    change = (
        f"fell by {points(metric.drop)} points, from {points(metric.reference)} to {points(metric.candidate)}"
    )
    if metric.against == "reference":
        change = f"fell by an estimated {points(metric.drop)} points"
    failure = f"{metric.name} {change}; `max_task_drop` allows {points(limit)}"
    return Check(_margin(limit, metric.drop), failure, "error")


def check_least(metric: TaskMetric | None, least: float | None) -> list[Check]:
    """`review.py` refuses a `min_task` that has no labels."""
    if least is None or metric is None or metric.against != "labels" or metric.candidate >= least:
        return []
    return [
        broken(
            f"{metric.name} is {points(metric.candidate)} (the FP32 model's is {points(metric.reference)}), "
            f"below the {points(least)} of `min_task`"
        )
    ]


def check_lost_boxes(boxes: LostBoxes | None, limit: float | None) -> list[Check]:
    if limit is None or boxes is None or boxes.share is None:
        return []
    failure = (
        f"{boxes.lost} of the FP32 model's {boxes.confident} confident boxes are lost ({boxes.share:.1%}); "
        f"`max_lost_boxes` allows {limit:.1%}"
    )
    # The count of lost boxes grows with the error itself, not with its square.
    return [Check(2 * _margin(limit, boxes.share), failure, "error")]


def _margin(limit: float, drop: float) -> float:
    return float(decibels(limit + _TINY, max(drop, 0) + _TINY))
