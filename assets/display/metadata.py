"""Steps' results, as Dagster shows them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dagster as dg

from planforge.assets.display.task_metadata import class_rows, task_figures
from planforge.lineage.ancestry import Ancestry
from planforge.lineage.summary import summarise
from planforge.reports.text import size
from planforge.runtime.messages import TensorSpec
from planforge.sources.files import contents_digest
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep, verdict_of
from planforge.steps.auto.tune import TuneFacts, TuneStep
from planforge.steps.benchmark import BenchmarkFacts, BenchmarkStep
from planforge.steps.calibrate import CalibrateStep
from planforge.steps.convert import ConvertStep, summary_of
from planforge.steps.core.records import CheckFacts
from planforge.steps.engine import EngineConfig, EngineFacts, EngineStep
from planforge.steps.registry import STEPS
from planforge.store.documents import plain
from planforge.store.manifest import Manifest
from planforge.store.store import Store

Metadata = dict[str, Any]


def table(rows: Sequence[Mapping[str, Any]]) -> dg.TableMetadataValue:
    """Dagster shows a table's cells as text, where Markdown would run what users wrote."""
    columns = [dg.TableColumn(name) for name in rows[0]] if rows else []
    return dg.MetadataValue.table([dg.TableRecord(dict(row)) for row in rows], dg.TableSchema(columns))


def tensors(specs: Iterable[TensorSpec]) -> dg.TableMetadataValue:
    return table([{**vars(spec), "shape": _shape(spec.shape)} for spec in specs])


def metadata_of(store: Store, manifest: Manifest) -> Metadata:
    """Any step's main file and plain facts, and for some steps more."""
    kind = STEPS[manifest.slot.kind]
    more = {
        TuneStep: _race,
        ConvertStep: _graph,
        EngineStep: _engine,
        AccuracyStep: _accuracy,
        BenchmarkStep: _benchmark,
    }
    shown = {
        **(_task(store, manifest) if kind is AccuracyStep else {}),
        **_file(store, manifest.outputs.get(kind.output or "")),
        **{name: value for name, value in manifest.facts.items() if isinstance(value, str | int | float)},
        **(more[kind](store, manifest) if kind in more else {}),
        "warnings": "\n".join(kind.facts.of(manifest).warnings) or None,
        "seconds": manifest.seconds,
        "manifest": manifest.id,
    }
    return {name: value for name, value in shown.items() if value is not None}


def verdict_line(check: Manifest | None) -> str:
    if check is None:
        return "not checked yet"
    facts = CheckFacts.of(check)
    verdict: str = facts.verdict or "no verdict"
    if check.slot.kind == AccuracyStep.kind and facts.verdict:
        accuracy = AccuracyFacts.of(check)
        verdict = f"{accuracy.outcome} ({accuracy.basis}, on {accuracy.data} data)".replace("_", "-")
    return "; ".join([verdict, *facts.failures])


def state_metadata(store: Store, manifest: Manifest, role: str) -> Metadata:
    digest = manifest.state.get(role)
    if digest is None or not store.holds(digest):
        return {"empty": "There is none yet. On TensorRT-RTX it takes a GPU to fill."}
    return {**_file(store, digest), "started_warm": f"{role}_read" in manifest.state}


def _file(store: Store, digest: str | None) -> Metadata:
    if digest is None:
        return {}
    path = store.objects.path(digest)
    return {"path": dg.MetadataValue.path(path), "sha256": digest, **sized(path.stat().st_size)}


def sized(count: int) -> Metadata:
    """One to read, and one for the UI to plot."""
    return {"size": size(count), "bytes": count}


def origin(store: Store, engine: Manifest) -> Metadata:
    """What an engine was itself made from. The graph around it shows only each asset's latest."""
    ancestry = Ancestry(store)
    known = summarise(ancestry, engine, ())
    calibration, device = known["calibration"], known["device"]
    line = ancestry.line(engine)
    read = (step.datasets.get("calibration") for step in line)
    caches = (step.outputs[step.slot.kind] for step in line if step.slot.kind == CalibrateStep.kind)
    listing = next((store.records.get(record) for record in read if record), None)
    return {
        "from ONNX": known["onnx"],
        "from dataset": listing
        and f"{contents_digest(listing)} ({len(listing['samples'])} of {listing['dataset']})",
        "from cache": next(caches, None),
        "cache as written for the target": calibration and calibration["cache"],
        "TensorRT": known["tensorrt"],
        "device": device.get("jetson") or device.get("gpu") or "no GPU",
    }


def _race(store: Store, manifest: Manifest) -> Metadata:
    internal = dict.fromkeys(("base", "graph", "engine"))  # the last two would pass for the files' digests
    return {**internal, "candidates": table(plain(TuneFacts.of(manifest).candidates))}


def _graph(store: Store, manifest: Manifest) -> Metadata:
    summary = summary_of(store, manifest)
    lifted = table(plain(summary.lifted)) if summary.lifted else None
    return {"compute": _shares(summary.shares), "lifted_layers": lifted}


def _engine(store: Store, manifest: Manifest) -> Metadata:
    facts = EngineFacts.of(manifest)
    unasked = facts.unasked_fp32
    return {
        **origin(store, manifest),
        "runtime": EngineConfig.of(manifest).device.version,
        "compute": _shares(facts.shares),
        "unasked_fp32": table([{"layer": name} for name in unasked]) if unasked else None,
        "inputs": tensors(facts.inputs),
        "outputs": tensors(facts.outputs),
    }


def _task(store: Store, manifest: Manifest) -> Metadata:
    if not (task := AccuracyFacts.of(manifest).task):
        return {}
    metric = verdict_of(store, manifest).task
    classes = class_rows(metric.by_class if metric else ())
    return {**task_figures(task), "worst_classes": table(classes) if classes else None}


def _accuracy(store: Store, manifest: Manifest) -> Metadata:
    if not AccuracyFacts.of(manifest).verdict:
        return {}
    return {"by_output": dg.MetadataValue.json(plain(verdict_of(store, manifest).outputs))}


def _benchmark(store: Store, manifest: Manifest) -> Metadata:
    measurements = BenchmarkFacts.of(manifest).measurements
    if not measurements:
        return {}
    rows = [
        {
            "shapes": ", ".join(map(_shape, each.shapes.values())),
            "compute p50 (ms)": round(each.compute.p50, 4),
            "compute p99 (ms)": round(each.compute.p99, 4),
            "end to end p50 (ms)": round(each.end_to_end.p50, 4),
            "queries per second": round(each.throughput, 1),
            "unstable": each.unstable,
        }
        for each in measurements
    ]
    first = measurements[0]
    return {"compute_ms": first.compute.p50, "gpu": first.gpu, "method": first.method, "timings": table(rows)}


def _shares(shares: Mapping[str, float]) -> str | None:
    return ", ".join(f"{share:.0%} {name}" for name, share in shares.items()) or None


def _shape(sizes: Iterable[int | str | None]) -> str:
    return "x".join("?" if each is None else str(each) for each in sizes)
