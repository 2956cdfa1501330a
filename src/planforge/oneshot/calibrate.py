"""A model and a folder of samples into a calibration cache for a given TensorRT."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from planforge.calibration.cache import CalibrationCache, assume_version
from planforge.graph.io.files import read_signature
from planforge.oneshot.convert import Conversion, build_to, companions, tell_assumptions
from planforge.oneshot.flags import plugin_sections
from planforge.oneshot.record import Record
from planforge.oneshot.scratch import TARGET, Section, given, models_files, require_writable, scratch_project
from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.watcher import Watcher
from planforge.project.guesses import name_for
from planforge.project.specs import engine_specs
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import Reporter
from planforge.runtime.tensorrt.header import version_number
from planforge.steps.calibrate import CalibrateStep
from planforge.steps.statistics import SamplesFacts

_DYNAMIC_SIZE = 1280


@dataclass(frozen=True)
class Calibrated:
    path: str
    header: str
    tensors: int
    samples: int
    skipped: dict[str, str]
    engine: Record | None


def calibrate(
    onnx: Path, output: Path, wanted: Conversion, version: str | None, engine: Path | None, watcher: Watcher
) -> Calibrated:
    """Write a cache for TensorRT `version` to `output` and, if asked, build an INT8 `engine` from it."""
    if version:
        version_number(version)
    name = name_for(onnx)
    reporter = watcher.reporter(name)
    models = {name: _model(onnx, wanted, engine, reporter)}
    with scratch_project(wanted.target, models, wanted.samples.datasets) as planner:
        (spec,) = engine_specs(planner.project)
        planner.check_sources([spec])
        also = [engine, *companions(engine)] if engine else []
        require_writable([output, *also], models_files(planner))
        model = planner.model(name)
        tell_assumptions(planner, spec, reporter)
        if engine or model.calibrates_on_target or wanted.target.keys() & {"python", "ssh"}:
            planner.devices.refresh(TARGET, reporter)
        else:
            planner.devices.refresh_all([TARGET])  # only to find a GPU: the CPU will do without
        runner, step = Runner(planner, watcher), planner.step(CalibrateStep, spec)
        made = runner.ensure(step)
        measured = SamplesFacts.of(runner.ensure(step.needs.get("statistics", step)))
        cache = CalibrationCache.read(planner.store.objects.path(made.outputs["calibration_cache"]))
        cache = cache.for_tensorrt(version or _version_here(planner, reporter))
        write_atomically(output, cache.to_bytes())
        return Calibrated(
            path=str(output.absolute()),
            header=cache.header,
            tensors=len(cache.ranges),
            samples=measured.samples or 0,
            skipped=measured.skipped,
            engine=build_to(engine, planner, runner, spec) if engine else None,
        )


def _model(onnx: Path, wanted: Conversion, engine: Path | None, reporter: Reporter) -> Section:
    signature, flags = read_signature(onnx), wanted.shapes
    flags.require_used([signature])
    inputs = wanted.samples.inputs(signature, _DYNAMIC_SIZE)
    inputs |= wanted.samples.assumed_sizes(signature, reporter, flags.values)
    return given(
        onnx=onnx,
        **flags.section(signature, inputs)[0],
        plugins=plugin_sections(signature, wanted.plugins, wanted.register),
        calibration=wanted.samples.calibration,
        # With nothing to judge, no sample need be held out.
        validation=None if engine else {"dataset": "samples"},
        variants={"int8": wanted.variant},
    )


def _version_here(planner: Planner, reporter: Reporter) -> str:
    """The version of this machine's TensorRT. TensorRT-RTX reads no caches, so it does not count."""
    known = planner.devices.last_known(TARGET)
    if known and known.device.fingerprint.runtime == "tensorrt":
        return known.device.fingerprint.tensorrt
    installed = metadata.packages_distributions().get("tensorrt")  # with no GPU it cannot be probed
    return metadata.version(installed[0]) if installed else assume_version(reporter)
