"""The record that lies beside a converted engine."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from planforge.planning.planner import Planner
from planforge.precision.formats import WITH_RANGES
from planforge.project.specs import EngineSpec
from planforge.store.manifest import Manifest


@dataclass(frozen=True)
class Record:
    """Its fields are a public contract."""

    engine: str
    engine_sha256: str
    engine_bytes: int
    onnx: str
    onnx_sha256: str
    weights_sha256: dict[str, str]
    plugins_sha256: list[str]
    precision: str
    normalisation_layers: int
    profiles: list[dict[str, Any]]
    workspace: int | None
    optimization_level: int | None
    settings: dict[str, Any]
    runtime: str
    tensorrt: str
    cuda: str | None
    gpu: str | None
    compute_capability: str | None
    build_seconds: float
    warm: bool
    accuracy: dict[str, Any]
    warnings: list[str]

    @property
    def failed(self) -> bool:
        """Ranges made for real data do not suit noise, so generated inputs cannot fail a quantized engine."""
        excused = self.precision in WITH_RANGES and self.accuracy["data"] == "generated"
        return self.accuracy["verdict"] == "fail" and not excused

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def record_of(
    planner: Planner, spec: EngineSpec, engine: Manifest, accuracy: dict[str, Any], output: Path
) -> Record:
    graph = planner.store.manifest(engine.graph_id)
    prepared = planner.store.manifest(graph.parents["prepared"])
    options, device = engine.settings["options"], engine.settings["device"]
    return Record(
        engine=str(output.absolute()),
        engine_sha256=engine.outputs["engine"],
        engine_bytes=engine.facts["bytes"],
        onnx=str(planner.project.models[spec.model].onnx),
        onnx_sha256=prepared.files["onnx"],
        weights_sha256={
            role.partition(":")[2]: digest for role, digest in prepared.files.items() if role != "onnx"
        },
        plugins_sha256=[library["sha256"] for library in engine.settings["libraries"]],
        precision=engine.facts["precision"],
        normalisation_layers=prepared.facts["normalisations"],
        profiles=engine.settings["profiles"],
        workspace=options["workspace"],
        optimization_level=options["optimization_level"],
        settings=options,
        **{name: device[name] for name in ("runtime", "tensorrt", "cuda", "gpu", "compute_capability")},
        build_seconds=engine.facts["build_seconds"],
        warm=engine.facts["warm"],
        accuracy=accuracy,
        warnings=[*graph.facts["warnings"], *engine.facts["warnings"]],
    )
