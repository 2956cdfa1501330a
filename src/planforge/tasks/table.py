"""The table of tasks. The planner reads it, so a task's evaluator is imported only when used."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol, cast

from planforge.datasets.listing import FeedSamples

if TYPE_CHECKING:
    from planforge.runtime.samples import Feed


@dataclass(frozen=True)
class TaskMetric:
    """A task's metric over a whole dataset, from 0 to 1, for the FP32 model and for the candidate."""

    name: str
    reference: float
    candidate: float
    samples: int


@dataclass(frozen=True)
class Evaluation:
    metric: TaskMetric | None = None
    """None if there were no labels to go by."""
    chance: float = 0.0
    """How large a drop in the metric chance alone could explain."""
    label_problem: str | None = None
    """Why the labels do not fit the model."""


class Evaluator(Protocol):
    def add(self, reference: "Feed", candidate: "Feed", samples: FeedSamples) -> None:
        """Take both models' outputs for one feed. `samples` is empty if the feed is not from a dataset."""

    def result(self) -> Evaluation: ...


@dataclass(frozen=True)
class Task:
    title: str
    """What messages call its metric."""
    gate: str
    """The key under `accuracy` that limits the metric's drop."""
    needs: str
    """What the metric cannot be computed without."""
    evaluator_path: str
    """`module:class`."""

    def evaluator(self) -> Evaluator:
        return cast(Evaluator, resolve_name(self.evaluator_path)())


TASKS = {
    "classify": Task(
        title="top-1 accuracy",
        gate="max_top1_drop",
        needs="labelled samples and an output of class scores",
        evaluator_path="planforge.tasks.classify:Top1Accuracy",
    ),
}
