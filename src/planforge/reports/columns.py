"""Reading the table's columns out of manifests."""

import json
from collections.abc import Mapping
from typing import Any

from planforge.precision.formats import FORMATS
from planforge.precision.summary import UNKNOWN
from planforge.reports.row import Row
from planforge.reports.subjects import Subject
from planforge.reports.text import one_line
from planforge.runtime.messages import Latency, Measurement, Shape
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep, TaskFacts
from planforge.steps.baseline import BaselineFacts, BaselineStep
from planforge.steps.benchmark import BenchmarkFacts
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.engine import EngineConfig, EngineFacts, EngineStep
from planforge.store.manifest import Manifest

Columns = dict[str, Any]


def rows_of(subject: Subject) -> list[Row]:
    """A row for each timed shape, or one with no timings. The caller applies the subject's `gap`."""
    slot, results = subject.slot, subject.results
    shared: Columns = {
        "kind": "baseline" if slot.kind == BaselineStep.kind else "engine",
        "model": slot.model,
        "variant": slot.variant,
        "target": slot.target,
        "asked_precision": subject.precision,
    }
    if EngineStep in results:
        shared |= _engine(results[EngineStep], ConvertFacts.of(results[ConvertStep]))
    if AccuracyStep in results:
        shared |= _accuracy(AccuracyFacts.of(results[AccuracyStep]))
    if not (timed := subject.timed):
        return [Row(**shared, status="missing")]
    shared |= {"recorded_at": timed.created, "manifest": timed.id}
    if slot.kind == BaselineStep.kind:
        return [Row(**shared, **_baseline(timed, subject.first_input), status="measured")]
    benchmark = BenchmarkFacts.of(timed)
    measured = [
        Row(**shared, **_measurement(each, results[EngineStep]), status="measured")
        for each in benchmark.measurements
    ]
    return measured or [Row(**shared, status="no_gpu", reason=benchmark.reason)]


def _engine(engine: Manifest, graph: ConvertFacts) -> Columns:
    facts = EngineFacts.of(engine)
    return {
        "runtime": EngineConfig.of(engine).device.version,
        "precision": facts.precision,
        **_shares(facts.shares, graph.shares),
        "lifted_layers": graph.lifted,
        "engine_layers": facts.layers,
        "reformats": facts.reformats,
        "unasked_fp32_layers": None if facts.unasked_fp32 is None else len(facts.unasked_fp32),
        "engine_bytes": facts.bytes,
        "build_seconds": facts.build_seconds,
        "warm_build": facts.warm,
        "engine_sha256": engine.outputs["engine"],
    }


def _shares(built: Mapping[str, float], planned: Mapping[str, float]) -> Columns:
    """Shares of compute by precision: the engine's own or, where it could not be inspected, the planned."""
    basis, shares = ("engine", built) if built.keys() - {UNKNOWN} else ("planned", planned)
    if not shares:
        return {}
    return {
        "share_basis": basis,
        **{f"share_{name}": shares.get(name, 0.0) for name in FORMATS},
        "share_other": sum((share for name, share in shares.items() if name not in FORMATS), 0.0),
    }


def _accuracy(facts: AccuracyFacts) -> Columns:
    return {
        "accuracy": facts.verdict,
        "accuracy_basis": facts.basis,
        "accuracy_data": facts.data,
        "accuracy_samples": facts.samples,
        "accuracy_failures": "; ".join(facts.failures) or None,
        **facts.model_dump(include={"cosine", "snr_db", "top1_agreement", "top1", "top1_drop"}),
        "accuracy_notes": "\n".join(map(one_line, facts.notes)) or None,
        **(_task(facts.task) if facts.task else {}),
    }


def _task(task: TaskFacts) -> Columns:
    low, high = task.interval or (None, None)
    return {
        "task_metric": task.metric,
        "task_against": task.against,
        **({} if task.is_estimate else {"task_value": task.value, "task_reference": task.reference}),
        "task_drop": task.drop,
        "task_drop_low": low,
        "task_drop_high": high,
        "task_samples": task.samples,
        "lost_boxes": task.lost_boxes,
    }


def _measurement(timed: Measurement, engine: Manifest) -> Columns:
    alike = ("load_seconds", "gpu", "sm_clock_mhz", "memory_clock_mhz", "power_mode", "unstable")
    # A manifest's keys are sorted, so the layers and the inputs have lost their order.
    first_input = next((timed.shapes[spec.name] for spec in EngineFacts.of(engine).inputs), ())
    slowest = sorted(timed.slowest_layers.items(), key=lambda layer: -layer[1])
    return {
        **_timing(timed, timed.throughput, first_input),
        **_latency("compute", timed.compute),
        **{name: getattr(timed, name) for name in alike},
        "device_memory_bytes": timed.device_memory,
        "slowest_layers": json.dumps(dict(slowest)) if slowest else None,
        "timed_data": timed.data,
    }


def _baseline(baseline: Manifest, first_input: str | None) -> Columns:
    facts = BaselineFacts.of(baseline)
    return {
        **_timing(facts, 1000 / facts.end_to_end.mean, facts.shapes.get(first_input or "", ())),
        "runtime": f"onnxruntime {baseline.libraries['onnxruntime']}",
        "precision": "fp32",
        "timed_data": "generated",
    }


def _timing(timed: Measurement | BaselineFacts, queries_per_second: float, first_input: Shape) -> Columns:
    batch_size = first_input[0] if first_input else 1
    return {
        "shapes": " ".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in timed.shapes.items()),
        "batch_size": batch_size,
        **_latency("end_to_end", timed.end_to_end),
        "queries_per_second": queries_per_second,
        "frames_per_second": queries_per_second * batch_size,
        "iterations": timed.iterations,
        "method": timed.method,
    }


def _latency(span: str, latency: Latency) -> Columns:
    return {f"{span}_{figure}_ms": value for figure, value in vars(latency).items()}
