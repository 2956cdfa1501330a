"""All that is known of how an engine was made, as one JSON document."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict

from planforge.datasets.formats import PICTURES, format_of
from planforge.datasets.settings import ImageSettings
from planforge.lineage.ancestry import Ancestry, sample_title
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.benchmark import BenchmarkStep
from planforge.steps.calibrate import CalibrateFacts, CalibrateStep
from planforge.steps.core.keys import keyed
from planforge.steps.core.records import inputs_of
from planforge.steps.engine import EngineConfig, EngineFacts, graph_id
from planforge.steps.prepare import PrepareStep
from planforge.steps.statistics import SamplesFacts, StatisticsStep
from planforge.store.documents import plain
from planforge.store.manifest import Manifest
from planforge.store.store import Store


class CalibrationLineage(TypedDict):
    method: str | None
    cache: str | None
    imported_cache: str | None
    dataset: str | None
    preprocessing: dict[str, Any] | None
    skipped: dict[str, str]
    samples: list[dict[str, str | None]]


class Lineage(TypedDict, total=False):
    """It has every field or, for a file that has no record, none."""

    engine: str
    model: str
    variant: str | None
    target: str | None
    precision: str
    onnx: str
    external_data: dict[str, str]
    origins: dict[str, str]
    plugins: list[dict[str, Any]]
    calibration: CalibrationLineage | None
    preprocessing: dict[str, Any] | None
    graph: str
    settings: dict[str, Any]
    timing_cache: dict[Literal["read", "left"], str | None]
    device: dict[str, Any]
    tensorrt: str
    accuracy: dict[str, Any] | None
    latency: dict[str, Any] | None
    created: str
    run: str | None
    libraries: dict[str, str]
    manifests: dict[str, str]


def findings(ancestry: Ancestry, engines: Iterable[Manifest]) -> list[Manifest]:
    """The accuracy checks and benchmarks of some builds, oldest first."""
    found = (ancestry.manifest(each) for engine in engines for each in ancestry.store.findings(engine))
    return sorted(found, key=lambda step: step.created)


def summarise(ancestry: Ancestry, engine: Manifest, judged: Iterable[Manifest]) -> Lineage:
    """An engine's lineage. `judged` are its accuracy checks and benchmarks; the last of each kind counts."""
    line = ancestry.line(engine)
    steps: dict[str, Manifest] = {step.slot.kind: step for step in (*line, *judged)}
    graph = ancestry.manifest(graph_id(engine))
    accuracy, benchmark = steps.get(AccuracyStep.kind), steps.get(BenchmarkStep.kind)
    prepared = steps[PrepareStep.kind]
    files, config = prepared.files, EngineConfig.of(engine)
    settings = {name: value for name, value in graph.settings.items() if name != "device"}
    return {
        "engine": engine.outputs["engine"],
        "model": engine.slot.model,
        "variant": engine.slot.variant,
        "target": engine.slot.target,
        "precision": EngineFacts.of(engine).precision,
        "onnx": files["onnx"],
        "external_data": {role.partition(":")[2]: digest for role, digest in files.items() if role != "onnx"},
        "origins": {file.sha256: file.origin for file in ancestry.files(prepared) if file.origin},
        "plugins": keyed(config.libraries),
        "calibration": _calibration(ancestry.store, steps, graph),
        "preprocessing": preprocessing(ancestry.store, accuracy) if accuracy else None,
        "graph": graph.outputs["graph"],
        "settings": settings | {"builder": keyed(config.options)},
        "timing_cache": {
            "read": engine.state.get("timing_cache_read"),
            "left": engine.state.get("timing_cache"),
        },
        "device": keyed(config.device),
        "tensorrt": config.device.version,
        "accuracy": accuracy.facts | {"manifest": accuracy.id} if accuracy else None,
        "latency": benchmark.facts | {"manifest": benchmark.id} if benchmark else None,
        "created": engine.created,
        "run": engine.run,
        "libraries": engine.libraries,
        "manifests": {step.slot.kind: step.id for step in (*line, graph)},
    }


def preprocessing(store: Store, step: Manifest) -> dict[str, Any]:
    """How a step turned pictures into each input, with the defaults filled in."""
    listed = (
        store.records.get(record)["samples"] for role, record in step.datasets.items() if role != "expected"
    )
    pictures = any(format_of(sample["name"]) is PICTURES for samples in listed for sample in samples)
    return {
        each.name: plain(each.image or ImageSettings())
        | {"channels": "first" if each.channel_axis == -3 else "last"}
        for each in inputs_of(step)
        if each.channel_axis and each.value is None and (each.image or pictures)
    }


def _calibration(store: Store, steps: dict[str, Manifest], graph: Manifest) -> CalibrationLineage | None:
    """How an engine was calibrated. FP16 may have samples but no cache, and an imported cache no samples."""
    statistics, ranges = steps.get(StatisticsStep.kind), steps.get(CalibrateStep.kind)
    reader = next((step for step in (statistics, ranges) if step and step.datasets), None)
    if not (ranges or reader):
        return None
    listing = (
        store.records.get(reader.datasets["calibration"]) if reader else {"dataset": None, "samples": []}
    )
    return {
        "method": CalibrateFacts.of(ranges).method if ranges else None,
        "cache": graph.outputs.get("calibration_cache"),
        "imported_cache": ranges.files.get("cache") if ranges else None,
        "dataset": listing["dataset"],
        "preprocessing": preprocessing(store, reader) if reader else None,
        "skipped": SamplesFacts.of(reader).skipped if reader else {},
        "samples": [
            {"name": sample_title(sample), "input": port or None, "sha256": digest}
            for sample in listing["samples"]
            for port, digest in sample["files"].items()
        ],
    }
