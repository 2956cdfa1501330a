"""Statistics, and the three ways to a calibration cache: chosen from them, imported, or TensorRT's own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from planforge.calibration.cache import DEFAULT_TENSORRT, CalibrationCache, algorithm_for
from planforge.calibration.collect import collect
from planforge.calibration.gpu import GpuAccess
from planforge.calibration.statistics import Statistics, choose_ranges
from planforge.datasets.loader import Loader
from planforge.graph.io.files import load, save
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Calibrate, Network, Profile
from planforge.runtime.tensorrt.header import version_number
from planforge.sources.fleet import within_reach
from planforge.steps import orders
from planforge.steps.graphs import for_target, prepared_model, sized_model
from planforge.steps.work import StepContext, StepResult


def statistics(work: StepContext, order: orders.Gather) -> StepResult:
    target = None if order.where == "cpu" else _local_gpu(work)
    if order.where == "gpu" and not target:
        raise InputError(
            "`calibration.device` is gpu, but no target on this machine has one; use `device: auto`"
        )
    gpu = _access(work, target, order.profiles) if target else None
    return _gather(work, order, replace(gpu, startup_seconds=0) if gpu and order.where == "gpu" else gpu)


def statistics_on_device(work: StepContext, order: orders.GatherOnDevice) -> StepResult:
    gpu = _access(work, work.target, order.profiles)
    return _gather(work, order, replace(gpu, plugins=order.plugins, options=order.options))


def chosen(work: StepContext, order: orders.ChooseRanges) -> StepResult:
    gathered = Statistics.load(work.made("statistics", "statistics"))
    ranges = choose_ranges(gathered, order.method, order.percentile or 100)
    # The stored cache serves every target, each of which gets a copy under its own header.
    cache = CalibrationCache(version_number(DEFAULT_TENSORRT), algorithm_for(order.method), ranges)
    return _cached(
        work, cache, {"method": order.method, "samples": work.parents["statistics"].facts["samples"]}
    )


def imported(work: StepContext, order: orders.ImportCache) -> StepResult:
    cache = CalibrationCache.read(Path(work.step.files["cache"].path))
    # The cache was made from the user's own file, whose constants the prepared graph has folded away.
    graph = load(Path(work.step.needs["prepared"].files["onnx"].path)).graph
    values = [
        *graph.inputs,
        *graph.initializers.values(),
        *(each for node in graph.all_nodes() for each in node.outputs),
    ]
    cache.require_match(value.name for value in values if value.name)
    return _cached(work, cache, {"method": "imported"})


def native(work: StepContext, order: orders.CalibrateNatively) -> StepResult:
    loader = Loader(work.step.datasets["calibration"].samples, order.inputs)
    loader.pack(work.scratch / "samples")
    warnings = work.warn(loader.warnings)
    graph = save(for_target(work, prepared_model(work), order.profiles), work.folder("graph"))
    network = Network(graph, order.profiles, order.plugins, order.custom_ops)
    cache = CalibrationCache.read(work.call(Calibrate(network, work.scratch / "samples", order.options)))
    facts = {"method": "tensorrt", "samples": loader.rows, "skipped": loader.skipped, "warnings": warnings}
    return _cached(work, cache, facts)


def _local_gpu(work: StepContext) -> str | None:
    project = work.project
    local = (
        name for name, target in project.targets.items() if not target.ssh and within_reach(project, name)
    )
    known = ((name, work.devices.last_known(name)) for name in local)
    return next((name for name, found in known if found and found.device.fingerprint.gpu), None)


def _access(work: StepContext, target: str, profiles: tuple[Profile, ...]) -> GpuAccess:
    abilities = work.devices.require(target).device.abilities
    call = work.devices.worker(target, work.reporter).call
    return GpuAccess(
        target, call, profiles, abilities, options=work.project.targets[target].builder_options()
    )


def _gather(
    work: StepContext, order: orders.Gather | orders.GatherOnDevice, gpu: GpuAccess | None
) -> StepResult:
    loader = Loader(work.step.datasets["calibration"].samples, order.inputs)
    gathered = collect(sized_model(work, order.profiles), loader, work.reporter, gpu)
    gathered.save(work.scratch / "statistics")
    facts = {
        "samples": loader.rows,
        "ran_on": gathered.ran_on,
        "skipped": loader.skipped,
        "warnings": work.warn(loader.warnings),
    }
    return StepResult({"statistics": work.scratch / "statistics"}, facts)


def _cached(work: StepContext, cache: CalibrationCache, facts: dict[str, Any]) -> StepResult:
    outputs = {"calibration_cache": work.write("cache", cache.to_bytes())}
    return StepResult(outputs, {**facts, "header": cache.header, "tensors": len(cache.ranges)})
