"""Judging an engine against its reference: measured on the target's GPU, or simulated where it has none."""

from collections.abc import Iterator
from dataclasses import replace

from planforge.accuracy.judge import Judge
from planforge.accuracy.review import require_checked
from planforge.accuracy.verdict import Verdict
from planforge.datasets.loader import Loader
from planforge.graph.analysis.ordering import Rows, reorderable_outputs
from planforge.precision.search.headroom import wider_headroom
from planforge.runtime.decoding.heads import DETECTIONS
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep, TaskFacts
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.engine import EngineFacts
from planforge.steps.run.comparisons import GENERATED, comparisons, decoded_by, evaluator_for
from planforge.steps.run.graphs import prepared_model

_COMPARING = "comparing outputs"
_WITHIN_REACH_DB = 40
_DETECTIONS = {DETECTIONS: Rows(DETECTIONS, axis=1, batched=True)}


def judged(context: StepContext, step: AccuracyStep) -> StepResult:
    config = step.config
    if not (config.device.gpu or config.runs_on_cpu):
        why = "only a GPU can run a graph with plugins, and this target has none"
        facts = AccuracyFacts.unjudged(why, config.data, config.reference)
        context.warn(facts.failures)
        return StepResult(facts)
    data = step.datasets.get("validation")
    samples = (
        [replace(each, class_index=None) if config.label_problem else each for each in data.samples]
        if data
        else []
    )
    loader = Loader(samples, config.budget.inputs) if samples else None
    evaluator = evaluator_for(step.model, config.budget, data)
    unordered = _DETECTIONS if decoded_by(context) else reorderable_outputs(prepared_model(context))
    judge = Judge(config.budget.accuracy, unordered, evaluator)
    for done, comparison in enumerate(comparisons(context, step, loader), 1):
        judge.add(comparison)
        context.reporter.progress(_COMPARING, done, max(done + 1, len(loader) if loader else GENERATED))
    context.reporter.progress(_COMPARING, done, done)
    defaults = step.plan.spec.default_gates
    verdict = require_checked(judge.verdict(), config.budget.accuracy, defaults, config.label_problem)
    facts = AccuracyFacts(
        data=config.data,
        reference=config.reference,
        verdict="pass" if verdict.passed else "fail",
        basis="measured" if config.device.gpu else "simulated",
        samples=loader.rows if loader else verdict.samples,
        task=TaskFacts.of(verdict) if config.budget.task else None,
        failures=verdict.failures,
        **verdict.headline(),
        notes=verdict.notes,
        warnings=context.warn([*(loader.warnings if loader else ()), *_remarks(context, step, verdict)]),
    )
    details: dict[str, object] = {"verdict": verdict}
    if verdict.task:  # or the outputs need not be predictions at all
        details["predictions"] = [
            {"name": sample.name, "found": found} | ({} if sample.row is None else {"row": sample.row})
            for sample, found in judge.predictions()
        ]
    return StepResult(facts, details=details)


def _remarks(context: StepContext, step: AccuracyStep, verdict: Verdict) -> Iterator[str]:
    config, graph = step.config, context.parents["graph"].settings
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
    own = step.engine.plan.settings.accuracy  # a candidate is judged by another variant's budget
    could_lift = graph["precision"] != "fp32" and own.fallback == "auto"
    if not could_lift or verdict.margin >= 0:
        return
    if graph["search"] is None:
        yield "No layers were searched for to lift: " + (
            "that takes `calibration: {dataset: NAME}`."
            if config.runs_on_cpu
            else "a graph with plugins cannot be simulated. Name some under `keep_fp32`."
        )
    elif verdict.margin > -_WITHIN_REACH_DB:
        wider = wider_headroom(config.budget.accuracy, verdict.margin)
        yield (
            "The search for layers to lift saw other samples than these. Calibrate on more, and on some like "
            f"these, or have it lift more with `accuracy: {{headroom_db: {wider}}}`."
        )
