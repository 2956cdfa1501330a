"""Each target's TensorRT and CUDA."""

from pathlib import Path
from typing import TypeVar

import dagster as dg
from pydantic import Field, PrivateAttr

from planforge.resources.store import ProjectResource
from planforge.runtime.errors import UnreachableError
from planforge.runtime.messages import Request
from planforge.runtime.progress import SILENT, Reporter
from planforge.targets.devices import KnownDevice

Reply = TypeVar("Reply")


class GpuResource(dg.ConfigurableResource["GpuResource"]):
    """Reaches TensorRT and CUDA through a worker: a process of its own, here or over SSH."""

    project: dg.ResourceDependency[ProjectResource]
    just_asked: bool = Field(
        default=False, description="Whoever launched the run has just asked the devices; take their answers."
    )

    _asked: set[str] = PrivateAttr(default_factory=set)

    def device(self, target: str, reporter: Reporter = SILENT) -> KnownDevice:
        """Probe the target's device, once per run. A failure to answer is remembered too."""
        devices = self.project.planner.devices
        if not self.just_asked and target not in self._asked:
            self._asked.add(target)
            return devices.refresh(target, reporter)
        if outage := devices.outage(target):
            raise UnreachableError(outage)
        return devices.require(target)

    def call(self, target: str, request: Request[Reply], out: Path, reporter: Reporter = SILENT) -> Reply:
        """Build, run or time an engine on a target: see `planforge.runtime.messages`."""
        return self.project.planner.devices.call(target, request, out, reporter)
