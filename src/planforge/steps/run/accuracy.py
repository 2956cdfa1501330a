"""Judging an engine against its reference: measured on the target's GPU, or simulated where it has none."""

import math
from collections.abc import Iterator
from pathlib import Path

from planforge.accuracy.judge import Judge
from planforge.accuracy.review import require_checked
from planforge.accuracy.verdict import Verdict
from planforge.calibration.cache import CalibrationCache
from planforge.datasets.archives import read_arrays
from planforge.datasets.listing import ONLY_FILE, FeedSamples
from planforge.datasets.loader import Loader
from planforge.graph.analysis.ordering import reorderable_outputs
from planforge.graph.io.files import load
from planforge.graph.session import Session
from planforge.precision.formats import FORMATS
from planforge.precision.simulate import simulation
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Infer
from planforge.runtime.samples import Feed, read_samples, write_samples
from planforge.sources.files import Selection
from planforge.steps.accuracy import AccuracyConfig, AccuracyFacts, AccuracyStep
from planforge.steps.convert import ConvertFacts
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.engine import EngineFacts, typing_of
from planforge.steps.run.graphs import generated, prepared_model, sized_model

_GENERATED = 8
_USUAL_HEADROOM_DB, _WITHIN_REACH_DB = 3, 40


def judged(context: StepContext, step: AccuracyStep) -> StepResult:
    config = step.config
    if not (config.device.gpu or config.runs_on_cpu):
        why = "only a GPU can run a graph with plugins, and this target has none"
        facts = AccuracyFacts.unjudged(why, config.data, config.reference)
        context.warn(facts.failures)
        return StepResult(facts)
    samples = context.scratch / "samples"
    labels, loader = _pack(step, samples)
    judge = Judge(config.budget.accuracy, unordered=reorderable_outputs(prepared_model(context)))
    references, candidates = (
        _references(context, step, samples, loader),
        _candidates(context, config, samples),
    )
    for done, (reference, candidate, label) in enumerate(zip(references, candidates, labels, strict=True), 1):
        judge.add(reference, candidate, () if config.label_problem else label)
        context.reporter.progress("comparing outputs", done, len(labels))
    defaults = FORMATS[step.plan.settings.precision].gates
    verdict = require_checked(judge.verdict(), config.budget.accuracy, defaults, config.label_problem)
    facts = AccuracyFacts(
        data=config.data,
        reference=config.reference,
        verdict="pass" if verdict.passed else "fail",
        basis="measured" if config.device.gpu else "simulated",
        samples=loader.rows if loader else len(labels),
        failures=verdict.failures,
        **verdict.headline(),
        notes=verdict.notes,
        warnings=context.warn([*(loader.warnings if loader else ()), *_remarks(context, step, verdict)]),
    )
    return StepResult(facts, details={"verdict": verdict})


def _remarks(context: StepContext, step: AccuracyStep, verdict: Verdict) -> Iterator[str]:
    config, graph = step.config, step.engine.graph.config
    yield from verdict.notes
    if config.data == "generated" and (guessed := [each for each in config.budget.inputs if each.is_guessed]):
        yield (
            f"The values of {', '.join(repr(each.name) for each in guessed)} were guessed, so the verdict "
            f"may mean little. Give real samples, or set `inputs.{guessed[0].name}.value`."
        )
        return
    outputs = [output.name for output in EngineFacts.of(context.parents["engine"]).outputs]
    if config.reference == "supplied" and (
        unjudged := [name for name in outputs if name not in verdict.outputs]
    ):
        yield f"{', '.join(unjudged)}: not judged, since the expected outputs have no array of that name"
    could_lift = graph.precision != "fp32" and config.budget.accuracy.fallback == "auto"
    if not could_lift or verdict.margin >= 0:
        return
    if graph.search is None:
        yield "No layers were searched for to lift: " + (
            "that takes `calibration: {dataset: NAME}`."
            if config.runs_on_cpu
            else "a graph with plugins cannot be simulated. Name some under `keep_fp32`."
        )
    elif verdict.margin > -_WITHIN_REACH_DB:
        wider = math.ceil((config.budget.accuracy.headroom_db or _USUAL_HEADROOM_DB) - verdict.margin + 1)
        yield (
            "The search for layers to lift saw other samples than these. Calibrate on more, and on some like "
            f"these, or have it lift more with `accuracy: {{headroom_db: {wider}}}`."
        )


def _pack(step: AccuracyStep, path: Path) -> tuple[list[FeedSamples], Loader | None]:
    """Decode the samples once, for the reference and the engine alike."""
    config = step.config
    if "validation" not in step.datasets:
        return [()] * write_samples(path, generated(config.budget.inputs, config.profiles, _GENERATED)), None
    loader = Loader(step.datasets["validation"].samples, config.budget.inputs)
    try:
        loader.pack(path)
    except InputError as error:
        part = "the samples held out of calibration" if config.data == "held_out" else "the validation set"
        raise InputError(f"in {part}, {error}") from None
    return loader.feed_samples, loader


def _references(
    context: StepContext, step: AccuracyStep, samples: Path, loader: Loader | None
) -> Iterator[Feed]:
    config = step.config
    if config.reference == "supplied" and loader:
        return _supplied(context, step.datasets["expected"], loader)
    if config.reference == "fp32_engine":
        return read_samples(context.call(Infer(config.plan(context, "reference"), samples)))
    return map(Session(sized_model(context, config.profiles)).run, read_samples(samples))


def _candidates(context: StepContext, config: AccuracyConfig, samples: Path) -> Iterator[Feed]:
    if config.device.gpu:
        return read_samples(context.call(Infer(config.plan(context), samples)))
    reads_cache = ConvertFacts.of(context.parents["graph"]).reads_cache
    ranges = CalibrationCache.read(context.made("graph", "calibration_cache")).ranges if reads_cache else None
    model = simulation(load(context.made("graph", "graph")), typing_of(context), ranges)
    return map(Session(model, optimise=False).run, read_samples(samples))


def _supplied(context: StepContext, files: Selection, loader: Loader) -> Iterator[Feed]:
    expected = [each for each in files.samples if each.name not in loader.skipped]
    if len(expected) != len(loader):
        raise InputError(
            f"{len(expected)} files of expected outputs do not match {len(loader)} batches of inputs; "
            "give each validation sample as one whole batch, or let the model take a batch of 1"
        )
    ranks = {output.name: len(output.shape) for output in EngineFacts.of(context.parents["engine"]).outputs}
    ranks = {name: ranks[name] for name in read_arrays(expected[0].files[ONLY_FILE], ranks)}
    return (read_arrays(each.files[ONLY_FILE], ranks, list(ranks), each.row) for each in expected)
