"""What a step is handed when it runs, and what it hands back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from planforge.project.schema import Project
from planforge.runtime.messages import Device, Graph, Request
from planforge.runtime.progress import Reporter
from planforge.sources.devices import Devices
from planforge.steps.step import Step
from planforge.store.manifest import Manifest
from planforge.store.store import Store

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class StepContext:
    step: Step
    parents: Mapping[str, Manifest]
    project: Project
    store: Store
    devices: Devices
    scratch: Path
    reporter: Reporter
    turn_to: Callable[[str], Manifest]
    """Make one of the step's candidates, which then is among `parents`."""

    @property
    def target(self) -> str:
        assert self.step.slot.target, "only steps that are made per target use one"
        return self.step.slot.target

    @property
    def device(self) -> Device:
        return self.devices.require(self.target).device

    def call(self, request: Request[Reply], target: str | None = None) -> Reply:
        """Ask the worker. The files of each reply get a folder of their own."""
        out = self.folder(f"reply-{len(list(self.scratch.iterdir()))}")
        return self.devices.worker(target or self.target, self.reporter).call(request, out)

    def folder(self, name: str) -> Path:
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name

    def made(self, parent: str, role: str) -> Path:
        """A file that an earlier step made."""
        return self.store.objects.path(self.parents[parent].outputs[role])

    def made_if_any(self, parent: str, role: str) -> Path | None:
        return self.made(parent, role) if role in self.parents[parent].outputs else None

    def graph_of(self, parent: str) -> Graph:
        return Graph(self.made(parent, "graph"), self.made_if_any(parent, "weights"))

    def write(self, name: str, data: bytes) -> Path:
        (self.scratch / name).write_bytes(data)
        return self.scratch / name

    def warn(self, warnings: Iterable[str]) -> list[str]:
        """Say them now, and return them for the manifest."""
        said = list(warnings)
        for warning in said:
            self.reporter.log("warning", warning)
        return said


@dataclass(frozen=True)
class StepResult:
    """The parts of a manifest that a step decides. Its files lie in the scratch folder; None is no file."""

    outputs: Mapping[str, Path | None] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    state: Mapping[str, Path | None] = field(default_factory=dict)
