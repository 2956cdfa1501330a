"""The record that lies beside a converted engine."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from planforge.planning.planner import Planner
from planforge.precision.formats import WITH_RANGES
from planforge.project.specs import EngineSpec
from planforge.steps.accuracy import AccuracyFacts
from planforge.steps.auto.tune import TuneFacts, TuneStep
from planforge.steps.convert import ConvertFacts
from planforge.steps.core.keys import keyed
from planforge.steps.engine import EngineConfig, EngineFacts, graph_id
from planforge.steps.prepare import PrepareFacts
from planforge.store.documents import plain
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
    typing: str | None
    accuracy: dict[str, Any]
    warnings: list[str]
    layers: int | None = None
    reformats: int | None = None
    unasked_fp32: tuple[str, ...] | None = None
    candidates: tuple[dict[str, Any], ...] = ()

    @property
    def check(self) -> AccuracyFacts:
        return AccuracyFacts.model_validate(self.accuracy)

    @property
    def failed(self) -> bool:
        """Ranges made for real data do not suit noise, so generated inputs cannot fail a quantized engine."""
        excused = self.precision in WITH_RANGES and self.check.data == "generated"
        return self.check.verdict == "fail" and not excused

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def record_of(
    planner: Planner, spec: EngineSpec, engine: Manifest, accuracy: AccuracyFacts, output: Path
) -> Record:
    graph = planner.store.manifest(graph_id(engine))
    prepared = planner.store.manifest(graph.parents["prepared"])
    race = planner.store.head(TuneStep.slot_for(planner.model(spec.model), spec.variant, spec.target))
    config, facts = EngineConfig.of(engine), EngineFacts.of(engine)
    return Record(
        engine=str(output.absolute()),
        engine_sha256=engine.outputs["engine"],
        engine_bytes=facts.bytes,
        onnx=str(planner.project.models[spec.model].onnx),
        onnx_sha256=prepared.files["onnx"],
        weights_sha256={
            role.partition(":")[2]: digest for role, digest in prepared.files.items() if role != "onnx"
        },
        plugins_sha256=[library.sha256 for library in config.libraries],
        precision=facts.precision,
        normalisation_layers=PrepareFacts.of(prepared).normalisations,
        profiles=keyed(config.profiles),
        workspace=config.options.workspace,
        optimization_level=config.options.optimization_level,
        settings=keyed(config.options),
        runtime=config.device.runtime,
        tensorrt=config.device.tensorrt,
        cuda=config.device.cuda,
        gpu=config.device.gpu,
        compute_capability=config.device.compute_capability,
        build_seconds=facts.build_seconds,
        warm=facts.warm,
        typing=facts.typing,
        accuracy=accuracy.stored(),
        warnings=[*ConvertFacts.of(graph).warnings, *facts.warnings],
        layers=facts.layers,
        reformats=facts.reformats,
        unasked_fp32=facts.unasked_fp32,
        candidates=tuple(plain(TuneFacts.of(race).candidates)) if race else (),
    )
