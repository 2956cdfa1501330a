"""Timing an engine as trtexec does: CUDA events around each stage, with two queries in flight."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from planforge.runtime.device import host
from planforge.runtime.errors import InputError
from planforge.runtime.inference import queries
from planforge.runtime.inference.arrays import pinned_array
from planforge.runtime.inference.engine import Engine, locate, open_executor
from planforge.runtime.inference.executor import Executor, QuerySlot
from planforge.runtime.messages import (
    Benchmark,
    Latency,
    Measurement,
    Plan,
    Plugin,
    Profile,
    ReadProfiles,
    Shape,
)
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.samples import Feed, read_samples
from planforge.runtime.tensorrt.tensors import show_shapes
from planforge.runtime.tensorrt.toolkit import Toolkit

LEAST_ITERATIONS = 10
UNSTABLE_ABOVE = 0.025  # the compute time's deviation over its mean
PROFILED_RUNS = 10
SLOWEST_LAYERS = 10


def benchmark(
    engine: Engine | str | os.PathLike[str] | Plan,
    *,
    shapes: Iterable[Mapping[str, Sequence[int]]] = (),
    batch_sizes: Iterable[int] = (),
    samples: Iterable[Feed] = (),
    warmup_seconds: float = 0.2,
    seconds: float = 3.0,
    device: int = 0,
    model: str | None = None,
    plugins: Iterable[str | os.PathLike[str] | Plugin] = (),
) -> tuple[Measurement, ...]:
    """Time an engine at each of `shapes` and `batch_sizes`; by default, at each profile's best shapes.

    `samples` are inputs by name. They are cut or repeated to each shape; without them, data is
    generated. An open `Engine` is loaded a second time, so that its load is timed too.
    """
    if isinstance(engine, Engine):
        device, engine, model, plugins = engine.device, engine.plan, None, ()
    given = tuple({name: tuple(shape) for name, shape in each.items()} for each in shapes)
    feeds = list(samples)
    request = Benchmark(locate(engine, model, plugins), given, None, warmup_seconds, seconds, (*batch_sizes,))
    return _measure_all(request, lambda: feeds, device, SILENT)


def measure(request: Benchmark, toolkit: Toolkit) -> tuple[Measurement, ...]:
    toolkit.require_gpu("time an engine")
    job, path = toolkit.job, request.samples
    return _measure_all(request, lambda: read_samples(path) if path else (), job.device, job.reporter)


def read_profiles(request: ReadProfiles, toolkit: Toolkit) -> tuple[Profile, ...]:
    toolkit.require_gpu("time an engine")
    with closing(open_executor(request.plan, toolkit.job.device)) as executor:
        return executor.loaded.profiles


def summarise(milliseconds: Sequence[float] | np.ndarray) -> Latency:
    times = np.asarray(milliseconds, np.float64)
    p50, p90, p95, p99 = map(float, np.percentile(times, [50, 90, 95, 99]))
    return Latency(
        float(times.min()), float(times.mean()), float(times.std()), p50, p90, p95, p99, float(times.max())
    )


def _measure_all(
    request: Benchmark, samples: Callable[[], Iterable[Feed]], device: int, reporter: Reporter
) -> tuple[Measurement, ...]:
    if not (0 <= request.warmup_seconds < math.inf and 0 <= request.seconds < math.inf):
        raise InputError("A benchmark's warm-up and duration are seconds, from 0 up.")
    with closing(open_executor(request.plan, device)) as executor:
        executor.loaded.specialize_eagerly()
        chosen = queries.shapes_to_time(executor.loaded.profiles, request.shapes, request.batch_sizes)
        (first, *_), _ = _queries(executor, chosen[0], samples())
        started = time.perf_counter()
        with executor:
            executor.context_for(first)  # on RTX, this compiles the kernels
        load_seconds = executor.loaded.load_seconds + time.perf_counter() - started
        measurements: list[Measurement] = []
        for shapes in chosen:
            reporter.progress("Timing", len(measurements), len(chosen))
            reporter.log("info", f"Timing {show_shapes(shapes)}")
            measurements.append(_measure(executor, shapes, request, samples(), load_seconds))
        reporter.progress("Timing", len(chosen), len(chosen))
    return tuple(measurements)


def _measure(
    executor: Executor,
    shapes: dict[str, Shape],
    request: Benchmark,
    samples: Iterable[Feed],
    load_seconds: float,
) -> Measurement:
    pinned, are_real = prepare_queries(executor, shapes, samples)
    run_for(executor, pinned, request.warmup_seconds)
    stages, wall_seconds = run_for(executor, pinned, request.seconds)
    conditions = host.conditions(executor.gpu.info.pci_bus)
    compute = summarise(stages[:, 1])
    with executor:
        launch = "CUDA graph" if executor.context_for(pinned[0]).has_graph else "enqueue"
    io_bytes = sum(array.nbytes for array in (*pinned[0], *executor.call(pinned[0], None, copy=False)))
    return Measurement(
        shapes=shapes,
        compute=compute,
        end_to_end=summarise(stages.sum(axis=1)),
        throughput=len(stages) / wall_seconds,
        iterations=len(stages),
        unstable=compute.std > UNSTABLE_ABOVE * compute.mean,
        method=f"CUDA events, {launch}, pinned copies, 2 in flight, {request.warmup_seconds:g} s warm-up",
        data="samples" if are_real else "generated",
        load_seconds=load_seconds,
        device_memory=executor.loaded.size + executor.contexts.scratch_size + io_bytes,
        gpu=executor.gpu.info.name,
        **asdict(conditions),
        slowest_layers=dict(Counter(layer_times(executor, pinned[0])).most_common(SLOWEST_LAYERS)),
    )


def prepare_queries(
    executor: Executor, shapes: dict[str, Shape], samples: Iterable[Feed]
) -> tuple[list[list[np.ndarray]], bool]:
    """Pinned queries that have run once, to compile kernels and capture graphs, and whether they are real."""
    found, are_real = _queries(executor, shapes, samples)
    with executor:
        pinned = [[_pin(executor, array) for array in query] for query in found]
    run_for(executor, pinned, 0)
    return pinned, are_real


def _queries(
    executor: Executor, shapes: dict[str, Shape], samples: Iterable[Feed]
) -> tuple[list[list[np.ndarray]], bool]:
    real = queries.from_samples(samples, executor.inputs, shapes)
    return real or queries.generated(executor.inputs, shapes, executor.loaded.opt_values(0)), bool(real)


def _pin(executor: Executor, array: np.ndarray) -> np.ndarray:
    pinned = pinned_array(executor.gpu, array.shape, array.dtype)
    pinned[...] = array
    return pinned


def run_for(executor: Executor, pinned: list[list[np.ndarray]], seconds: float) -> tuple[np.ndarray, float]:
    """Milliseconds of upload, compute and download for each query, and the seconds that all took."""
    started = time.perf_counter()

    def supply() -> Iterable[list[np.ndarray]]:
        for count, query in enumerate(itertools.cycle(pinned)):
            if count >= LEAST_ITERATIONS and time.perf_counter() - started >= seconds:
                return
            yield query

    stages = list(executor.overlap(supply(), QuerySlot.milliseconds, timed=True))
    wall_seconds = time.perf_counter() - started
    return np.array(stages), wall_seconds


def layer_times(executor: Executor, query: list[np.ndarray]) -> dict[str, float]:
    """Profile layers in separate runs: the profiler waits after every layer, and cannot use CUDA graphs."""
    totals: Counter[str] = Counter()

    class Profiler(executor.loaded.trt.api.IProfiler):  # type: ignore[misc,name-defined]
        def report_layer_time(self, name: str, milliseconds: Any) -> None:
            totals[name] += milliseconds

    with executor:
        context = executor.context_for(query)
        context.stop_recording()
        context.native.profiler = profiler = Profiler()
        try:
            executor.call(query, None, copy=False)
            totals.clear()  # the first run with a profiler is slow
            for _ in range(PROFILED_RUNS):
                executor.call(query, None, copy=False)
        finally:
            executor.contexts.clear()  # a profiler cannot be detached from a context
            del profiler
    return {name: total / PROFILED_RUNS for name, total in totals.items()}
