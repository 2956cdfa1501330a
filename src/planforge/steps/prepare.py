"""Checking a model's ONNX graph and folding its constants, once for all targets."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from planforge.sources.files import ORIGINS, origins_of
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.records import Facts, StepConfig
from planforge.steps.core.step import Asset, AssetKey, Step
from planforge.store.hashes import HashedFile


class PrepareFacts(Facts, frozen=True):
    confirmed: bool
    """Whether ONNX Runtime could show that the rewrites changed no output."""
    nodes: int
    nodes_before: int
    normalisations: int


class PrepareStep(Step):
    kind = "prepared"
    title = "the prepared graph"
    facts = PrepareFacts
    output = "graph"
    asset = Asset(
        "The graph, checked and with its constants folded. It is the same for every target.", "onnx"
    )

    def source_assets(self) -> Iterable[AssetKey]:
        return [(self.model.name, "onnx")]

    @cached_property
    def config(self) -> StepConfig:
        return StepConfig()

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return self.model.sources.model(self.model.name).files

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.conversion import prepared

        result = prepared(context, Path(self.files["onnx"].path))
        origins = origins_of(self.files.values(), self.model.sources.origins)
        return replace(result, details={ORIGINS: origins}) if origins else result
