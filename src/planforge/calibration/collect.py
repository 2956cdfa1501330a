"""Running the calibration data through a model, on the CPU or on a target's GPU, whichever is quicker."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from planforge.calibration.cpu import CpuPass
from planforge.calibration.statistics import Statistics
from planforge.datasets.loader import Loader
from planforge.graph.io.files import save, signature_of
from planforge.graph.passes.prepare import specialise
from planforge.graph.session import SessionError
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Abilities, BuilderOptions, Network, Observe, Plugin, Profile
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.samples import Feed, write_samples


@dataclass(frozen=True)
class GpuPass:
    """Calibration on a target's GPU, with all that its TensorRT needs to build the model."""

    target: str
    call: Callable[[Observe, Path], Path]
    """The target's `Worker.call`."""
    profiles: tuple[Profile, ...]
    abilities: Abilities
    plugins: tuple[Plugin, ...] = ()
    options: BuilderOptions = field(default_factory=BuilderOptions)
    startup_seconds: float = 45.0
    """The estimated time to build the measuring engine. The GPU is used if the CPU would take longer."""

    def measure(self, model: ir.Model, feeds: Iterable[Feed]) -> Statistics:
        graph = model.graph
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        # The variant's other builder options would cost exactness, or build for another device.
        options = BuilderOptions(
            self.options.workspace, tf32=False, tactic_sources=self.options.tactic_sources
        )
        with tempfile.TemporaryDirectory(prefix="planforge-") as temporary:
            folder = Path(temporary)
            saved = save(
                specialise(model, self.profiles, self.abilities.max_opset, self.abilities.operators), folder
            )
            network = Network(saved, self.profiles, self.plugins, signature_of(model).custom_ops)
            samples = folder / "samples"
            if isinstance(feeds, Loader):
                feeds.pack(samples)
            else:
                write_samples(samples, feeds)
            request = Observe(network, samples, tuple(value.name for value in values if value.name), options)
            statistics = Statistics.load(self.call(request, folder / "out"))
        return replace(statistics, ran_on=f"the GPU of target {self.target}")


def collect(
    model: ir.Model, feeds: Iterable[Feed], reporter: Reporter = SILENT, gpu: GpuPass | None = None
) -> Statistics:
    """Statistics for every float tensor of `model`, in memory that does not grow with `feeds`."""
    statistics = _measure(model, feeds, gpu, reporter)
    tensors, samples = len(statistics.histograms), statistics.samples
    reporter.log("info", f"Measured {tensors} tensors over {samples} samples on {statistics.ran_on}.")
    for output in model.graph.outputs:
        if output.name in statistics.non_finite:
            reporter.log(
                "warning",
                f"output {output.name!r} holds inf or NaN on calibration data, first seen in "
                f"{statistics.non_finite[0]!r}. Ranges cover finite values only; check the preprocessing.",
            )
    return statistics


def _measure(model: ir.Model, feeds: Iterable[Feed], gpu: GpuPass | None, reporter: Reporter) -> Statistics:
    others = iter(feeds)
    first = next(others, None)
    if first is None:
        raise InputError("there are no samples to calibrate on; give the model a calibration dataset")
    one_shot = isinstance(feeds, Iterator)
    everything = chain([first], others) if one_shot else feeds
    custom_ops = signature_of(model).custom_ops
    if gpu and (custom_ops or not gpu.startup_seconds):
        return gpu.measure(model, everything)
    if custom_ops:
        raise InputError(
            f"only a plugin can run {', '.join(op.name for op in custom_ops)}, so calibration takes a GPU; "
            "build for a target that has one, or import a calibration cache"
        )
    try:
        cpu = CpuPass(model, first)
    except SessionError as error:
        if not gpu:
            raise
        reporter.log("warning", f"{error}. Calibrating on target {gpu.target} instead.")
        return gpu.measure(model, everything)
    expected = len(feeds) if isinstance(feeds, Sized) else 0
    if gpu and not one_shot and cpu.seconds_per_sample * expected > gpu.startup_seconds:
        return _try_gpu(gpu, model, feeds, reporter) or cpu.finish(others, expected, reporter)
    return cpu.finish(others, expected, reporter)


def _try_gpu(gpu: GpuPass, model: ir.Model, feeds: Iterable[Feed], reporter: Reporter) -> Statistics | None:
    """The CPU gives the same statistics, so a GPU that fails costs only time."""
    try:
        return gpu.measure(model, feeds)
    except PlanforgeError as error:
        # A worker raises only the runtime's own errors. Others, such as a cancelled call, must stop the run.
        if type(error).__module__ != PlanforgeError.__module__:
            raise
        reporter.log("warning", f"Calibrating on the CPU, since target {gpu.target} could not: {error}")
        return None
