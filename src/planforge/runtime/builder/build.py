"""Building an engine, with the caches that go in and come out."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from planforge.runtime.builder.calibrators import CacheSource
from planforge.runtime.builder.layers import read_layers, why_not_on_dla
from planforge.runtime.builder.network import ParsedNetwork, parse
from planforge.runtime.builder.precisions import apply_typing, warn_of_lost_pins
from planforge.runtime.builder.timings import Timings
from planforge.runtime.cuda.driver import Gpu
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.inference.loaded_engine import LoadedEngine
from planforge.runtime.messages import Build, Built, Layer, Plan
from planforge.runtime.tensorrt.logs import Log, progress_monitor
from planforge.runtime.tensorrt.toolkit import Toolkit


def build(request: Build, toolkit: Toolkit) -> Built:
    started = time.perf_counter()
    built, node_names = _write_plan(request, toolkit)
    if toolkit.gpu:
        try:
            built = _inspect(request, toolkit, toolkit.gpu, built, node_names)
        except PlanforgeError as error:
            if not _is_for_other_gpus(request, toolkit, toolkit.gpu):
                raise
            toolkit.trt.log.warn(f"The engine was built, but not loaded here. {error}")
    if request.options.dla_core is not None:
        _require_dla(built.layers, toolkit.trt.log)
    warn_of_lost_pins(request.typing, built.layers, toolkit.trt.log)
    return replace(built, seconds=time.perf_counter() - started, warnings=tuple(toolkit.trt.log.warnings))


def _require_dla(layers: tuple[Layer, ...], log: Log) -> None:
    if reason := why_not_on_dla(layers):
        raise PlanforgeError(f"{reason}. Set `gpu_fallback: false` to learn why, or remove `dla_core`.")
    if not any(layer.kind for layer in layers):
        log.warn("Which layers run on the DLA was not checked: that takes `profiling_verbosity: detailed`.")
    elif on_gpu := [layer.name for layer in layers if layer.computes and why_not_on_dla([layer])]:
        log.warn(f"{len(on_gpu)} layers fell back from the DLA to the GPU, such as {on_gpu[0]}.")


def _write_plan(request: Build, toolkit: Toolkit) -> tuple[Built, set[str]]:
    """Build the engine file. Returning frees the builder and weights, which matters on a Jetson."""
    trt, out = toolkit.trt, toolkit.job.out
    parsed = parse(toolkit, request.network, request.options, request.typing.strong)
    apply_typing(parsed, request.typing, request.options)
    timings = None if trt.is_rtx else Timings(parsed.builder, parsed.config, request.timing_caches, trt.log)
    built = Built(out / "model.engine", None, False, 0.0, parsed.inputs, parsed.outputs)
    built.engine.write_bytes(_run_builder(parsed, request))
    if timings:
        built = _with_cache(built, timings.serialize())
        built = replace(built, warm=timings.warm, refused_caches=timings.refused)
    return built, {layer.name for layer in parsed.layers}


def _run_builder(parsed: ParsedNetwork, request: Build) -> Any:
    api, reporter = parsed.toolkit.trt.api, parsed.toolkit.job.reporter
    path = request.calibration_cache
    ranges = CacheSource(parsed, path, request.typing.strong) if path else None
    if hasattr(api, "IProgressMonitor"):
        monitor = progress_monitor(api, reporter, stop=lambda: bool(ranges and ranges.error))
        parsed.config.progress_monitor = monitor
    reporter.progress("Building", 0, None)
    plan = parsed.try_build()
    if ranges and ranges.error:
        raise ranges.error
    if plan is None:
        raise parsed.failure("build the engine")
    reporter.progress("Building", 1, 1)
    return plan


def _inspect(request: Build, toolkit: Toolkit, gpu: Gpu, built: Built, node_names: set[str]) -> Built:
    """Load the engine, which proves that it loads, and read back what the builder made of the graph."""
    plan = Plan(built.engine, request.network.plugins, request.timing_cache, request.options.dla_core)
    with closing(LoadedEngine(toolkit.trt, gpu, plan)) as loaded:
        if toolkit.trt.is_rtx:
            loaded.create_context()  # this compiles its kernels
            built = replace(_with_cache(built, loaded.runtime_cache()), warm=loaded.warm)
        inputs = {spec.name for spec in built.inputs}
        return replace(built, layers=read_layers(loaded.layer_information(), node_names, inputs))


def _with_cache(built: Built, content: bytes | None) -> Built:
    if not content:
        return built
    path = built.engine.with_name("timing.cache")
    path.write_bytes(content)
    return replace(built, timing_cache=path)


def _is_for_other_gpus(request: Build, toolkit: Toolkit, gpu: Gpu) -> bool:
    targeted = request.options.compute_capabilities or toolkit.trt.rtx_capabilities()
    return toolkit.trt.is_rtx and gpu.info.compute_capability not in targeted
