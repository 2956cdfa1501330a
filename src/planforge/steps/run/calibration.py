"""Statistics, and the three ways to a calibration cache: chosen from them, imported, or TensorRT's own."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from planforge.calibration.cache import DEFAULT_TENSORRT, CalibrationCache, algorithm_for
from planforge.calibration.collect import GpuPass, collect
from planforge.calibration.statistics import Statistics, choose_ranges
from planforge.datasets.loader import Loader
from planforge.graph.io.files import load, save
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Calibrate, Network
from planforge.runtime.tensorrt.header import version_number
from planforge.sources.devices import within_reach
from planforge.steps.calibrate import CalibrateFacts, CalibrateStep, RangesConfig
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.run.graphs import for_target, prepared_model, sized_model
from planforge.steps.statistics import StatisticsFacts, StatisticsStep, TargetMeasuringConfig


def statistics(context: StepContext, step: StatisticsStep) -> StepResult:
    config = step.config
    loader = Loader(step.datasets["calibration"].samples, config.inputs)
    gathered = collect(sized_model(context, config.profiles), loader, context.reporter, _gpu(context, step))
    gathered.save(context.scratch / "statistics")
    facts = StatisticsFacts(
        samples=loader.rows,
        ran_on=gathered.ran_on,
        skipped=loader.skipped,
        warnings=context.warn(loader.warnings),
    )
    return StepResult(facts, {"statistics": context.scratch / "statistics"})


def calibration_cache(context: StepContext, step: CalibrateStep) -> StepResult:
    match step.config:
        case RangesConfig() as config:
            return _chosen(context, config)
        case TargetMeasuringConfig() as config:
            return _native(context, config, Loader(step.datasets["calibration"].samples, config.inputs))
    return _imported(context, Path(step.files["cache"].path), step.model.section.onnx)


def _chosen(context: StepContext, config: RangesConfig) -> StepResult:
    gathered = Statistics.load(context.made("statistics", "statistics"))
    ranges = choose_ranges(gathered, config.method, config.percentile or 100)
    # The stored cache serves every target, each of which gets a copy under its own header.
    cache = CalibrationCache(version_number(DEFAULT_TENSORRT), algorithm_for(config.method), ranges)
    return _result(context, cache, config.method, StatisticsFacts.of(context.parents["statistics"]).samples)


def _imported(context: StepContext, path: Path, onnx: Path) -> StepResult:
    cache = CalibrationCache.read(path)
    # The cache was made from the user's own file, whose constants the prepared graph has folded away.
    graph = load(onnx).graph
    outputs = (each for node in graph.all_nodes() for each in node.outputs)
    values = (*graph.inputs, *graph.initializers.values(), *outputs)
    cache.require_match(value.name for value in values if value.name)
    return _result(context, cache, "imported")


def _native(context: StepContext, config: TargetMeasuringConfig, loader: Loader) -> StepResult:
    loader.pack(samples := context.scratch / "samples")
    warnings = context.warn(loader.warnings)
    graph = save(for_target(context, prepared_model(context), config.profiles), context.folder("graph"))
    network = Network(graph, config.profiles, config.plugins, config.custom_ops)
    cache = CalibrationCache.read(context.call(Calibrate(network, samples, config.options)))
    return _result(context, cache, "tensorrt", loader.rows, loader.skipped, warnings)


def _result(
    context: StepContext,
    cache: CalibrationCache,
    method: str,
    samples: int | None = None,
    skipped: dict[str, str] | None = None,
    warnings: tuple[str, ...] = (),
) -> StepResult:
    facts = CalibrateFacts(
        method=method,
        header=cache.header,
        tensors=len(cache.ranges),
        samples=samples,
        skipped=skipped or {},
        warnings=warnings,
    )
    return StepResult(facts, {"calibration_cache": context.write("cache", cache.to_bytes())})


def _gpu(context: StepContext, step: StatisticsStep) -> GpuPass | None:
    """The step's own target or else, if the settings allow it, a GPU of this machine."""
    config, project = step.config, step.model.project

    def access(target: str) -> GpuPass:
        abilities = context.devices.require(target).device.abilities
        call = partial(context.gpu.call, target, reporter=context.reporter)
        options = project.targets[target].builder_options()
        return GpuPass(target, call, config.profiles, abilities, options=options)

    if isinstance(config, TargetMeasuringConfig):
        return replace(access(str(context.target)), plugins=config.plugins, options=config.options)
    for name, target in project.targets.items() if config.where != "cpu" else ():
        known = not target.ssh and within_reach(project, name) and context.devices.last_known(name)
        if known and known.device.fingerprint.gpu:
            return replace(access(name), startup_seconds=0) if config.where == "gpu" else access(name)
    if config.where == "gpu":
        raise InputError(
            "`calibration.device` is gpu, but no target on this machine has one; use `device: auto`"
        )
    return None
