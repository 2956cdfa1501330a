"""ONNX files into engine files, each with its timing cache and its record beside it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from planforge.datasets.settings import ImageSettings
from planforge.graph.io.files import read_signature
from planforge.graph.signature import Signature
from planforge.oneshot.flags import SampleFlags, ShapeFlags, plugin_sections
from planforge.oneshot.ranges import narrowed
from planforge.oneshot.record import Record, record_of
from planforge.oneshot.scratch import TARGET, Section, given, models_files, require_writable, scratch_project
from planforge.planning.planner import Planner
from planforge.planning.runner import Runner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.precision.formats import AUTO, WITH_RANGES, needs_ranges
from planforge.project.guesses import name_for, takes_tokens
from planforge.project.loader import project_from
from planforge.project.specs import EngineSpec, engine_specs
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import Reporter
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep
from planforge.steps.convert import ConvertStep
from planforge.steps.engine import EngineStep
from planforge.steps.timing_cache import offer_timing_cache

# What a transformer wants: exact FP32 where it is FP32, and one stream so that CUDA graphs can replay it.
_FOR_TOKENS = {"tf32": False, "optimization_level": 3, "aux_streams": 0, "profiling_verbosity": "detailed"}


@dataclass(frozen=True)
class Conversion:
    precision: str = "fp16"
    shapes: ShapeFlags = field(default_factory=ShapeFlags)
    target: Section = field(default_factory=dict)
    """A target's settings, as a project file has them."""
    variant: Section = field(default_factory=dict)
    """A variant's settings, as a project file has them: builder settings, `keep_fp32`, `accuracy`."""
    plugins: tuple[str, ...] = ()
    register: tuple[str, ...] = ()
    calibration_cache: Path | None = None
    samples: SampleFlags = field(default_factory=SampleFlags)
    check: bool = True


def convert(engines: Mapping[Path, Path], conversion: Conversion, watcher: Watcher = NOBODY) -> list[Record]:
    """`engines` maps each ONNX file to its engine file. All are checked before any is built."""
    signatures = _read_all(list(engines))
    conversion.shapes.require_used(list(signatures.values()))
    if conversion.precision.lower() in WITH_RANGES and not (
        conversion.calibration_cache or conversion.samples.path
    ):
        _require_own_scales(signatures, conversion.precision)
    if conversion.calibration_cache and conversion.precision.lower() not in (*WITH_RANGES, AUTO):
        raise InputError(f"{conversion.precision.upper()} reads no calibration cache. Add --precision int8.")
    if conversion.precision.lower() == AUTO and not conversion.check:
        raise InputError(
            "--precision auto chooses among the engines that pass their check. Remove --no-check."
        )
    names = _names(list(engines))
    models = {names[onnx]: _model(onnx, signatures[onnx], conversion, watcher) for onnx in engines}
    if conversion.register and not any("plugins" in model for model in models.values()):
        raise InputError("There is no plugin library to call --register in. Name one with --plugin-lib.")
    outputs = {names[onnx]: engine for onnx, engine in engines.items()}
    with scratch_project(conversion.target, models, conversion.samples.datasets) as planner:
        specs = engine_specs(planner.project)
        planner.check_sources(specs)
        _require_free(engines, planner)
        for spec in specs:
            tell_assumptions(planner, spec, watcher.reporter(spec.model))
        planner.devices.refresh(TARGET, watcher.reporter(TARGET))
        for spec in specs:
            for note in planner.step(ConvertStep, spec).notes():  # planning refuses ops that the target lacks
                watcher.reporter(spec.model).log("warning", note)
        runner = Runner(planner, watcher)
        return [build_to(outputs[spec.model], planner, runner, spec, conversion.check) for spec in specs]


def tell_assumptions(planner: Planner, spec: EngineSpec, reporter: Reporter) -> None:
    """Log each picture input's whole preprocessing, since flags may have given only part of it."""
    model = planner.model(spec.model)
    data = model.calibration_data()
    for each in model.layout(spec.shapes).inputs if data and data.is_pictures else ():
        if each.value is None:
            image = each.image or ImageSettings()
            flags = " ".join(f"--{setting}" for setting in str(image).split(", "))
            said = f"the preprocessing of {each.name!r} {'is' if each.image else 'is assumed to be'} {flags}"
            reporter.log("info" if each.image else "warning", said)
            if each.name in model.signature.scaled_inputs and image.scale > 1:
                reporter.log(
                    "warning", f"the graph itself divides {each.name!r} by 255, so it likely wants --scale 1"
                )


def build_to(output: Path, planner: Planner, runner: Runner, spec: EngineSpec, check: bool = True) -> Record:
    """Build an engine and write it with its record. It is written even if its accuracy check cannot run."""
    step, store = planner.step(EngineStep, spec), planner.store
    timing_cache, record_file = companions(output)
    if timing_cache.is_file():
        offer_timing_cache(store, step.slot, timing_cache.read_bytes())
    engine, failure = runner.ensure(step), None
    try:
        checked = runner.ensure(planner.step(AccuracyStep, spec)) if check else None
        accuracy = AccuracyFacts.of(checked) if checked else AccuracyFacts.unjudged("the check was skipped")
    except PlanforgeError as error:
        accuracy, failure = AccuracyFacts.unjudged(str(error)), error
    record = record_of(planner, spec, engine, accuracy, output)
    store.objects.copy_out(engine.outputs["engine"], output)
    if "timing_cache" in engine.state:
        store.objects.copy_out(engine.state["timing_cache"], timing_cache)
    write_atomically(record_file, record.to_json())
    if failure:
        raise type(failure)(
            f"{output} was built, but could not be checked: {failure}\nMend that, or pass --no-check."
        )
    return record


def companions(engine: Path) -> tuple[Path, Path]:
    return engine.with_suffix(".timing.cache"), engine.with_suffix(".json")


def engines_in(onnx_folder: Path, output_folder: Path) -> dict[Path, Path]:
    found = [path for path in onnx_folder.glob("[!.]*") if path.suffix.lower() == ".onnx"]
    if not found:
        raise InputError(f"There are no .onnx files in {onnx_folder}. Name the folder that holds them.")
    return {path: output_folder / f"{path.stem}.plan" for path in sorted(found)}


def _read_all(paths: list[Path]) -> dict[Path, Signature]:
    signatures, problems = {}, []
    for path in paths:
        try:
            signatures[path] = read_signature(path)
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    return signatures


def _require_own_scales(signatures: Mapping[Path, Signature], precision: str) -> None:
    for path, signature in signatures.items():
        if needs_ranges(precision.lower(), signature.operators):
            raise InputError(
                f"{precision.upper()} needs ranges for {path}. Give a cache (--calibration-cache) "
                "or samples to calibrate on (--images-dir)."
            )


def _require_free(engines: Mapping[Path, Path], planner: Planner) -> None:
    for engine in engines.values():
        if engine in companions(engine):
            raise InputError(
                f"{engine} is the name of the engine's record. End its name in .engine or .plan."
            )
    written = [path for engine in engines.values() for path in (engine, *companions(engine))]
    require_writable(written, models_files(planner))


def _names(paths: list[Path]) -> dict[Path, str]:
    names = [name_for(path) for path in paths]
    return {
        path: name if names.count(name) == 1 else f"{name[:56]}-{index}"
        for index, (path, name) in enumerate(zip(paths, names, strict=True))
    }


def _model(onnx: Path, signature: Signature, conversion: Conversion, watcher: Watcher) -> Section:
    reporter = watcher.reporter(onnx.name)
    samples = conversion.samples
    sizes = samples.assumed_sizes(signature, reporter, conversion.shapes.values) if samples.path else {}
    shapes, guessed = conversion.shapes.section(signature, samples.inputs(signature) | sizes)
    if guessed:
        (so_far,) = project_from({"models": {name_for(onnx): {"onnx": onnx, **shapes}}}, onnx).models.values()
        extents = shapes["profiles"] = narrowed(onnx, signature, so_far, guessed, strict=conversion.check)
        flags = " ".join(f"--dim {shlex.quote(name)}={','.join(map(str, extents[name]))}" for name in guessed)
        reporter.log("warning", f"no range was given for a dynamic dimension, so this assumes {flags}")
    plugins = plugin_sections(signature, conversion.plugins, conversion.register)
    for plugin in plugins:
        reporter.log("info", f"using the plugin library {plugin['library']}")
    defaults = dict(_FOR_TOKENS if takes_tokens(signature) else {})
    if conversion.precision.lower() == AUTO:  # which tries the levels itself
        defaults.pop("optimization_level", None)
    variant = {**defaults, **conversion.variant}
    if not conversion.check and not samples.path:  # the search would judge on the same made-up inputs
        variant["accuracy"] = {"fallback": "none"}
    return given(
        onnx=onnx,
        **shapes,
        plugins=plugins,
        calibration=given(cache=conversion.calibration_cache) | samples.calibration,
        variants={conversion.precision.lower(): {**variant, "precision": conversion.precision}},
    )
