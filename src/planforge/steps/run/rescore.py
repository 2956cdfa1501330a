"""Running a released model on today's validation set: on the target's GPU, or else simulated."""

from collections.abc import Iterator

from planforge.accuracy.task import NEAR_ZERO
from planforge.datasets.loader import Loader
from planforge.graph.io.files import load
from planforge.runtime.samples import read_samples
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.rescore import RescoreConfig, RescoreFacts, RescoreStep
from planforge.steps.run.comparisons import FEEDS_AT_ONCE, decoded_by, engine_outputs
from planforge.tasks.evaluator import Comparison, TaskSetup
from planforge.tasks.metric import points

_SCORING = "scoring the live model"


def rescored(context: StepContext, step: RescoreStep) -> StepResult:
    config, data = step.config, step.datasets["validation"]
    task, loader = config.task.task, Loader(data.samples, config.inputs)
    has_graph = all(map(context.store.holds, context.parents["graph"].outputs.values()))
    metadata = dict(load(context.made("graph", "graph")).metadata_props) if has_graph else {}
    evaluator = task.evaluator(TaskSetup(config.task, config.inputs, data.samples, data.labels, metadata))
    records = [record for each in _outputs(context, config, loader) for record in evaluator.read(each)]
    if not (metric := evaluator.measured(records, explain=False)):
        why = evaluator.label_problem(records) or f"they give it no {task.title}"
    elif _has_collapsed(metric.candidate, config.recorded):
        why = f"it scores only {points(metric.candidate)} {task.title} on them"
    else:
        return StepResult(RescoreFacts(metric=task.title, value=metric.candidate))
    return StepResult(RescoreFacts(metric=task.title, problem=f"today's labels do not fit it: {why}"))


def _outputs(context: StepContext, config: RescoreConfig, loader: Loader) -> Iterator[Comparison]:
    """With the model on both sides, since only its own score is wanted."""
    path, fit, done = context.scratch / "samples", decoded_by(context), 0
    run = engine_outputs(context, config, config.inputs, config.measured)
    for part in loader.pack_in_parts(path, FEEDS_AT_ONCE):
        for inputs, outputs, samples in zip(read_samples(path), run(path), part, strict=True):
            yield Comparison(inputs, outputs, outputs, samples, fit)
            done += 1
            context.reporter.progress(_SCORING, done, max(done + 1, len(loader)))
    context.reporter.progress(_SCORING, done, done)


def _has_collapsed(value: float, recorded: float | None) -> bool:
    """Any retrain would beat such a score. It is believed only of a model that never did much better."""
    return value < NEAR_ZERO and (recorded is None or recorded > max(NEAR_ZERO, 2 * value))
