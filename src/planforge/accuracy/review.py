"""Checking a stored verdict's figures against gates, without running the engine again."""

from collections.abc import Iterator
from dataclasses import replace

from planforge.accuracy.gates import check_error, check_noise
from planforge.accuracy.settings import AccuracySettings, DefaultGates, Gates, OutputSettings
from planforge.accuracy.task import check_drop, check_least, check_lost_boxes
from planforge.accuracy.verdict import Figures, Metrics, Verdict


def shortfalls(verdict: Verdict, settings: AccuracySettings) -> Iterator[str]:
    """The gates that a verdict misses, as far as its stored figures can tell.

    They cannot tell for single channels, users' functions, new groups, or gates that allow for chance.
    """
    for name, metrics in verdict.outputs.items():
        own = settings.outputs.get(name, OutputSettings())
        if own.function_only:
            continue
        gates = own.over(settings)
        yield from _missed(name, metrics, own if metrics.snr_db is None else gates)  # None for integers
        for group, figures in metrics.groups.items():
            yield from _missed(f"{name}, {group}", figures, own.groups.get(group, Gates()).over(gates))
        is_exact = not settings.agrees_by_chance(own)
        agreement, least = metrics.top1_agreement, gates.min_top1_agreement
        if is_exact and agreement is not None and least is not None and agreement < least:
            yield f"{name}: top-1 agreement {agreement:.1%} is below {least:.1%}"
    yield from _unrecorded(verdict, settings)
    metric, most = verdict.task, settings.max_top1_drop
    if settings.gates_on_labels and metric and most is not None and metric.drop > most:
        yield f"top-1 accuracy falls by {metric.drop:.1%}, more than {most:.1%}"
    checks = check_least(metric, settings.min_task)
    checks += check_lost_boxes(verdict.lost_boxes, settings.max_lost_boxes)
    if metric and settings.max_task_drop is not None:
        checks.append(check_drop(metric, settings.max_task_drop))
    yield from (check.failure for check in checks if check.margin < 0)


def _unrecorded(verdict: Verdict, settings: AccuracySettings) -> Iterator[str]:
    """The gates on the task that a stored verdict has no figure for."""
    metric, boxes = verdict.task, verdict.lost_boxes
    labelled = metric if metric and metric.against == "labels" else None
    needs = {
        "max_top1_drop": (
            "a top-1 accuracy on labels",
            not settings.gates_on_labels or (labelled and labelled.reference),
        ),
        "min_task": ("a score for this task on labels", labelled),
        "max_task_drop": ("a score for this task", metric),
        "max_lost_boxes": ("a count of boxes above this `task.confidence`", boxes and boxes.confident),
    }
    for gate, (figure, is_met) in needs.items():
        if getattr(settings, gate) is not None and not is_met:
            yield (
                f"`{gate}` could not be checked: it was judged without {figure}. Build its ONNX file again "
                "and deploy that, or remove the gate"
            )


def require_checked(
    verdict: Verdict, settings: AccuracySettings, defaults: DefaultGates, label_problem: str | None
) -> Verdict:
    """Fails the verdict if a gate that the user set had nothing to check. `settings` includes defaults."""
    problem = label_problem or verdict.label_problem
    on_task = [*_unchecked_on_task(verdict, settings, problem)]
    unchecked = [*_unchecked_on_values(verdict, settings, defaults), *on_task]
    if problem and not on_task:
        verdict = replace(verdict, notes=(*verdict.notes, f"top-1 accuracy was not judged: {problem}"))
    return replace(verdict, passed=verdict.passed and not unchecked, failures=(*verdict.failures, *unchecked))


def _unchecked_on_task(verdict: Verdict, settings: AccuracySettings, problem: str | None) -> Iterator[str]:
    metric = verdict.task
    if not (problem or (metric and metric.against == "labels")):
        problem = "it needs labelled samples"
    top1_problem = problem and problem + " and an output of class scores" * problem.startswith("it needs")
    if metric and not (problem or metric.reference):
        top1_problem = "the FP32 model itself gets none of the labels right"
    mend = "Mend the labels, or remove the gate"
    if settings.gates_on_labels and top1_problem:
        yield f"`max_top1_drop` could not be checked: {top1_problem}. {mend}"
    if settings.min_task is not None and problem:
        yield f"`min_task` could not be checked: {problem}. {mend}"
    if settings.max_task_drop is not None and metric is None and verdict.passed:
        yield "`max_task_drop` could not be checked: it needs real samples. Give the model a `validation` set"
    if settings.max_lost_boxes is not None and not (verdict.lost_boxes and verdict.lost_boxes.confident):
        yield (
            "`max_lost_boxes` could not be checked: the FP32 model has no box above `task.confidence` in the "
            "validation photos. Use other photos, or remove the gate"
        )


def _unchecked_on_values(
    verdict: Verdict, settings: AccuracySettings, defaults: DefaultGates
) -> Iterator[str]:
    chosen = {name: getattr(settings, name) for name in Gates.model_fields}
    if settings.min_snr_db == defaults.min_snr_db and settings.max_task_drop is None:
        del chosen["min_snr_db"]
    if "min_top1_agreement" in settings.allow_for_chance:
        del chosen["min_top1_agreement"]
    for gate in _in_force(chosen):
        if not any(_has_figure(metrics, gate, metrics.snr_db) for metrics in verdict.outputs.values()):
            yield f"`{gate}` could not be checked: no output has values that it applies to. Remove the gate"
    for name, metrics in verdict.outputs.items():
        own = settings.outputs.get(name, OutputSettings())
        for gate in _in_force({gate: getattr(own, gate) for gate in Gates.model_fields}):
            if not _has_figure(metrics, gate, metrics.max_error):
                yield (
                    f"`{gate}` could not be checked: {name} has no values that it applies to. Remove the gate"
                )


def _in_force(limits: dict[str, float | None]) -> list[str]:
    """The gates that are in force. An agreement of 0 turns that gate off."""
    off = ("min_top1_agreement", 0)
    return [gate for gate, limit in limits.items() if limit is not None and (gate, limit) != off]


def _has_figure(metrics: Metrics, gate: str, on_values: float | None) -> bool:
    figures = (metrics.top1_agreement, metrics.matched_rows) if gate == "min_top1_agreement" else (on_values,)
    return any(figure is not None for figure in figures)


def _missed(what: str, figures: Figures, gates: Gates) -> Iterator[str]:
    checks = []
    if figures.cosine is not None and figures.snr_db is not None:
        checks += check_noise(what, gates, figures.cosine, figures.snr_db)
    if figures.max_error is not None:
        checks += check_error(what, gates, figures.max_error)
    return (check.failure for check in checks if check.margin < 0)
