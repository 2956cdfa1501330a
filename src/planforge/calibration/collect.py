"""Running the calibration data through a model, on the CPU or on a target's GPU, whichever is quicker."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain

import onnx_ir as ir

from planforge.calibration.cpu import CpuPass
from planforge.calibration.gpu import GpuPass
from planforge.calibration.statistics import Statistics
from planforge.graph.io.files import signature_of
from planforge.graph.session import SessionError
from planforge.runtime.errors import (
    BuildError,
    CrashError,
    InputError,
    ParseError,
    PlanforgeError,
    UnreachableError,
)
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.samples import Feed

# The errors after which the CPU takes over. Subclasses, such as a cancelled call, stop the calibration.
_WORKER_FAILURES = (PlanforgeError, InputError, UnreachableError, BuildError, ParseError, CrashError)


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
        if type(error) not in _WORKER_FAILURES:
            raise
        reporter.log("warning", f"Calibrating on the CPU, since target {gpu.target} could not: {error}")
        return None
