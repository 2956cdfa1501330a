"""A range for each tensor: chosen from statistics, imported, or from TensorRT's own calibrator."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from planforge.calibration.cache import Method
from planforge.project.model import CalibrationSettings, RangeSettings
from planforge.runtime.errors import InputError
from planforge.sources.files import Selection
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import DeviceConfig, StepConfig
from planforge.steps.core.step import DEVICE, Asset, AssetKey, Step, dataset_asset
from planforge.steps.prepare import PrepareStep
from planforge.steps.statistics import SamplesFacts, StatisticsStep, TargetMeasuringConfig
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Slot


class RangesConfig(StepConfig, frozen=True):
    method: Method
    percentile: float | None


class CalibrateFacts(SamplesFacts, frozen=True):
    method: str
    header: str
    tensors: int


class CalibrateStep(Step):
    """A model's variants share one, except those that name a method of their own."""

    kind = output = "calibration_cache"
    title = "the calibration cache"
    facts = CalibrateFacts
    asset = Asset("Each tensor's range, as a TensorRT calibration cache, and the statistics behind it.")

    @classmethod
    def slot_for(cls, model: ModelPlan, variant: str | None, target: str | None) -> Slot:
        if variant and model.variants[variant].calibration:
            return Slot(cls.kind, model.name, variant, StatisticsStep.slot_for(model, None, target).target)
        return Slot(cls.kind, model.name, None, target if model.calibrates_on_target else None)

    @classmethod
    def asset_key(cls, slot: Slot) -> AssetKey | None:
        return (slot.model, *filter(None, [slot.variant]), cls.kind)

    @property
    def exists(self) -> bool:
        return self.model.section.calibration is not None

    def depends_on(self) -> dict[str, Step]:
        if self._imported or self._is_native:
            return {"prepared": PrepareStep.of(self.model)}
        return {"statistics": StatisticsStep.of(self.model, target=self.slot.target)}

    def source_assets(self) -> Iterable[AssetKey]:
        data = dataset_asset(self.model.calibration_dataset) if self._is_native else []
        return [*data, DEVICE] if self.slot.target else data

    @cached_property
    def config(self) -> StepConfig:
        settings, target = self._settings, self.slot.target
        if settings is None or not self.exists:
            raise InputError(
                "INT8 and FP8 need ranges, and planforge never calibrates on noise. Give the model "
                "`calibration: {dataset: NAME}`, or `calibration: {cache: FILE}` to import a cache"
            )
        if self._imported:
            return StepConfig()
        if self._is_native and target:
            self._require_calibrator(target)
            return TargetMeasuringConfig.on(self.model, target)
        if "statistics" not in self.needs:
            raise InputError(
                "this variant's ranges come from statistics; give the model `calibration: {dataset: NAME}`"
                if self.model.calibration_dataset is None
                else f"a graph with plugins can only be calibrated on a GPU, and target {target} has none; "
                "use a target that has, or import a cache with `calibration: {cache: FILE}`"
            )
        percentile = settings.percentile if settings.method == "percentile" else None
        return RangesConfig.model_validate({"method": settings.method, "percentile": percentile})

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        if self._imported:
            return {"cache": self.model.sources.file(self._imported, "the calibration cache")}
        return self.model.plugin_files(self.config) if isinstance(self.config, DeviceConfig) else {}

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        data = self.model.calibration_data() if self._is_native else None
        return {"calibration": data} if data else {}

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.calibration import calibration_cache

        return calibration_cache(context, self)

    @property
    def _settings(self) -> CalibrationSettings | RangeSettings | None:
        model, variant = self.model, self.slot.variant
        return model.variants[variant].calibration if variant else model.section.calibration

    @property
    def _imported(self) -> Path | None:
        return self._settings.cache if isinstance(self._settings, CalibrationSettings) else None

    @property
    def _is_native(self) -> bool:
        return self.model.calibrates_natively and not self.slot.variant

    def _require_calibrator(self, target: str) -> None:
        device = self.model.devices.require(target).device
        if not device.abilities.weak_typing:
            raise InputError(
                f"`method: tensorrt` needs TensorRT's own calibrator, which {device.fingerprint.runtime} "
                f"{device.fingerprint.tensorrt} on target {target} does not have; use `method: entropy`"
            )
