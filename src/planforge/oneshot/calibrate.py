"""A model and a folder of samples into a calibration cache for a given TensorRT."""

from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from planforge.calibration.cache import CalibrationCache, assume_version
from planforge.graph.io.files import read_signature
from planforge.oneshot.convert import build_to, companions, tell_assumptions
from planforge.oneshot.flags import SampleFlags, ShapeFlags, plugin_sections
from planforge.oneshot.record import Record
from planforge.oneshot.scratch import TARGET, Section, given, models_files, require_writable, scratch_project
from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.watcher import Watcher
from planforge.project.scaffold import name_for
from planforge.project.specs import engine_specs
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import Reporter
from planforge.runtime.tensorrt.header import version_number
from planforge.steps.calibrate import CalibrateStep
from planforge.steps.statistics import SamplesFacts

_DYNAMIC_SIZE = 1280


@dataclass(frozen=True)
class Calibration:
    onnx: Path
    samples: SampleFlags
    output: Path
    tensorrt_version: str | None = None
    values: Section = field(default_factory=dict)
    target: Section = field(default_factory=dict)
    variant: Section = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    register: tuple[str, ...] = ()
    engine: Path | None = None
    """Where to build an INT8 engine from the cache as well."""


@dataclass(frozen=True)
class Calibrated:
    path: str
    header: str
    tensors: int
    samples: int
    skipped: dict[str, str]
    engine: Record | None


def calibrate(wanted: Calibration, watcher: Watcher) -> Calibrated:
    if wanted.tensorrt_version:
        version_number(wanted.tensorrt_version)
    name = name_for(wanted.onnx)
    reporter = watcher.reporter(name)
    with scratch_project(wanted.target, {name: _model(wanted, reporter)}, wanted.samples.datasets) as planner:
        (spec,) = engine_specs(planner.project)
        planner.check_sources([spec])
        also = [wanted.engine, *companions(wanted.engine)] if wanted.engine else []
        require_writable([wanted.output, *also], models_files(planner))
        model = planner.model(name)
        tell_assumptions(planner, spec, reporter)
        if wanted.engine or model.calibrates_on_target or wanted.target.keys() & {"python", "ssh"}:
            planner.devices.refresh(TARGET, reporter)
        else:
            planner.devices.refresh_all([TARGET])  # only to find a GPU: the CPU will do without
        runner, step = Runner(planner, watcher), planner.step(CalibrateStep, spec)
        made = runner.ensure(step)
        measured = SamplesFacts.of(runner.ensure(step.needs.get("statistics", step)))
        cache = CalibrationCache.read(planner.store.objects.path(made.outputs["calibration_cache"]))
        cache = cache.for_tensorrt(wanted.tensorrt_version or _version_here(planner, reporter))
        write_atomically(wanted.output, cache.to_bytes())
        return Calibrated(
            path=str(wanted.output.absolute()),
            header=cache.header,
            tensors=len(cache.ranges),
            samples=measured.samples or 0,
            skipped=measured.skipped,
            engine=build_to(wanted.engine, planner, runner, spec) if wanted.engine else None,
        )


def _model(wanted: Calibration, reporter: Reporter) -> Section:
    signature, flags = read_signature(wanted.onnx), ShapeFlags(values=wanted.values)
    flags.require_used([signature])
    inputs = wanted.samples.inputs(signature, _DYNAMIC_SIZE) | wanted.samples.assumed_sizes(
        signature, reporter, wanted.values
    )
    return given(
        onnx=wanted.onnx,
        **flags.section(signature, inputs)[0],
        plugins=plugin_sections(signature, wanted.plugins, wanted.register),
        calibration=wanted.samples.calibration,
        # With nothing to judge, no sample need be held out.
        validation=None if wanted.engine else {"dataset": "samples"},
        variants={"int8": wanted.variant},
    )


def _version_here(planner: Planner, reporter: Reporter) -> str:
    """TensorRT-RTX reads no caches, so it does not count."""
    known = planner.devices.last_known(TARGET)
    if known and known.device.fingerprint.runtime == "tensorrt":
        return known.device.fingerprint.tensorrt
    for distribution in metadata.packages_distributions().get(
        "tensorrt", ()
    ):  # with no GPU it cannot be asked
        return metadata.version(distribution)
    return assume_version(reporter)
