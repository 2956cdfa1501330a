"""Scoring a released model on today's validation set, so that a retrain can be compared with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from planforge.datasets.inputs import Input
from planforge.sources.files import Selection
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import Facts
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineRunConfig
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Manifest, Slot
from planforge.tasks.metric import points
from planforge.tasks.settings import TaskSettings


class RescoreConfig(EngineRunConfig, frozen=True):
    runs: dict[str, str]
    """The outputs of the step that made the engine or, if it is simulated, the graph."""
    measured: bool
    inputs: tuple[Input, ...]
    task: TaskSettings
    recorded: float | None
    """What it scored when it was released."""


class RescoreFacts(Facts, frozen=True):
    metric: str
    """The task's `title`."""
    value: float | None = None
    problem: str | None = None
    """Why there is no value."""

    @property
    def outcome(self) -> str:
        return "not scored" if self.value is None else f"{points(self.value)} {self.metric}"


@dataclass(frozen=True)
class ReleasedModel:
    """A released engine, and how to feed and decode it."""

    config: RescoreConfig
    parents: Mapping[str, Manifest]
    """`engine` and `graph`. The project no longer asks for them, so they are results rather than steps."""
    files: Mapping[str, HashedFile]


class RescoreStep(Step):
    """No build runs it. A release does, for its `max_task_drop`."""

    kind = "rescore"
    title = "the live model's score"
    facts = RescoreFacts

    def __init__(self, model: ModelPlan, slot: Slot, released: ReleasedModel, samples: Selection) -> None:
        super().__init__(model, slot)
        self.released = released
        self._samples = samples

    @cached_property
    def config(self) -> RescoreConfig:
        return self.released.config

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return self.released.files

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        return {"validation": self._samples}

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.rescore import rescored

        return rescored(context, self)
