"""Engines' statuses as JSON and as a table. The JSON fields are a public contract."""

from collections.abc import Sequence
from typing import Any

from planforge.cli.output import age, print_table, say
from planforge.planning.build import BuildResult
from planforge.planning.status import EngineStatus
from planforge.reports.wording import size
from planforge.store.manifest import Manifest
from planforge.store.store import Store

Entry = dict[str, Any]


def status_entry(store: Store, status: EngineStatus) -> Entry:
    spec, engine = status.spec, status.engine
    fingerprint = status.device.device.fingerprint if status.device else None
    graph = status.current.get("graph") if "engine" in status.current else _graph_of(store, engine)
    accuracy, benchmark = status.current.get("accuracy"), status.current.get("benchmark")
    measurements = benchmark.facts["measurements"] if benchmark else []
    return {
        "model": spec.model,
        "variant": spec.variant,
        "target": spec.target,
        "runtime": f"{fingerprint.runtime} {fingerprint.tensorrt}" if fingerprint else None,
        "device_seen": status.device.seen.isoformat() if status.device else None,
        "state": status.state,
        "reasons": status.reasons,
        "path": _path(store, engine, "engine"),
        "sha256": engine.outputs["engine"] if engine else None,
        "bytes": engine.facts["bytes"] if engine else None,
        "precision": graph.facts["precision"] if graph else None,
        "graph": _path(store, graph, "graph"),
        "calibration_cache": _path(store, graph, "calibration_cache"),
        "build_seconds": engine.facts["build_seconds"] if engine else None,
        "warnings": [warning for made in (graph, engine) if made for warning in made.facts["warnings"]],
        "notes": list(status.notes),
        "typing": engine.facts.get("typing") if engine else None,
        "accuracy": accuracy.facts if accuracy else None,
        "latency_ms": measurements[0]["compute"]["p50"] if measurements else None,
        "no_latency": benchmark.facts["reason"] if benchmark else None,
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
        say(f"{target}: {device.runtime} {device.tensorrt}, {gpu} (seen {age(found.seen)})")


def _row(entry: Entry) -> list[object]:
    accuracy = entry["accuracy"] or {}
    judged = (
        accuracy.get("verdict")
        and f"{accuracy['verdict']} ({accuracy['basis']}, {accuracy['data'].replace('_', ' ')})"
    )
    return [
        *(entry[name] for name in ("model", "variant", "target")),
        entry.get("action", entry["state"]),
        entry["precision"],
        entry["bytes"] and size(entry["bytes"]),
        judged,
        None if accuracy.get("snr_db") is None else f"{accuracy['snr_db']:.1f} dB",
        entry["latency_ms"] and f"{entry['latency_ms']:.3f} ms",
        entry["sha256"] and entry["sha256"][:12],
    ]


def _graph_of(store: Store, engine: Manifest | None) -> Manifest | None:
    return store.readable(engine.graph_id) if engine else None


def _path(store: Store, manifest: Manifest | None, role: str) -> str | None:
    digest = manifest.outputs.get(role) if manifest else None
    return str(store.objects.path(digest)) if digest and store.holds(digest) else None
