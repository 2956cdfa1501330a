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
from planforge.steps import orders
from planforge.steps.graphs import for_target, generated, generated_for, prepared_model
from planforge.steps.work import StepContext, StepResult
from planforge.store.documents import encode

_SEARCH_SEED = 1  # the accuracy check generates with another
_GENERATED_FOR_SEARCH = 4


def prepared(work: StepContext, order: orders.Prepare) -> StepResult:
    original = load(Path(work.step.files["onnx"].path))
    model = prepare(original)
    graph = save(model, work.scratch)
    signature = signature_of(model)
    likely = resolve_profiles(signature, Shapes(profiles=(guess_extents(signature),)))
    facts = {
        "confirmed": confirm_unchanged(original, model, generated_for(model, likely, 1)),
        "nodes": model.graph.num_nodes(),
        "nodes_before": original.graph.num_nodes(),
        "normalisations": count_normalisations(model),
    }
    return StepResult({"graph": graph.onnx, "weights": graph.weights}, facts)


def converted(work: StepContext, order: orders.Convert) -> StepResult:
    before = prepared_model(work)
    model = for_target(work, before, order.profiles)
    confirmed = confirm_unchanged(before, model, generated_for(model, order.profiles, 2))
    del before
    require_unrolled(model)
    cache = (
        CalibrationCache.read(work.made("ranges", "calibration_cache")) if "ranges" in work.parents else None
    )
    result = _in_precision(work, order, model, _recipe(work, order, cache))
    graph = save(result.model, work.scratch)
    outputs = {
        "graph": graph.onnx,
        "weights": graph.weights,
        "typing": work.write("typing", encode(result.typing)),
    }
    if cache:
        readable = replace(cache, ranges=result.ranges or cache.ranges).for_tensorrt(order.device.tensorrt)
        outputs["calibration_cache"] = work.write("cache", readable.to_bytes())
    summary = result.summary
    facts = {
        "precision": summary.effective,
        "shares": summary.shares,
        "confirmed": confirmed,
        "lifted": len(summary.lifted),
        "reads_cache": result.ranges is not None,
        "warnings": work.warn(summary.warnings),
    }
    return StepResult(outputs, facts, {"summary": summary})


def _recipe(work: StepContext, order: orders.Convert, cache: CalibrationCache | None) -> Recipe:
    statistics = (
        Statistics.load(work.made("statistics", "statistics")) if "statistics" in work.parents else None
    )
    return Recipe(
        precision=order.precision,
        abilities=work.device.abilities,
        keep_fp32=order.keep_fp32,
        quantization=order.quantization,
        fp16=order.fp16,
        dla=order.dla,
        ranges=cache.usable_ranges() if cache else None,
        observed=statistics.amax if statistics else None,
        shapes={name: each.opt for name, each in order.profiles[0].items()},
        typing=first_typing(work.device) if order.typing == "auto" else order.typing,
    )


def _in_precision(work: StepContext, order: orders.Convert, model: ir.Model, recipe: Recipe) -> Converted:
    if order.search is None:
        return convert(model, recipe)
    data, inputs = work.step.datasets.get("calibration"), order.search.inputs
    if not data and (guessed := [each.name for each in inputs if each.is_guessed]):
        work.reporter.log(
            "info", f"No layers are searched for, since the values of {guessed[0]!r} are a guess."
        )
        return convert(model, recipe)
    feeds = (
        Loader(data.samples, inputs)
        if data
        else generated(inputs, order.profiles, _GENERATED_FOR_SEARCH, _SEARCH_SEED)
    )
    return fit(model, recipe, order.search.accuracy, feeds, work.reporter)
