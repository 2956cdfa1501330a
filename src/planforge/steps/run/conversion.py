"""Preparing a model, and converting it for a target."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from planforge.calibration.cache import CalibrationCache
from planforge.calibration.statistics import Statistics
from planforge.datasets.loader import Loader
from planforge.graph.analysis.numerics import count_normalisations
from planforge.graph.io.files import load, save, signature_of
from planforge.graph.passes.confirm import confirm_unchanged
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.quirks import require_unrolled
from planforge.precision.convert import Converted, convert
from planforge.precision.formats import first_typing
from planforge.precision.recipe import Recipe
from planforge.precision.search.fit import fit
from planforge.project.guesses import guess_extents
from planforge.project.model import Shapes
from planforge.project.profiles import resolve_profiles
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.prepare import PrepareFacts
from planforge.steps.run.comparisons import evaluator_for
from planforge.steps.run.ends import Decoding, with_ends
from planforge.steps.run.graphs import for_target, generated, generated_for, prepared_model
from planforge.store.documents import encode

_SEARCH_SEED = 1  # the accuracy check generates with another
_GENERATED_FOR_SEARCH = 4


def prepared(context: StepContext, onnx: Path) -> StepResult:
    original = load(onnx)
    model = prepare(original)
    graph = save(model, context.scratch)
    signature = signature_of(model)
    likely = resolve_profiles(signature, Shapes(profiles=(guess_extents(signature),)))
    facts = PrepareFacts(
        confirmed=confirm_unchanged(original, model, generated_for(model, likely, 1)),
        nodes=model.graph.num_nodes(),
        nodes_before=original.graph.num_nodes(),
        normalisations=count_normalisations(model),
    )
    return StepResult(facts, {"graph": graph.onnx, "weights": graph.weights})


def converted(context: StepContext, step: ConvertStep) -> StepResult:
    config = step.config
    before = prepared_model(context)
    model = for_target(context, before, config.profiles)
    confirmed = confirm_unchanged(before, model, generated_for(model, config.profiles, 2))
    del before
    require_unrolled(model)
    ends = config.in_engine
    decoding = Decoding.of(model, ends.boxes, config.profiles[0]) if ends.boxes else None
    cache = (
        CalibrationCache.read(context.made("ranges", "calibration_cache"))
        if "ranges" in context.parents
        else None
    )
    statistics = (
        Statistics.load(context.made("statistics", "statistics")) if "statistics" in context.parents else None
    )
    result = _in_precision(context, step, model, _recipe(step, cache, statistics), statistics)
    result = with_ends(result, ends, decoding)
    graph = save(result.model, context.scratch)
    outputs = {
        "graph": graph.onnx,
        "weights": graph.weights,
        "typing": context.write("typing", encode(result.typing)),
    }
    if cache:
        readable = replace(cache, ranges=result.ranges or cache.ranges).for_tensorrt(config.device.tensorrt)
        outputs["calibration_cache"] = context.write("cache", readable.to_bytes())
    summary = result.summary
    facts = ConvertFacts(
        precision=summary.effective,
        shares=summary.shares,
        confirmed=confirmed,
        lifted=len(summary.lifted),
        reads_cache=result.ranges is not None,
        warnings=context.warn(summary.warnings),
    )
    if decoding:
        facts = facts.model_copy(update={"decodes": decoding.fit})
    return StepResult(facts, outputs, {"summary": summary})


def _recipe(step: ConvertStep, cache: CalibrationCache | None, statistics: Statistics | None) -> Recipe:
    config, device = step.config, step.plan.device
    return Recipe(
        precision=config.precision,
        abilities=device.abilities,
        keep_fp32=config.keep_fp32,
        quantization=config.quantization,
        fp16=config.fp16,
        dla=config.dla,
        ranges=cache.usable_ranges() if cache else None,
        observed=statistics.amax if statistics else None,
        shapes={name: each.opt for name, each in config.profiles[0].items()},
        typing=first_typing(device) if config.typing == "auto" else config.typing,
        placement=config.placement,
        keep_fp16=config.keep_fp16,
    )


def _in_precision(
    context: StepContext, step: ConvertStep, model: ir.Model, recipe: Recipe, statistics: Statistics | None
) -> Converted:
    config = step.config
    if config.search is None:
        return convert(model, recipe)
    data, inputs = step.datasets.get("calibration"), config.search.inputs
    if not data and (guessed := [each.name for each in inputs if each.is_guessed]):
        context.reporter.log(
            "info", f"No layers are searched for, since the values of {guessed[0]!r} are a guess."
        )
        return convert(model, recipe)
    feeds = (
        Loader(data.samples, inputs)
        if data
        else generated(inputs, config.profiles, _GENERATED_FOR_SEARCH, _SEARCH_SEED)
    )
    evaluator = evaluator_for(step.model, config.search, data, needs_labels=False)
    return fit(model, recipe, config.search.accuracy, feeds, context.reporter, evaluator, statistics)
