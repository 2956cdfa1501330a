"""Holding a task's metric to its gates."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from planforge.accuracy.energy import decibels
from planforge.accuracy.gates import Check, broken, check_misses
from planforge.accuracy.settings import AccuracySettings
from planforge.datasets.listing import Sample
from planforge.datasets.sources import counted
from planforge.tasks.classify import Classification, changed_answers
from planforge.tasks.evaluator import Comparison, Evaluator, TaskSetup
from planforge.tasks.metric import LostBoxes, TaskMetric, points
from planforge.tasks.predictions import Prediction
from planforge.tasks.settings import TaskSettings

Purpose = Literal["verdict", "search", "ranking"]
"""A search steers by an estimate of the drop. Ranking layers needs only a smooth measure of their harm."""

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
        self._samples: list[Sample] = []

    def add(self, comparison: Comparison) -> None:
        records = self.evaluator.read(comparison)
        self._records += records
        self._samples += [sample for sample in comparison.samples if sample][: len(records)]

    def predictions(self) -> list[tuple[Sample, list[Prediction]]]:
        return list(zip(self._samples, map(self.evaluator.predictions, self._records), strict=True))

    def findings(self) -> TaskFindings:
        evaluator, records, limit = self.evaluator, self._records, self._settings.max_task_drop
        problem = evaluator.label_problem(records)
        if not self._is_named or limit is None:
            measured = evaluator.measured(records, explain=False)
            return TaskFindings(measured, self._check_top1(measured), label_problem=problem)
        if self._purpose != "verdict":
            return TaskFindings(None, self._steering(limit))
        measured, lost = evaluator.measured(records, explain=True), evaluator.lost_boxes(records)
        # Labels on which the FP32 model scores less than the limit could not fail any engine.
        gated = measured if measured and measured.reference > limit else evaluator.estimated(records, True)
        checks = [
            check_drop(gated, limit) if gated else broken(self._why_unscored()),
            *check_least(measured, self._settings.min_task),
            *check_lost_boxes(lost, self._settings.max_lost_boxes),
            *self._check_top1(measured),
        ]
        notes = (*self._notes(measured, gated, limit), *evaluator.notes(records))
        return TaskFindings(measured or gated, checks, notes, problem, lost)

    def _steering(self, limit: float) -> list[Check]:
        """A search has few samples, so the estimate counts at its worst, and labels only where certain."""
        evaluator, records, most_lost = self.evaluator, self._records, self._settings.max_lost_boxes
        if self._purpose == "ranking" and records:
            return [Check(_margin(limit, evaluator.distortion(records)), "", "noise")]
        estimated, measured = evaluator.estimated(records, True), evaluator.measured(records, True)
        checks = [check_drop(_at(max, estimated), limit) if estimated else broken(self._why_unscored())]
        if measured:
            checks.append(check_drop(_at(min, measured), limit))
        lost = None if most_lost is None else evaluator.lost_boxes(records)
        return [*checks, *check_lost_boxes(lost, most_lost), *self._check_top1(measured)]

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

    def _notes(self, measured: TaskMetric | None, metric: TaskMetric | None, limit: float) -> Iterator[str]:
        task = self.evaluator.task
        if measured and measured.reference < NEAR_ZERO:
            yield (
                f"the FP32 model itself scores only {points(measured.reference)} {task.title}, so the "
                "preprocessing, the `task` or the order of the classes is likely wrong. "
                "`planforge init --labels` tries the usual settings"
            )
        if metric:
            if metric.against == "reference" and measured:
                yield (
                    f"these labels cannot show a drop of {points(limit)} points, so `max_task_drop` goes by "
                    f"an estimate from the FP32 model's scores: {points(metric.drop)} points, and not the "
                    f"{points(measured.drop)} on the labels"
                )
            elif metric.against == "reference":
                yield (
                    f"the drop in {task.title} is an estimate from the FP32 model's scores, since the "
                    f"{task.samples} have no labels"
                )
            low, high = metric.interval or (metric.drop, metric.drop)
            # So few samples often agree by luck, and then give no interval worth the name.
            if low <= limit < high or (metric.samples < _FEWEST_SAMPLES and high <= limit):
                interval = f": its 95% interval is {points(low)} to {points(high)}" * (high > limit)
                yield (
                    f"{counted(metric.samples, task.samples)} {'is' if metric.samples == 1 else 'are'} too "
                    f"few to tell whether the drop is within {points(limit)} points{interval}. "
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


def _at(end: Callable[[Iterable[float]], float], metric: TaskMetric) -> TaskMetric:
    """With its drop at one end of its interval."""
    return replace(metric, candidate=metric.reference - end(metric.interval or [metric.drop]))


def _margin(limit: float, drop: float) -> float:
    return float(decibels(limit + _TINY, max(drop, 0) + _TINY))
