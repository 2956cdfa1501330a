"""An auto variant's graph and engine. They are the winning candidate's own results, so they make nothing."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from planforge.graph.ends.spec import Ends
from planforge.steps.auto.tune import TuneFacts, TuneStep
from planforge.steps.convert import ConvertFacts, ConvertStep
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.records import StepConfig
from planforge.steps.core.step import Step, VariantStep
from planforge.steps.engine import EngineStep
from planforge.store.manifest import Manifest


class ChosenStep(VariantStep):
    @property
    def race(self) -> TuneStep:
        return TuneStep.of(self.model, self.slot.variant, self.slot.target)

    def depends_on(self) -> dict[str, Step]:
        return {**super().depends_on(), "race": self.race}

    def run(self, context: StepContext) -> StepResult:
        raise AssertionError("the race is run again if its winner's results cannot be used")


class ChosenGraphStep(ChosenStep):
    kind = output = ConvertStep.kind
    title = ConvertStep.title
    facts = ConvertFacts
    asset = ConvertStep.asset

    @cached_property
    def config(self) -> StepConfig:
        return StepConfig()

    @property
    def ends(self) -> Ends:
        """Every candidate has the same."""
        return self.race.fallback.graph.ends

    def check(self) -> None:
        self.race.check()

    def notes(self) -> Iterable[str]:
        return self.race.notes()

    def adopted(self, parents: Mapping[str, Manifest]) -> str:
        return TuneFacts.of(parents["race"]).graph


class ChosenEngineStep(ChosenStep, EngineStep):
    def adopted(self, parents: Mapping[str, Manifest]) -> str:
        return TuneFacts.of(parents["race"]).engine


CHOSEN: dict[type[Step], type[ChosenStep]] = {ConvertStep: ChosenGraphStep, EngineStep: ChosenEngineStep}
