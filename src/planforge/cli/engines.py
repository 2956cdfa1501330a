"""Engines' statuses as JSON and as a table. The JSON fields are a public contract."""

from collections.abc import Sequence
from typing import Any

from planforge.cli.terminal import age, print_table, say
from planforge.planning.build import BuildResult
from planforge.planning.status import EngineStatus
from planforge.reports.text import size
from planforge.steps.accuracy import AccuracyFacts
from planforge.steps.convert import ConvertFacts
from planforge.steps.engine import EngineFacts, graph_id
from planforge.store.manifest import Manifest
from planforge.store.store import Store

Entry = dict[str, Any]


def status_entry(store: Store, status: EngineStatus) -> Entry:
    spec, engine = status.spec, status.engine
    fingerprint = status.device.device.fingerprint if status.device else None
    graph = status.current.get("graph") if "engine" in status.current else _graph_of(store, engine)
    built, converted = engine and EngineFacts.of(engine), graph and ConvertFacts.of(graph)
    accuracy, benchmark = status.current.get("accuracy"), status.benchmark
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
        "latency_ms": benchmark.measurements[0].compute.p50 if benchmark and benchmark.measurements else None,
        "no_latency": benchmark.reason if benchmark else None,
    }


def build_entry(store: Store, result: BuildResult) -> Entry:
    entry = status_entry(store, result.status) | {"action": result.action}
    if result.failure and result.failure.message not in entry["reasons"]:
        entry["reasons"] = [result.failure.message]
    return entry


def print_engines(entries: Sequence[Entry]) -> None:
    columns = [
        "model",
        "variant",
        "target",
        "state",
        "precision",
        "size",
        "accuracy",
        "SNR",
        "latency",
        "engine",
    ]
    print_table(columns, map(_row, entries))
    notes: dict[str, list[str]] = {}
    for entry in entries:
        for note in [*entry["reasons"], *(entry["accuracy"] or {}).get("failures", ()), *entry["notes"]]:
            notes.setdefault(note, []).append(f"{entry['model']}/{entry['variant']} for {entry['target']}")
    if notes:
        say()
    for note, engines in notes.items():
        more = f" and {len(engines) - 3} more" if len(engines) > 3 else ""
        say(f"{', '.join(engines[:3])}{more}: {note}")


def print_devices(statuses: Sequence[EngineStatus]) -> None:
    known = {status.spec.target: status.device for status in statuses if status.device}
    if known:
        say()
    for target, found in known.items():
        device = found.device.fingerprint
        gpu = device.gpu or "no GPU, so accuracy is simulated and latency is not measured"
        say(f"{target}: {device.version}, {gpu} (seen {age(found.seen)})")


def _row(entry: Entry) -> list[object]:
    accuracy = AccuracyFacts.model_validate(entry["accuracy"]) if entry["accuracy"] else None
    return [
        *(entry[name] for name in ("model", "variant", "target")),
        entry.get("action", entry["state"]),
        entry["precision"],
        entry["bytes"] and size(entry["bytes"]),
        accuracy.summary if accuracy and accuracy.verdict else None,
        f"{accuracy.snr_db:.1f} dB" if accuracy and accuracy.snr_db is not None else None,
        entry["latency_ms"] and f"{entry['latency_ms']:.3f} ms",
        entry["sha256"] and entry["sha256"][:12],
    ]


def _graph_of(store: Store, engine: Manifest | None) -> Manifest | None:
    return store.readable(graph_id(engine)) if engine else None


def _path(store: Store, manifest: Manifest | None, role: str) -> str | None:
    digest = manifest.outputs.get(role) if manifest else None
    return str(store.objects.path(digest)) if digest and store.holds(digest) else None
