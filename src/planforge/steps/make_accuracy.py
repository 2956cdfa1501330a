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
from planforge.steps import orders
from planforge.steps.graphs import generated, prepared_model, sized_model
from planforge.steps.make_engine import plan_of, typing_of
from planforge.steps.work import StepContext, StepResult

_GENERATED = 8
_USUAL_HEADROOM_DB, _WITHIN_REACH_DB = 3, 40


def accuracy(work: StepContext, order: orders.CheckAccuracy) -> StepResult:
    about = {"data": order.data, "reference": order.reference}
    if not (order.device.gpu or order.runs_on_cpu):
        why = "not judged: only a GPU can run a graph with plugins, and this target has none"
        return StepResult(facts={**about, "verdict": None, "basis": None, "failures": work.warn([why])})
    samples = work.scratch / "samples"
    labels, loader = _pack(work, order, samples)
    judge = Judge(order.budget.accuracy, unordered=reorderable_outputs(prepared_model(work)))
    references, candidates = _references(work, order, samples, loader), _candidates(work, order, samples)
    for done, (reference, candidate, label) in enumerate(zip(references, candidates, labels, strict=True), 1):
        judge.add(reference, candidate, () if order.label_problem else label)
        work.reporter.progress("comparing outputs", done, len(labels))
    defaults = FORMATS[work.parents["graph"].settings["precision"]].gates
    verdict = require_checked(judge.verdict(), order.budget.accuracy, defaults, order.label_problem)
    facts = {
        **about,
        "verdict": "pass" if verdict.passed else "fail",
        "basis": "measured" if order.device.gpu else "simulated",
        "samples": loader.rows if loader else len(labels),
        "failures": verdict.failures,
        **verdict.headline(),
        "notes": verdict.notes,
        "warnings": work.warn([*(loader.warnings if loader else ()), *_remarks(work, order, verdict)]),
    }
    return StepResult(facts=facts, details={"verdict": verdict})


def _remarks(work: StepContext, order: orders.CheckAccuracy, verdict: Verdict) -> Iterator[str]:
    yield from verdict.notes
    if order.data == "generated" and (guessed := [each for each in order.budget.inputs if each.is_guessed]):
        yield (
            f"The values of {', '.join(repr(each.name) for each in guessed)} were guessed, so the verdict "
            f"may mean little. Give real samples, or set `inputs.{guessed[0].name}.value`."
        )
        return
    outputs = [output["name"] for output in work.parents["engine"].facts["outputs"]]
    if order.reference == "supplied" and (
        unjudged := [name for name in outputs if name not in verdict.outputs]
    ):
        yield f"{', '.join(unjudged)}: not judged, since the expected outputs have no array of that name"
    graph = work.parents["graph"].settings
    could_lift = graph["precision"] != "fp32" and order.budget.accuracy.fallback == "auto"
    if not could_lift or verdict.margin >= 0:
        return
    if graph["search"] is None:
        yield "No layers were searched for to lift: " + (
            "that takes `calibration: {dataset: NAME}`."
            if order.runs_on_cpu
            else "a graph with plugins cannot be simulated. Name some under `keep_fp32`."
        )
    elif verdict.margin > -_WITHIN_REACH_DB:
        wider = math.ceil((order.budget.accuracy.headroom_db or _USUAL_HEADROOM_DB) - verdict.margin + 1)
        yield (
            "The search for layers to lift saw other samples than these. Calibrate on more, and on some like "
            f"these, or have it lift more with `accuracy: {{headroom_db: {wider}}}`."
        )


def _pack(
    work: StepContext, order: orders.CheckAccuracy, path: Path
) -> tuple[list[FeedSamples], Loader | None]:
    """Decode the samples once, for the reference and the engine alike."""
    if "validation" not in work.step.datasets:
        return [()] * write_samples(path, generated(order.budget.inputs, order.profiles, _GENERATED)), None
    loader = Loader(work.step.datasets["validation"].samples, order.budget.inputs)
    try:
        loader.pack(path)
    except InputError as error:
        part = "the samples held out of calibration" if order.data == "held_out" else "the validation set"
        raise InputError(f"in {part}, {error}") from None
    return loader.feed_samples, loader


def _references(
    work: StepContext, order: orders.CheckAccuracy, samples: Path, loader: Loader | None
) -> Iterator[Feed]:
    if order.reference == "supplied" and loader:
        return _supplied(work, loader)
    if order.reference == "fp32_engine":
        return read_samples(work.call(Infer(plan_of(work, order, "reference"), samples)))
    return map(Session(sized_model(work, order.profiles)).run, read_samples(samples))


def _candidates(work: StepContext, order: orders.CheckAccuracy, samples: Path) -> Iterator[Feed]:
    if order.device.gpu:
        return read_samples(work.call(Infer(plan_of(work, order), samples)))
    reads_cache = work.parents["graph"].facts["reads_cache"]
    ranges = CalibrationCache.read(work.made("graph", "calibration_cache")).ranges if reads_cache else None
    model = simulation(load(work.made("graph", "graph")), typing_of(work), ranges)
    return map(Session(model, optimise=False).run, read_samples(samples))


def _supplied(work: StepContext, loader: Loader) -> Iterator[Feed]:
    expected = [each for each in work.step.datasets["expected"].samples if each.name not in loader.skipped]
    if len(expected) != len(loader):
        raise InputError(
            f"{len(expected)} files of expected outputs do not match {len(loader)} batches of inputs; "
            "give each validation sample as one whole batch, or let the model take a batch of 1"
        )
    outputs = work.parents["engine"].facts["outputs"]
    ranks = {output["name"]: len(output["shape"]) for output in outputs}
    ranks = {name: ranks[name] for name in read_arrays(expected[0].files[ONLY_FILE], ranks)}
    return (read_arrays(each.files[ONLY_FILE], ranks, list(ranks), each.row) for each in expected)
