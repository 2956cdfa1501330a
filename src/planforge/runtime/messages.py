"""The requests that the pipeline sends to a target's worker, and their replies.

A `Path` in a request is a file of the caller's, and one in a reply is a file that the worker wrote: the
transport copies both across. A path on the target itself is a `str`. Only the standard library is imported at
the top, because the planner reads these classes and must start quickly.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Callable, ClassVar, Dict, Generic, Iterable, Tuple, TypeVar

from planforge.runtime.progress import SILENT, Reporter

Reply = TypeVar("Reply")
Shape = Tuple[int, ...]


@dataclass(frozen=True)
class ShapeRange:
    min: Shape
    opt: Shape
    max: Shape
    values: ShapeRange | None = None  # for a shape tensor, the range of its values

    @classmethod
    def of(cls, ends: Iterable[Iterable[int]]) -> ShapeRange:
        least, best, most = map(tuple, ends)
        return cls(least, best, most)


Profile = Dict[str, ShapeRange]
"""An optimisation profile: a range for every input, static ones too."""


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension is a size, a name, or None where it has neither."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]

    def admits(self, shape: Shape) -> bool:
        """Whether `shape` has this rank and the sizes that are fixed."""
        return len(shape) == len(self.shape) and all(
            size == own for size, own in zip(shape, self.shape) if isinstance(own, int)
        )


@dataclass(frozen=True)
class Fingerprint:
    """The GPU and software of a device. An engine is reused only where these are equal."""

    runtime: str  # "tensorrt" or "rtx"
    tensorrt: str
    cuda: str | None = None
    gpu: str | None = None
    compute_capability: str | None = None
    jetson: str | None = None
    l4t: str | None = None

    @property
    def version(self) -> str:
        return f"{self.runtime} {self.tensorrt}"

    @property
    def release(self) -> tuple[int, ...]:
        """TensorRT's major and minor number."""
        return tuple(int(part) for part in self.tensorrt.split(".")[:2])

    @property
    def is_jetson(self) -> bool:
        return bool(self.jetson or self.l4t)


@dataclass(frozen=True)
class Abilities:
    weak_typing: bool  # precision flags and calibrators
    strong_typing: bool
    precisions: tuple[str, ...]
    max_opset: int
    dla_cores: int = 0
    operators: tuple[str, ...] = ()  # standard ONNX ops that it can build
    plugin_creators: tuple[str, ...] = ()  # stock plugins


@dataclass(frozen=True)
class Device:
    fingerprint: Fingerprint
    abilities: Abilities
    python: str
    cuda_binding: str | None = None
    power_mode: str | None = None
    no_gpu_reason: str | None = None


@dataclass(frozen=True)
class Graph:
    """An ONNX file. Its external weights, if any, lie beside it under their SHA-256."""

    onnx: Path
    weights: Path | None = None


@dataclass(frozen=True)
class Plugin:
    library: Path | str
    register: tuple[str, ...] = ()  # C functions that return a bool; the first one found is called


@dataclass(frozen=True)
class CustomOp:
    """A node that only a plugin creator of this name, version and namespace can build."""

    name: str
    version: str = "1"
    namespace: str = ""
    domain: str = field(default="", compare=False)  # the node's, which may stand for the namespace


TACTIC_SOURCES = ("cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions")


@dataclass(frozen=True)
class BuilderOptions:
    """The user's builder settings. None leaves TensorRT's default."""

    workspace: int | None = None
    optimization_level: int | None = None
    tf32: bool | None = None
    aux_streams: int | None = None
    timing_iterations: int | None = None
    profiling_verbosity: str | None = None  # "none", "layer_names_only" or "detailed"
    tactic_sources: tuple[str, ...] = ()  # changes to the default set, such as "-cublas" or "+cudnn"
    sparsity: bool = False
    version_compatible: bool = False
    hardware_compatibility: str | None = None  # "ampere_plus" or "same_compute_capability"
    dla_core: int | None = None
    gpu_fallback: bool = True
    compute_capabilities: tuple[str, ...] = ()


@dataclass(frozen=True)
class Typing:
    """How the builder is to read precision: from the graph alone, or with flags and pinned layers."""

    strong: bool
    flags: tuple[str, ...] = ()  # "fp16", "bf16", "int8", "fp8"
    fp32_nodes: tuple[str, ...] = ()  # ONNX nodes that the flags must not lower
    fp16_nodes: tuple[str, ...] = ()  # ONNX nodes that a calibration cache must not take to INT8


@dataclass(frozen=True)
class Network:
    """A graph, with the profiles and plugins that TensorRT needs to parse it."""

    graph: Graph
    profiles: tuple[Profile, ...]
    plugins: tuple[Plugin, ...] = ()
    custom_ops: tuple[CustomOp, ...] = ()


@dataclass(frozen=True)
class Plan:
    """An engine file, with what TensorRT needs to load it."""

    engine: Path
    plugins: tuple[Plugin, ...] = ()
    runtime_cache: Path | None = None
    dla_core: int | None = None


@dataclass(frozen=True)
class Layer:
    """A layer of a built engine, with the ONNX nodes fused into it where TensorRT names them."""

    name: str
    kind: str
    precision: str | None
    nodes: tuple[str, ...] = ()
    reads_input: bool = False  # of the engine, whose type need not be the one that the layer computes in

    @property
    def computes(self) -> bool:
        """False for reformats, which bear the next node's name and the previous node's precision."""
        return self.kind not in ("Reformat", "NoOp")


@dataclass(frozen=True)
class Built:
    engine: Path
    timing_cache: Path | None  # the runtime cache on RTX, which takes a GPU to fill
    warm: bool  # an earlier cache was accepted
    seconds: float
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    layers: tuple[Layer, ...] = ()  # empty where there is no GPU to load the engine
    warnings: tuple[str, ...] = ()
    refused_caches: tuple[int, ...] = ()  # places among the request's `timing_caches`


@dataclass(frozen=True)
class Latency:
    """Milliseconds."""

    min: float
    mean: float
    std: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class Measurement:
    """One engine timed at one set of input shapes."""

    shapes: dict[str, Shape]
    compute: Latency
    end_to_end: Latency
    throughput: float  # queries per second
    iterations: int
    unstable: bool
    method: str
    data: str  # "samples" or "generated"
    load_seconds: float
    device_memory: int
    gpu: str
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_mode: str | None = None
    slowest_layers: dict[str, float] = field(default_factory=dict)  # milliseconds

    @property
    def frames_per_second(self) -> float:
        """Queries per second times the batch size, which is the first input's first dimension."""
        first = next(iter(self.shapes.values()), ())
        return self.throughput * (first[0] if first else 1)


@dataclass(frozen=True)
class Job:
    """What a worker gives a request to run with."""

    runtime: str  # "auto", "tensorrt" or "rtx"
    device: int
    out: Path  # the files of the reply are written here
    reporter: Reporter = SILENT


class GpuAccess(enum.Enum):
    """Which other jobs may use the GPU at the same time."""

    SHARED = enum.auto()
    TIMES_TACTICS = enum.auto()  # any but another build
    EXCLUSIVE = enum.auto()


class Request(Generic[Reply]):
    """Work for a target's worker. Subclass it as a frozen dataclass in any module of the runtime.

    A request is sent again after a dropped connection, so running it twice must do no harm.
    """

    gpu_access: ClassVar[GpuAccess | None] = None  # None does not wait for the GPU's lock
    handler: ClassVar[str]  # `module:function` in the runtime, which gets the request and a `Toolkit`

    def run(self, job: Job) -> Reply:
        """Called in the worker. A request that needs no TensorRT overrides this, and has no `handler`."""
        from planforge.runtime.tensorrt.toolkit import open_toolkit

        module, _, name = self.handler.partition(":")
        function: Callable[..., Reply] = getattr(import_module(f"planforge.runtime.{module}"), name)
        job.out.mkdir(parents=True, exist_ok=True)
        with open_toolkit(job) as toolkit:
            return function(self, toolkit)


@dataclass(frozen=True)
class Probe(Request[Device]):
    """Describe the device."""

    handler = "device.probe:probe"


@dataclass(frozen=True)
class Build(Request[Built]):
    network: Network
    typing: Typing
    options: BuilderOptions = BuilderOptions()
    calibration_cache: Path | None = None
    timing_cache: Path | None = None
    more_timing_caches: tuple[Path, ...] = ()  # to combine with it, which TensorRT-RTX cannot
    gpu_access = GpuAccess.TIMES_TACTICS
    handler = "builder.build:build"

    @property
    def timing_caches(self) -> tuple[Path, ...]:
        return tuple(filter(None, (self.timing_cache, *self.more_timing_caches)))


@dataclass(frozen=True)
class Calibrate(Request[Path]):
    """Run TensorRT's own calibrator over a sample file. The reply is its cache."""

    network: Network
    samples: Path
    options: BuilderOptions = BuilderOptions()
    gpu_access = GpuAccess.TIMES_TACTICS
    handler = "builder.calibrators:calibrate"


@dataclass(frozen=True)
class Observe(Request[Path]):
    """Run a sample file through the FP32 network. The reply has a histogram of each float in `tensors`."""

    network: Network
    samples: Path
    tensors: tuple[str, ...]
    options: BuilderOptions = BuilderOptions()
    gpu_access = GpuAccess.TIMES_TACTICS
    handler = "builder.observe:observe"


@dataclass(frozen=True)
class Infer(Request[Path]):
    """Run an engine on each sample of a sample file. The reply is a sample file of its outputs."""

    plan: Plan
    samples: Path
    gpu_access = GpuAccess.SHARED
    handler = "inference.executor:infer"


@dataclass(frozen=True)
class Benchmark(Request[Tuple[Measurement, ...]]):
    plan: Plan
    shapes: tuple[dict[str, Shape], ...] = ()  # default: each profile's opt shapes
    samples: Path | None = None
    warmup_seconds: float = 0.2
    seconds: float = 3.0
    batch_sizes: tuple[int, ...] = ()  # also time a profile's opt shapes at each of these
    gpu_access = GpuAccess.EXCLUSIVE
    handler = "inference.benchmark:measure"


@dataclass(frozen=True)
class ReadProfiles(Request[Tuple[Profile, ...]]):
    """Load an engine that is to be timed, to learn its inputs."""

    plan: Plan
    gpu_access = GpuAccess.SHARED
    handler = "inference.benchmark:read_profiles"


@dataclass(frozen=True)
class RaceTime:
    milliseconds: float  # of compute
    layers: dict[str, float]  # milliseconds under the profiler


@dataclass(frozen=True)
class Race(Request[Tuple[RaceTime, ...]]):
    """Time engines against each other, in turns. The reply is in the order of `plans`."""

    plans: tuple[Plan, ...]
    shapes: dict[str, Shape]
    samples: Path | None = None
    seconds: float = 1.0  # for each engine
    gpu_access = GpuAccess.EXCLUSIVE
    handler = "inference.race:race"
