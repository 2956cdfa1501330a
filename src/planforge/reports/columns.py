"""Reading the table's columns out of manifests."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from planforge.precision.formats import FORMATS
from planforge.precision.summary import UNKNOWN
from planforge.reports.row import Row
from planforge.reports.subjects import Subject
from planforge.store.manifest import Manifest

Columns = dict[str, Any]


def rows_of(subject: Subject) -> list[Row]:
    """A row for each timed shape, or one with no timings. A subject's gap is for the caller to lay over."""
    slot, results = subject.slot, subject.results
    shared: Columns = {
        "kind": "baseline" if slot.kind == "baseline" else "engine",
        "model": slot.model,
        "variant": slot.variant,
        "target": slot.target,
        "asked_precision": subject.precision,
    }
    if "engine" in results:
        shared |= _engine(results["engine"], results["graph"])
    if "accuracy" in results:
        shared |= _accuracy(results["accuracy"].facts)
    timed = results.get(slot.kind)
    if timed is None:
        return [Row(**shared, status="missing")]
    shared |= {"recorded_at": timed.created, "manifest": timed.id}
    if slot.kind == "baseline":
        return [Row(**shared, **_baseline(timed, subject.first_input), status="measured")]
    measured = [
        Row(**shared, **_measurement(each, results["engine"]), status="measured")
        for each in timed.facts["measurements"]
    ]
    return measured or [Row(**shared, status="no_gpu", reason=timed.facts["reason"])]


def _engine(engine: Manifest, graph: Manifest) -> Columns:
    device = engine.settings["device"]
    return {
        "runtime": f"{device['runtime']} {device['tensorrt']}",
        "precision": engine.facts["precision"],
        **_shares(engine.facts["shares"], graph.facts["shares"]),
        "lifted_layers": graph.facts["lifted"],
        "engine_bytes": engine.facts["bytes"],
        "build_seconds": engine.facts["build_seconds"],
        "warm_build": engine.facts["warm"],
        "engine_sha256": engine.outputs["engine"],
    }


def _shares(built: Mapping[str, float], planned: Mapping[str, float]) -> Columns:
    """An engine cannot be inspected without a GPU, and some do not say what any of their layers run in."""
    basis, shares = ("engine", built) if built.keys() - {UNKNOWN} else ("planned", planned)
    if not shares:
        return {}
    return {
        "share_basis": basis,
        **{f"share_{name}": shares.get(name, 0.0) for name in FORMATS},
        "share_other": sum((share for name, share in shares.items() if name not in FORMATS), 0.0),
    }


def _accuracy(facts: Mapping[str, Any]) -> Columns:
    return {
        "accuracy": facts["verdict"],
        "accuracy_basis": facts["basis"],
        "accuracy_data": facts["data"],
        "accuracy_samples": facts.get("samples"),
        "accuracy_failures": "; ".join(facts["failures"]) or None,
        **{name: facts.get(name) for name in ("cosine", "snr_db", "top1_agreement", "top1", "top1_drop")},
    }


def _measurement(facts: Mapping[str, Any], engine: Manifest) -> Columns:
    alike = ("load_seconds", "gpu", "sm_clock_mhz", "memory_clock_mhz", "power_mode", "unstable")
    # A manifest's keys are sorted, so the layers and the inputs have lost their order.
    first_input = next((facts["shapes"][spec["name"]] for spec in engine.facts["inputs"]), ())
    slowest = sorted(facts["slowest_layers"].items(), key=lambda layer: -layer[1])
    return {
        **_timing(facts, facts["throughput"], first_input),
        **_latency("compute", facts),
        **{name: facts[name] for name in alike},
        "device_memory_bytes": facts["device_memory"],
        "slowest_layers": json.dumps(dict(slowest)) if slowest else None,
        "timed_data": facts["data"],
    }


def _baseline(baseline: Manifest, first_input: str | None) -> Columns:
    facts = baseline.facts
    return {
        **_timing(facts, 1000 / facts["end_to_end"]["mean"], facts["shapes"].get(first_input, ())),
        "runtime": f"onnxruntime {baseline.libraries['onnxruntime']}",
        "precision": "fp32",
        "timed_data": "generated",
    }


def _timing(facts: Mapping[str, Any], queries_per_second: float, first_input: Sequence[int]) -> Columns:
    shapes: dict[str, Sequence[int]] = facts["shapes"]
    batch_size = first_input[0] if first_input else 1
    return {
        "shapes": " ".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()),
        "batch_size": batch_size,
        **_latency("end_to_end", facts),
        "queries_per_second": queries_per_second,
        "frames_per_second": queries_per_second * batch_size,
        "iterations": facts["iterations"],
        "method": facts["method"],
    }


def _latency(span: str, facts: Mapping[str, Any]) -> Columns:
    return {f"{span}_{figure}_ms": value for figure, value in facts[span].items()}
