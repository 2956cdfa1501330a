"""What `Project` returns. These fields are also those of the commands' JSON, and a public contract."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planforge.planning.build import Action, BuildResult
from planforge.planning.status import EngineStatus, State
from planforge.steps.accuracy import AccuracyFacts
from planforge.steps.auto.tune import CandidateFacts
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.engine import EngineFacts, EngineStep, graph_id
from planforge.store.manifest import Manifest
from planforge.store.store import Store

if TYPE_CHECKING:
    from planforge.audit.findings import Finding
    from planforge.releases.deploy.rollout import Delivery
    from planforge.releases.release import Release


@dataclass(frozen=True)
class EngineReport:
    """One variant of a model on one target. If it is not fresh, the figures are the last engine's."""

    model: str
    variant: str
    target: str
    runtime: str | None
    gpu: str | None
    device_seen: str | None
    """When the target last answered, in ISO 8601."""
    state: State
    reasons: list[str]
    ok: bool
    """Whether it is fresh, was judged and timed as far as its target allows, and did not fail its check."""
    path: Path | None
    sha256: str | None
    bytes: int | None
    precision: str | None
    graph: Path | None
    calibration_cache: Path | None
    build_seconds: float | None
    warnings: list[str]
    notes: list[str]
    typing: str | None
    accuracy: AccuracyFacts | None
    latency_ms: float | None
    no_latency: str | None
    candidates: list[CandidateFacts]
    """What `precision: auto` tried. Empty for any other variant."""

    def __str__(self) -> str:
        return f"{self.model}/{self.variant} for {self.target}"

    @classmethod
    def of(cls, store: Store, status: EngineStatus) -> "EngineReport":
        spec, engine, graph = status.spec, status.engine, _graph_of(store, status)
        device = status.device.device.fingerprint if status.device else None
        built = EngineFacts.of(engine) if engine else None
        converted = ConvertFacts.of(graph) if graph else None
        return cls(
            model=spec.model,
            variant=spec.variant,
            target=spec.target,
            runtime=device.version if device else None,
            gpu=device.gpu if device else None,
            device_seen=status.device.seen.isoformat() if status.device else None,
            state=status.state,
            reasons=status.reasons,
            ok=status.state == "fresh"
            and len(status.current) == len(status.steps)
            and status.verdict != "fail",
            path=_path(store, engine, "engine"),
            sha256=engine.outputs["engine"] if engine else None,
            bytes=built.bytes if built else None,
            precision=converted.precision if converted else None,
            graph=_path(store, graph, "graph"),
            calibration_cache=_path(store, graph, "calibration_cache"),
            build_seconds=built.build_seconds if built else None,
            warnings=[warning for made in (converted, built) if made for warning in made.warnings],
            notes=list(status.notes),
            typing=built.typing if built else None,
            accuracy=status.accuracy,
            latency_ms=status.timing.compute.p50 if status.timing else None,
            no_latency=status.benchmark.reason if status.benchmark else None,
            candidates=list(status.candidates),
        )


@dataclass(frozen=True)
class BuiltEngine(EngineReport):
    action: Action
    error: str | None
    exit_status: int
    """0 if all went well, 2 for a wrong input, and otherwise 1."""

    @classmethod
    def after(cls, store: Store, result: BuildResult) -> "BuiltEngine":
        fields: dict[str, Any] = vars(EngineReport.of(store, result.status)) | {"ok": not result.exit_status}
        error = result.failure.message if result.failure else None
        if error and error not in result.status.reasons:
            fields["reasons"] = [error]
        return cls(**fields, action=result.action, error=error, exit_status=result.exit_status)


@dataclass(frozen=True)
class StatusReport:
    engines: list[EngineReport]

    @property
    def ok(self) -> bool:
        return all(engine.ok for engine in self.engines)


@dataclass(frozen=True)
class BuildReport:
    engines: list[BuiltEngine]

    @property
    def ok(self) -> bool:
        return all(engine.ok for engine in self.engines)


@dataclass(frozen=True)
class RollbackReport:
    hosts: list["Delivery"]

    @property
    def ok(self) -> bool:
        return not any(host.failed for host in self.hosts)


@dataclass(frozen=True)
class DeployReport(RollbackReport):
    release: "Release"


@dataclass(frozen=True)
class AuditReport:
    files: list["Finding"]
    problems: list[str]
    """Why the ledger or the revocations cannot be trusted."""

    @property
    def ok(self) -> bool:
        """Whether there were files, and none is worse than stale."""
        verdicts = {file.verdict for file in self.files}
        return bool(verdicts) and verdicts <= {"current", "stale"} and not self.problems


def _graph_of(store: Store, status: EngineStatus) -> Manifest | None:
    if EngineStep in status.current:
        return status.current[ConvertStep]
    return store.readable(graph_id(status.engine)) if status.engine else None


def _path(store: Store, manifest: Manifest | None, role: str) -> Path | None:
    digest = manifest.outputs.get(role) if manifest else None
    return store.objects.path(digest) if digest and store.holds(digest) else None
