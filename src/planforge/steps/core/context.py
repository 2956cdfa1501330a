"""What a step is given when it runs, and what it returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from planforge.runtime.messages import Graph, Request
from planforge.runtime.progress import Reporter
from planforge.sources.devices import Devices
from planforge.steps.core.records import Facts
from planforge.store.manifest import Manifest
from planforge.store.store import Store

if TYPE_CHECKING:
    from planforge.steps.core.step import Step

Reply = TypeVar("Reply")


class DeviceAccess(Protocol):
    """What builds, runs and times engines: `Devices` or, in a Dagster run, the resource `gpu`."""

    def call(self, target: str, request: Request[Reply], out: Path, reporter: Reporter) -> Reply: ...


class Candidates(Protocol):
    """The steps that a step fans out into. Each result joins its `parents` and lineage, but not its key."""

    def run(self, name: str, step: "Step") -> Manifest:
        """Run or reuse one. It may depend on earlier ones."""

    def stored(self, name: str, step: "Step") -> Manifest | None:
        """Only reuse it."""

    def revoked_behind(self, result: Manifest) -> list[str]:
        """A sentence for each revoked file that a result is, or was made from."""


@dataclass(frozen=True)
class StepContext:
    target: str | None
    parents: Mapping[str, Manifest]
    store: Store
    devices: Devices
    gpu: DeviceAccess
    scratch: Path
    reporter: Reporter
    candidates: Candidates
    revoked: Mapping[str, Sequence[str]]
    """Each revoked digest, with the manifests that had made it."""

    def call(self, request: Request[Reply]) -> Reply:
        """Ask the target's worker. The files of each reply get a folder of their own."""
        assert self.target, "only a step with a target has a worker"
        out = self.folder(f"reply-{len(list(self.scratch.iterdir()))}")
        return self.gpu.call(self.target, request, out, self.reporter)

    def folder(self, name: str) -> Path:
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name

    def made(self, parent: str, role: str) -> Path:
        """A file that a parent made."""
        return self.store.objects.path(self.parents[parent].outputs[role])

    def graph_of(self, parent: str) -> Graph:
        has_weights = "weights" in self.parents[parent].outputs
        return Graph(self.made(parent, "graph"), self.made(parent, "weights") if has_weights else None)

    def write(self, name: str, data: bytes) -> Path:
        (self.scratch / name).write_bytes(data)
        return self.scratch / name

    def warn(self, warnings: Iterable[str]) -> tuple[str, ...]:
        """Log them now, and return them for the step's facts."""
        said = tuple(warnings)
        for warning in said:
            self.reporter.log("warning", warning)
        return said


@dataclass(frozen=True)
class StepResult:
    """The parts of a manifest that a step decides. Its files lie in the scratch folder; None is no file."""

    facts: Facts
    outputs: Mapping[str, Path | None] = field(default_factory=dict)
    details: Mapping[str, object] = field(default_factory=dict)
    state: Mapping[str, Path | None] = field(default_factory=dict)
