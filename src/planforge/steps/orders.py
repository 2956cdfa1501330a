"""The settings of each kind of step. A step is told nothing else, so its key covers all that it was told.

Raise an order's `recipe` when every such order starts to give a different result. Where only some do, add to
`revisions`. A new field needs a default.
"""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from planforge.accuracy.settings import AccuracySettings
from planforge.calibration.cache import Method
from planforge.datasets.inputs import Input
from planforge.precision.formats import KeepFp32, Precision, Quantization, TypingMode
from planforge.runtime.messages import BuilderOptions, CustomOp, Fingerprint, Plugin, Profile, Shape
from planforge.sources.plugins import Library
from planforge.store.manifest import Kind

Data = Literal["validation", "held_out", "generated"]
Reference = Literal["onnx", "fp32_engine", "supplied"]


Inputs = tuple[Input, ...]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class StepConfig(Part):
    kind: ClassVar[Kind]
    recipe: ClassVar[int] = 1

    revisions: tuple[str, ...] = ()


class OnDevice(StepConfig):
    """A step that a target's worker takes part in."""

    device: Fingerprint
    libraries: tuple[Library, ...]

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        return tuple(library.plugin for library in self.libraries)


class Judging(Part):
    """What outputs are judged by, and how samples become inputs."""

    accuracy: AccuracySettings
    inputs: Inputs


class Prepare(StepConfig):
    kind = "prepared"


class Gather(StepConfig):
    kind = "statistics"
    profiles: tuple[Profile, ...]
    inputs: Inputs
    where: Literal["auto", "cpu", "gpu"] = Field(exclude=True)


class Measuring(OnDevice):
    """Calibration that only the target can do."""

    profiles: tuple[Profile, ...]
    inputs: Inputs
    custom_ops: tuple[CustomOp, ...]
    options: BuilderOptions


class GatherOnDevice(Measuring):
    kind = "statistics"


class CalibrateNatively(Measuring):
    kind = "calibration_cache"


class ChooseRanges(StepConfig):
    kind = "calibration_cache"
    method: Method
    percentile: float | None


class ImportCache(StepConfig):
    kind = "calibration_cache"


class Convert(StepConfig):
    kind = "graph"
    device: Fingerprint
    profiles: tuple[Profile, ...]
    precision: Precision
    quantization: Quantization
    fp16: bool
    dla: bool
    keep_fp32: KeepFp32
    search: Judging | None
    typing: TypingMode = "auto"


class BuildEngine(OnDevice):
    kind = "engine"
    profiles: tuple[Profile, ...]
    custom_ops: tuple[CustomOp, ...]
    options: BuilderOptions


class Running(OnDevice):
    """A step that runs an engine."""

    dla_core: int | None


class CheckAccuracy(Running):
    kind = "accuracy"
    profiles: tuple[Profile, ...]
    budget: Judging
    data: Data
    reference: Reference
    runs_on_cpu: bool
    label_problem: str | None = Field(default=None, exclude=True)


class Time(Running):
    kind = "benchmark"
    shapes: tuple[dict[str, Shape], ...]
    inputs: Inputs
    seconds: float
    power_mode: str | None


class TimeBaseline(StepConfig):
    kind = "baseline"
    profiles: tuple[Profile, ...]
    seconds: float
