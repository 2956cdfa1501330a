"""Running the reference and the engine on the same samples, a part at a time.

A detector's outputs take megabytes a photo, so those of a whole dataset would fill the disk.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from planforge.calibration.cache import CalibrationCache
from planforge.datasets.archives import read_arrays
from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, FeedSamples
from planforge.datasets.loader import Loader
from planforge.graph.ends.pixels import with_pixels
from planforge.graph.ends.spec import BoxOutput
from planforge.graph.io.files import load
from planforge.graph.session import Session
from planforge.precision.simulate import simulation
from planforge.runtime.decoding.heads import DETECTIONS, Fit
from planforge.runtime.decoding.readers import HeadReader
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Infer
from planforge.runtime.samples import Feed, read_samples, write_samples
from planforge.sources.files import Selection
from planforge.steps.accuracy import AccuracyConfig, AccuracyStep
from planforge.steps.convert import ConvertFacts
from planforge.steps.core.context import StepContext
from planforge.steps.core.ends import pixel_inputs
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import AccuracyBudget
from planforge.steps.engine import EngineFacts, EngineRunConfig, typing_of
from planforge.steps.run.graphs import generated, sized_model
from planforge.tasks.detect.reader import as_detections
from planforge.tasks.evaluator import Comparison, Evaluator, TaskSetup

GENERATED = 8
FEEDS_AT_ONCE = 500

Outputs = Callable[[Path], Iterator[Feed]]
"""Gives a model's outputs for a sample file."""


def evaluator_for(
    model: ModelPlan, budget: AccuracyBudget, samples: Selection | None, needs_labels: bool = True
) -> Evaluator[Any] | None:
    """What scores comparisons by the task. Without `needs_labels`, a data.yaml's split may lack labels."""
    if not (budget.task and samples):
        return None
    labels = samples.labels if needs_labels or not (samples.labels and samples.labels.is_empty) else None
    setup = TaskSetup(budget.task, budget.inputs, samples.samples, labels, model.signature.metadata)
    return budget.task.task.evaluator(setup)


def comparisons(context: StepContext, step: AccuracyStep, loader: Loader | None) -> Iterator[Comparison]:
    config, path = step.config, context.scratch / "samples"
    references = _references(context, step, loader)
    candidates = engine_outputs(context, config, config.budget.inputs, bool(config.device.gpu))
    fit, boxes = decoded_by(context), step.engine.graph.ends.boxes
    for part in _parts(config, loader, path):
        for sides in zip(read_samples(path), references(path, part), candidates(path), part, strict=True):
            yield _decoded(Comparison(*sides), fit, boxes) if fit and boxes else Comparison(*sides)


def decoded_by(context: StepContext) -> Fit | None:
    """The head whose outputs the parent `graph` turns into `detections`."""
    return ConvertFacts.of(context.parents["graph"]).decodes


def _decoded(comparison: Comparison, fit: Fit, boxes: BoxOutput) -> Comparison:
    """The reference is decoded by NumPy, so a fault in the engine's own decoding counts against it."""
    own, count = comparison.reference, comparison.candidate[DETECTIONS].shape[1]
    if missing := [name for name in fit.outputs if name not in own]:
        raise InputError(f"the expected outputs lack {', '.join(missing)}, which the task reads; add them")
    detections = as_detections(HeadReader(fit, boxes.sizes), comparison.inputs, own, boxes.size, count)
    return replace(comparison, reference=detections, fit=fit, undecoded=own)


def _parts(config: AccuracyConfig, loader: Loader | None, path: Path) -> Iterator[list[FeedSamples]]:
    """Decodes the samples once, for the reference and the engine alike."""
    if not loader:
        yield [()] * write_samples(path, generated(config.budget.inputs, config.profiles, GENERATED))
        return
    try:
        yield from loader.pack_in_parts(path, FEEDS_AT_ONCE)
    except InputError as error:
        part = "the samples held out of calibration" if config.data == "held_out" else "the validation set"
        raise InputError(f"in {part}, {error}") from None


def _references(
    context: StepContext, step: AccuracyStep, loader: Loader | None
) -> Callable[[Path, list[FeedSamples]], Iterator[Feed]]:
    config = step.config
    if config.reference == "supplied" and loader:
        return lambda _, part: _supplied(context, step, part)
    if config.reference == "fp32_engine":
        return lambda path, _: _inferred(context, Infer(config.plan(context, "reference"), path))
    session = Session(sized_model(context, config.profiles))
    return lambda path, _: map(session.run, read_samples(path))


def engine_outputs(
    context: StepContext, config: EngineRunConfig, inputs: Sequence[Input], measured: bool
) -> Outputs:
    """From the parent `engine` on the target's GPU, or else from a simulation of the parent `graph`.

    The sample file holds the model's `inputs`, of which the engine may take some as pixels.
    """
    run, pixels = _outputs(context, config, measured), pixel_inputs(inputs)

    def on_pixels(path: Path) -> Iterator[Feed]:
        write_samples(
            own := path.with_suffix(".pixels"), (with_pixels(feed, pixels) for feed in read_samples(path))
        )
        return run(own)

    return on_pixels if pixels else run


def _outputs(context: StepContext, config: EngineRunConfig, measured: bool) -> Outputs:
    if measured:
        return lambda path: _inferred(context, Infer(config.plan(context), path))
    reads_cache = ConvertFacts.of(context.parents["graph"]).reads_cache
    ranges = CalibrationCache.read(context.made("graph", "calibration_cache")).ranges if reads_cache else None
    session = Session(
        simulation(load(context.made("graph", "graph")), typing_of(context), ranges), optimise=False
    )
    return lambda path: map(session.run, read_samples(path))


def _inferred(context: StepContext, request: Infer) -> Iterator[Feed]:
    outputs = context.call(request)
    yield from read_samples(outputs)
    outputs.unlink()


def _supplied(context: StepContext, step: AccuracyStep, part: list[FeedSamples]) -> Iterator[Feed]:
    files = step.datasets["expected"]
    by_sample = {(each.name, each.row): each for each in files.samples}
    used = dict.fromkeys((sample.name, sample.row) for feed in part for sample in feed if sample)
    if len(used) != len(part):
        raise InputError(
            f"{len(used)} files of expected outputs do not match {len(part)} batches of inputs; "
            "give each validation sample as one whole batch, or let the model take a batch of 1"
        )
    expected = [by_sample[key] for key in used]
    own = step.model.signature if decoded_by(context) else EngineFacts.of(context.parents["engine"])
    ranks = {output.name: len(output.shape) for output in own.outputs}
    ranks = {name: ranks[name] for name in read_arrays(files.samples[0].files[ONLY_FILE], ranks)}
    return (read_arrays(each.files[ONLY_FILE], ranks, list(ranks), each.row) for each in expected)
