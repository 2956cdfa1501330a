"""Comparing a candidate's outputs with the reference's, one feed at a time, without keeping them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from planforge.accuracy.energy import MAX_DB
from planforge.accuracy.gates import Check, broken
from planforge.accuracy.output import OutputJudge
from planforge.accuracy.rows import pair_rows
from planforge.accuracy.settings import AccuracySettings
from planforge.accuracy.task import Purpose, TaskFindings, TaskJudge
from planforge.accuracy.verdict import Metrics, Verdict
from planforge.datasets.listing import Sample
from planforge.graph.analysis.ordering import Rows
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed
from planforge.tasks.evaluator import Comparison, Evaluator
from planforge.tasks.predictions import Prediction


class Judge:
    """Applies only the gates that `settings` holds, so fill in its defaults first.

    `unordered` names the outputs whose rows may come in any order, as `reorderable_outputs` finds them.
    """

    def __init__(
        self,
        settings: AccuracySettings,
        unordered: Mapping[str, Rows] | None = None,
        evaluator: Evaluator[Any] | None = None,
        purpose: Purpose = "verdict",
    ) -> None:
        self._settings = settings
        self._unordered = dict(unordered or {})
        self._outputs: dict[str, OutputJudge] = {}
        self._task = TaskJudge(settings, evaluator, purpose)
        self._has_task = evaluator is not None
        self._is_final = purpose == "verdict"
        self._wants_figures = self._is_final or settings.gates_on_values
        self._samples = 0

    def add(self, comparison: Comparison) -> None:
        reference, candidate = comparison.reference, comparison.candidate
        if not self._samples:
            self._begin(reference)
        self._samples += 1
        if reference.keys() <= candidate.keys():
            self._task.add(comparison)
        label_of = self._task.evaluator.label_of
        extras = {
            "inputs": lambda: comparison.inputs,
            "labels": lambda: [sample and label_of(sample) for sample in comparison.samples],
        }
        siblings: dict[str, dict[str, Rows]] = {}
        for name, output in self._outputs.items():
            if name not in candidate:
                output.mismatch("the candidate has no such output")
                continue
            output.inspect(reference[name], candidate[name], extras)
            if not self._wants_figures:
                continue
            rows = self._unordered.get(name)
            if rows is None:
                output.add(reference[name], candidate[name])
            elif rows.axis is not None:
                siblings.setdefault(rows.group, {})[name] = rows
        for layout in siblings.values():
            self._add_rows(reference, candidate, layout)

    def verdict(self) -> Verdict:
        task = self._task.findings()
        judged = {name: output.judge(self._is_final) for name, output in self._outputs.items()}
        outputs = {name: metrics for name, (metrics, _) in judged.items()}
        checks = [check for _, found in judged.values() for check in found] + task.checks
        if not self._samples:
            checks.append(broken("there was no sample to judge"))
        failures = tuple(
            check.failure for check in sorted(checks, key=lambda c: c.margin) if check.margin < 0
        )
        figures = [part for metrics in outputs.values() for part in (metrics, *metrics.groups.values())]
        noise_margins = [c.margin for c in checks if c.kind == "noise" or c.margin <= -MAX_DB]
        return Verdict(
            passed=not failures,
            failures=failures,
            outputs=outputs,
            samples=self._samples,
            margin=_margin(checks),
            noise=10 ** (-min(noise_margins, default=MAX_DB) / 10),
            cosine=_least(part.cosine for part in figures),
            snr_db=_least(part.snr_db for part in figures),
            top1_agreement=_least(metrics.top1_agreement for metrics in outputs.values()),
            task=task.metric,
            notes=(*task.notes, *self._notes(outputs, task)),
            label_problem=task.label_problem,
            lost_boxes=task.lost_boxes,
        )

    def predictions(self) -> list[tuple[Sample, list[Prediction]]]:
        """What the candidate found in each sample of a dataset."""
        return self._task.predictions()

    def _begin(self, reference: Feed) -> None:
        if unknown := sorted(set(self._settings.outputs) - set(reference)):
            raise InputError(
                f"`accuracy` names the output {', '.join(map(repr, unknown))}, but the model's are "
                f"{', '.join(map(repr, reference))}. Use one of those."
            )
        self._outputs = {name: OutputJudge(name, self._settings) for name in reference}
        for name, output in self._settings.outputs.items():
            if output.unordered is False:
                self._unordered.pop(name, None)
            elif output.unordered and name not in self._unordered:
                self._unordered[name] = _assumed_rows(name, self._settings, reference)

    def _add_rows(self, reference: Feed, candidate: Feed, layout: dict[str, Rows]) -> None:
        pairing = pair_rows(reference, candidate, layout)
        for name, rows in layout.items():
            if pairing is not None:
                self._outputs[name].count_rows(pairing.rows, pairing.unmatched)
                self._outputs[name].add(pairing.reference[name], pairing.candidate[name], paired_rows=True)
            elif len(layout) > 1:  # their row counts differ, so pair each output by itself
                self._add_rows(reference, candidate, {name: rows})
            else:
                self._outputs[name].add(reference[name], candidate[name])

    def _notes(self, outputs: Mapping[str, Metrics], task: TaskFindings) -> Iterator[str]:
        for name, metrics in outputs.items():
            if metrics == Metrics() and (
                name not in self._unordered or self._unordered[name].axis is not None
            ):
                yield f"{name}: empty on every sample, so its values were not judged"
        if self._settings.gates_on_labels and not (task.metric or task.label_problem):
            yield "max_top1_drop was not applied: it needs labelled samples and an output of class scores"
        unread = [name for name in outputs if name not in self._task.evaluator.outputs]
        if self._has_task and unread and not self._settings.gates_on_values:
            yield (
                f"{', '.join(unread)}: not read by the task, so only checked for inf and NaN. "
                "Set gates under `accuracy.outputs` to judge more"
            )


def _assumed_rows(name: str, settings: AccuracySettings, reference: Feed) -> Rows:
    """Guesses the row axis of an output that is `unordered` by its settings rather than by the graph."""
    shape, channel_axis = reference[name].shape, settings.outputs[name].channel_axis
    axes = [axis for axis in range(len(shape)) if channel_axis is None or axis != channel_axis % len(shape)]
    batched = len(axes) > 1 and (len(shape) > 2 or shape[0] == 1)
    return Rows("", axes[batched] if axes else 0, batched)


def _margin(checks: list[Check]) -> float:
    """The worst margin. Counts of misses move in steps, so they only count once they fail.

    A little of the noise margin is then mixed in, so that a search can rank two candidates with equal counts.
    """
    smooth = min((check.margin for check in checks if check.kind != "count"), default=None)
    counted = min((check.margin for check in checks if check.kind == "count"), default=MAX_DB)
    if smooth is None:
        return counted
    return smooth if counted >= 0 else min(smooth, counted - 0.1 * 10 ** (-max(smooth, 0) / 20))


def _least(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)
