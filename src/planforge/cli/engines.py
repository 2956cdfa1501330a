"""Engines' statuses as JSON and as a table. The JSON fields are a public contract."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from planforge.cli.terminal import age, print_table, say
from planforge.planning.build import BuildResult
from planforge.planning.status import EngineStatus
from planforge.reports.text import size
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep, TaskFacts
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.engine import EngineFacts, EngineStep, graph_id
from planforge.store.manifest import Manifest
from planforge.store.store import Store

_TASK_DETAILS = ("drop, 95%", "samples", "lost boxes")
_COLUMNS = (
    *("model", "variant", "target", "state", "precision", "size"),
    *("metric", *_TASK_DETAILS, "accuracy", "SNR", "latency", "engine"),
)


def status_entry(store: Store, status: EngineStatus) -> dict[str, Any]:
    spec, engine = status.spec, status.engine
    fingerprint = status.device.device.fingerprint if status.device else None
    graph = _graph_of(store, status)
    built, converted = engine and EngineFacts.of(engine), graph and ConvertFacts.of(graph)
    accuracy, benchmark = status.current.get(AccuracyStep), status.benchmark
    return {
        "model": spec.model,
        "variant": spec.variant,
        "target": spec.target,
        "runtime": fingerprint.version if fingerprint else None,
        "device_seen": status.device.seen.isoformat() if status.device else None,
        "state": status.state,
        "reasons": status.reasons,
        "path": _path(store, engine, "engine"),
        "sha256": engine.outputs["engine"] if engine else None,
        "bytes": built.bytes if built else None,
        "precision": converted.precision if converted else None,
        "graph": _path(store, graph, "graph"),
        "calibration_cache": _path(store, graph, "calibration_cache"),
        "build_seconds": built.build_seconds if built else None,
        "warnings": [warning for made in (converted, built) if made for warning in made.warnings],
        "notes": list(status.notes),
        "typing": built.typing if built else None,
        "accuracy": accuracy.facts if accuracy else None,
        "latency_ms": status.timing.compute.p50 if status.timing else None,
        "no_latency": benchmark.reason if benchmark else None,
    }


def build_entry(store: Store, result: BuildResult) -> dict[str, Any]:
    entry = status_entry(store, result.status) | {"action": result.action}
    if result.failure and result.failure.message not in result.status.reasons:
        entry["reasons"] = [result.failure.message]
    return entry


def print_engines(store: Store, statuses: Sequence[EngineStatus], states: Sequence[str]) -> None:
    print_table(_COLUMNS, map(partial(_row, store), statuses, states), optional=_TASK_DETAILS)
    notes: dict[str, list[str]] = {}
    for status in statuses:
        for note in [*status.reasons, *_remarks(status.accuracy), *status.notes]:
            notes.setdefault(note, []).append(str(status.spec))
    if notes:
        say()
    for note, engines in notes.items():
        more = f" and {len(engines) - 3} more" if len(engines) > 3 else ""
        say(f"{', '.join(engines[:3])}{more}: {note}")
    _print_devices(statuses)


def _print_devices(statuses: Sequence[EngineStatus]) -> None:
    known = {status.spec.target: status.device for status in statuses if status.device}
    if known:
        say()
    for target, found in known.items():
        device = found.device.fingerprint
        gpu = device.gpu or "no GPU, so accuracy is simulated and latency is not measured"
        say(f"{target}: {device.version}, {gpu} (seen {age(found.seen)})")


def _row(store: Store, status: EngineStatus, state: str) -> list[object]:
    spec, engine, accuracy = status.spec, status.engine, status.accuracy
    graph, timing = _graph_of(store, status), status.timing
    task = accuracy.task if accuracy else None
    return [
        *(spec.model, spec.variant, spec.target, state),
        graph and ConvertFacts.of(graph).precision,
        engine and size(EngineFacts.of(engine).bytes),
        *_task_cells(task),
        accuracy.summary if accuracy and accuracy.verdict else None,
        f"{accuracy.snr_db:.1f} dB" if accuracy and accuracy.snr_db is not None and not task else None,
        timing and f"{timing.compute.p50:.3f} ms",
        engine and engine.outputs["engine"][:12],
    ]


def _task_cells(task: TaskFacts | None) -> list[str | None]:
    if not task:
        return [None] * (1 + len(_TASK_DETAILS))
    lost = None if task.lost_boxes is None else f"{task.lost_boxes:.1%}"
    return [task.headline, task.drop_range, task.sample_count, lost]


def _remarks(accuracy: AccuracyFacts | None) -> list[str]:
    return [*accuracy.failures, *(accuracy.notes if accuracy.task else ())] if accuracy else []


def _graph_of(store: Store, status: EngineStatus) -> Manifest | None:
    if EngineStep in status.current:
        return status.current[ConvertStep]
    return store.readable(graph_id(status.engine)) if status.engine else None


def _path(store: Store, manifest: Manifest | None, role: str) -> str | None:
    digest = manifest.outputs.get(role) if manifest else None
    return str(store.objects.path(digest)) if digest and store.holds(digest) else None
