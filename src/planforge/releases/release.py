"""A release: engines that ship as one, with all that it takes to use them. It never changes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planforge.runtime.inference.release import FORMAT, RECORD
from planforge.runtime.messages import BuilderOptions, Fingerprint, Profile, Shape, TensorSpec
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep
from planforge.steps.engine import EngineStep
from planforge.store.store import Store

STATEMENT = "provenance.json"
ENVELOPE = "provenance.dsse.json"
PROVENANCE_FILES = (RECORD, STATEMENT, ENVELOPE)
"""The files that describe the others. The store keeps them as records, which `gc` never frees."""


@dataclass(frozen=True)
class Timing:
    """Compute time in milliseconds, at the first shapes that were timed."""

    shapes: dict[str, Shape]
    p50: float
    p99: float
    std: float


@dataclass(frozen=True)
class PluginFile:
    library: str
    """A file of the release, or a path on the host."""
    register: tuple[str, ...]
    sha256: str
    on_target: bool


@dataclass(frozen=True)
class Member:
    """One model of a release. Its files are named as in the release's folder."""

    variant: str
    precision: str
    engine: str
    sha256: str
    plugins: tuple[PluginFile, ...]
    calibration_cache: str | None
    runtime_cache: str | None
    dla_core: int | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    preprocessing: dict[str, Any]
    builder: BuilderOptions
    accuracy: dict[str, Any]
    latency: Timing | None
    manifests: dict[str, str]
    """The manifest IDs of its engine, accuracy and benchmark steps."""
    chosen_because: str
    task: dict[str, Any] | None = None
    """The model's `task` section, with its class names and defaults. Its figures are under `accuracy`."""
    classes: tuple[str, ...] = ()
    """The class names of its `task`, or else of its ONNX file's metadata."""
    metadata: dict[str, str] | None = None
    """What Ultralytics or YOLOv5 wrote into its ONNX file. None if the release did not record that."""
    decodes: str | None = None
    """The head whose outputs the engine itself turns into `detections`, under `task.in_engine`."""
    values: dict[str, str | tuple[float, ...]] = field(default_factory=dict)
    """The `value` of each input that has one."""

    @property
    def engine_manifest(self) -> str:
        return self.manifests[EngineStep.kind]

    @property
    def check_manifest(self) -> str:
        return self.manifests[AccuracyStep.kind]

    @property
    def check(self) -> AccuracyFacts:
        return AccuracyFacts.model_validate(self.accuracy)


@dataclass(frozen=True)
class Release:
    """The content of release.json. There, `files` leaves out `PROVENANCE_FILES`."""

    id: str
    name: str
    target: str
    created: str
    device: Fingerprint
    models: dict[str, Member]
    files: dict[str, str]
    """SHA-256 by name."""
    signed_by: str | None
    format: int = FORMAT

    def __str__(self) -> str:
        return f"{self.name}@{self.id}"

    @property
    def objects(self) -> set[str]:
        return {digest for name, digest in self.files.items() if name not in PROVENANCE_FILES}

    @property
    def warnings(self) -> list[str]:
        """Those of each verdict on a task. A pass means little if, say, the FP32 model scores near zero."""
        return [
            f"{model}: {warning}"
            for model, member in self.models.items()
            if member.check.task
            for warning in member.check.warnings
        ]

    def stored(self, store: Store, name: str) -> Path:
        return (store.records if name in PROVENANCE_FILES else store.objects).path(self.files[name])

    def model_of(self, file: str) -> str | None:
        return next((model for model, member in self.models.items() if member.engine == file), None)
