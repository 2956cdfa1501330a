"""The evaluator that scores a step's samples by the model's task."""

from typing import Any

from planforge.sources.files import Selection
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import AccuracyBudget
from planforge.tasks.evaluator import Evaluator, TaskSetup


def evaluator_for(
    model: ModelPlan, budget: AccuracyBudget, samples: Selection | None, needs_labels: bool = True
) -> Evaluator[Any] | None:
    """Without `needs_labels`, a split of a data.yaml may lack its label files."""
    if not (budget.task and samples):
        return None
    labels = samples.labels if needs_labels or not (samples.labels and samples.labels.is_empty) else None
    setup = TaskSetup(budget.task, budget.inputs, samples.samples, labels, model.signature.metadata)
    return budget.task.task.evaluator(setup)
