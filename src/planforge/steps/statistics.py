"""Measuring the magnitudes of every tensor on the calibration data."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal, Self

from pydantic import Field

from planforge.datasets.inputs import Input
from planforge.project.specs import tuning_on
from planforge.runtime.errors import InputError
from planforge.runtime.messages import BuilderOptions, CustomOp, Profile
from planforge.sources.files import Selection
from planforge.steps.core import revisions
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.keys import canonical, keyed
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import DeviceConfig, Facts, StepConfig
from planforge.steps.core.step import AssetKey, Step, dataset_asset
from planforge.steps.prepare import PrepareStep
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Slot


class StatisticsConfig(StepConfig, frozen=True):
    profiles: tuple[Profile, ...]
    inputs: tuple[Input, ...]
    where: Literal["auto", "cpu", "gpu"] = Field(exclude=True)


class TargetMeasuringConfig(DeviceConfig, frozen=True):
    """The settings of a calibration that only the target's TensorRT can do."""

    profiles: tuple[Profile, ...]
    inputs: tuple[Input, ...]
    custom_ops: tuple[CustomOp, ...]
    options: BuilderOptions

    @classmethod
    def on(cls, model: ModelPlan, target: str) -> Self:
        profiles, inputs = model.layout_on(target)
        tuning = tuning_on(model.project, model.name, target)
        return cls(
            **model.on_device(target),
            revisions=tuple(revisions.of_samples(model.sources, model.calibration_data(), inputs)),
            profiles=profiles,
            inputs=_as_measured(inputs),
            custom_ops=model.signature.custom_ops,
            options=BuilderOptions(workspace=tuning.workspace, tactic_sources=tuning.tactic_sources),
        )


class SamplesFacts(Facts, frozen=True):
    """The result of a step that read the calibration data."""

    samples: int | None = None
    skipped: dict[str, str] = Field(default_factory=dict)
    """Why each sample that could not be read was left out."""


class StatisticsFacts(SamplesFacts, frozen=True):
    ran_on: str | None


class StatisticsStep(Step):
    """All targets share one, unless the graph has plugins: then each target's GPU must run it."""

    kind = "statistics"
    title = "the statistics"
    facts = StatisticsFacts
    output = "statistics"

    @classmethod
    def slot_for(cls, model: ModelPlan, variant: str | None, target: str | None) -> Slot:
        return Slot(cls.kind, model.name, None, None if model.runs_on_cpu else target)

    def depends_on(self) -> dict[str, Step]:
        return {"prepared": PrepareStep.of(self.model)}

    def source_assets(self) -> Iterable[AssetKey]:
        return dataset_asset(self.model.calibration_dataset)

    @property
    def shown_with(self) -> Step:
        from planforge.steps.calibrate import CalibrateStep  # which depends on this step

        cache = CalibrateStep.of(self.model, target=self.slot.target)
        return cache if self in cache.depends_on().values() else self

    @property
    def is_possible(self) -> bool:
        model, target = self.model, self.slot.target
        return bool(
            self.datasets
            and (model.runs_on_cpu or (target and model.devices.require(target).device.fingerprint.gpu))
        )

    @cached_property
    def config(self) -> StatisticsConfig | TargetMeasuringConfig:
        if self.slot.target:
            return TargetMeasuringConfig.on(self.model, self.slot.target)
        (profiles, inputs), settings = self.model.own_layout, self.model.section.calibration
        return StatisticsConfig(
            revisions=tuple(revisions.of_samples(self.model.sources, self.datasets["calibration"], inputs)),
            profiles=profiles,
            inputs=_as_measured(inputs),
            where=settings.device if settings else "auto",
        )

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return self.model.plugin_files(self.config) if isinstance(self.config, DeviceConfig) else {}

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        data = self.model.calibration_data()
        return {"calibration": data} if data else {}

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.calibration import statistics

        return statistics(context, self)


def _as_measured(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """Ranges are measured on the model as it was exported, so `in_engine` makes none of them stale."""
    return tuple(
        replace(each, image=each.image.model_copy(update={"in_engine": False})) if each.image else each
        for each in inputs
    )


def require_shared_values(model: ModelPlan, target: str) -> None:
    """Shared statistics hold for a target that overrides an input's size, but not its scale."""
    for ours, theirs in zip(model.own_layout.inputs, model.layout_on(target).inputs, strict=True):
        own, overridden = (canonical(keyed(each))["image"] for each in (ours, theirs))
        if changed := [key for key in ("color", "scale", "mean", "std") if own[key] != overridden[key]]:
            raise InputError(
                f"the override for {target} changes `{changed[0]}` of input {ours.name!r}, but all "
                "targets share one calibration. List the same ONNX file as a second model for that target"
            )
