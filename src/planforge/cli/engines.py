"""Engines' statuses as JSON and as a table."""

from collections.abc import Sequence
from datetime import datetime

from planforge.api.results import EngineReport
from planforge.cli.terminal import age, print_json, print_table, say
from planforge.reports.text import size
from planforge.steps.accuracy import AccuracyFacts, TaskFacts
from planforge.steps.auto.tune import CandidateFacts

_TASK_DETAILS = ("drop, 95%", "samples", "lost boxes")
_COLUMNS = (
    *("model", "variant", "target", "state", "precision", "size"),
    *("metric", *_TASK_DETAILS, "accuracy", "SNR", "latency", "engine"),
)


def print_engines_as_json(engines: Sequence[EngineReport]) -> None:
    """`accuracy` has only the figures that were taken, as in a release."""
    print_json({"engines": [vars(e) | {"accuracy": e.accuracy and e.accuracy.stored()} for e in engines]})


def print_engines(engines: Sequence[EngineReport], states: Sequence[str]) -> None:
    print_table(_COLUMNS, map(_row, engines, states), optional=_TASK_DETAILS)
    for engine in engines:
        if len(engine.candidates) > 1:
            say()
            print_candidates(str(engine), engine.candidates)
    notes: dict[str, list[str]] = {}
    for engine in engines:
        for note in [*engine.reasons, *_remarks(engine.accuracy), *engine.notes]:
            notes.setdefault(note, []).append(str(engine))
    if notes:
        say()
    for note, names in notes.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        say(f"{', '.join(names[:3])}{more}: {note}")
    _print_devices(engines)


def print_candidates(whose: str, candidates: Sequence[CandidateFacts]) -> None:
    say(f"The candidates of {whose}:")
    rows = (
        (
            each.name,
            each.precision,
            each.verdict,
            _latency(each.latency_ms),
            "chosen: " * each.chosen + each.reason,
        )
        for each in candidates
    )
    print_table(("candidate", "precision", "accuracy", "raced", "why"), rows)


def _latency(milliseconds: float | None) -> str | None:
    return None if milliseconds is None else f"{milliseconds:.3f} ms"


def _print_devices(engines: Sequence[EngineReport]) -> None:
    known = {each.target: (each.runtime, each.gpu, each.device_seen) for each in engines if each.device_seen}
    if known:
        say()
    for target, (runtime, gpu, seen) in known.items():
        gpu = gpu or "no GPU, so accuracy is simulated and latency is not measured"
        say(f"{target}: {runtime}, {gpu} (seen {age(datetime.fromisoformat(seen))})")


def _row(engine: EngineReport, state: str) -> list[object]:
    accuracy = engine.accuracy
    task = accuracy.task if accuracy else None
    return [
        *(engine.model, engine.variant, engine.target, state, engine.precision),
        None if engine.bytes is None else size(engine.bytes),
        *_task_cells(task),
        accuracy.summary if accuracy and accuracy.verdict else None,
        f"{accuracy.snr_db:.1f} dB" if accuracy and accuracy.snr_db is not None and not task else None,
        _latency(engine.latency_ms),
        engine.sha256 and engine.sha256[:12],
    ]


def _task_cells(task: TaskFacts | None) -> list[str | None]:
    if not task:
        return [None] * (1 + len(_TASK_DETAILS))
    lost = None if task.lost_boxes is None else f"{task.lost_boxes:.1%}"
    return [task.headline, task.drop_range, task.sample_count, lost]


def _remarks(accuracy: AccuracyFacts | None) -> list[str]:
    if not accuracy:
        return []
    notes = accuracy.notes if accuracy.task else ()
    advice = accuracy.warnings if accuracy.verdict == "fail" else ()
    return list(dict.fromkeys([*accuracy.failures, *notes, *advice]))
