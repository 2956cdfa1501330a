"""The steps that a model's variants share: preparation and calibration."""

from functools import cached_property
from typing import Any

from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.graph.signature import Signature
from planforge.project.guesses import is_batch
from planforge.project.model import CalibrationSettings, RangeSettings, Shapes
from planforge.project.profiles import model_inputs, resolve_profiles
from planforge.project.schema import Project
from planforge.project.specs import shapes_on, targets_of, tuning_on
from planforge.runtime.errors import InputError
from planforge.runtime.messages import BuilderOptions, Profile
from planforge.sources.devices import Devices
from planforge.sources.files import Part, Selection, Sources
from planforge.sources.plugins import find_library, library_of
from planforge.steps import orders
from planforge.steps.revisions import of_samples
from planforge.steps.step import Step
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Slot

_BASELINE_SECONDS = 1.0


class ModelSteps:
    """Steps are described, not run, and each only once: two that are the same are one object."""

    def __init__(self, project: Project, name: str, sources: Sources, devices: Devices) -> None:
        self.project = project
        self.name = name
        self.section = project.models[name]
        self.sources = sources
        self.devices = devices
        self._steps: dict[Slot, Step] = {}

    @property
    def signature(self) -> Signature:
        return self.sources.model(self.name).signature

    @property
    def runs_on_cpu(self) -> bool:
        """ONNX Runtime cannot run a graph with a plugin's op."""
        return not self.signature.custom_ops

    @property
    def calibrates_on_target(self) -> bool:
        settings = self.section.calibration
        return bool(
            settings and not settings.cache and (settings.method == "tensorrt" or not self.runs_on_cpu)
        )

    @property
    def caches_its_statistics(self) -> bool:
        """Whether the model's calibration cache comes from planforge's own statistics."""
        settings = self.section.calibration
        return bool(settings and not settings.cache and settings.method != "tensorrt")

    @cached_property
    def prepared(self) -> Step:
        return Step(Slot("prepared", self.name), orders.Prepare(), files=self.sources.model(self.name).files)

    @cached_property
    def baseline(self) -> Step:
        seconds = min(self.section.benchmark.seconds, _BASELINE_SECONDS)
        order = orders.TimeBaseline(profiles=self._own_layout[0], seconds=seconds)
        return Step(Slot("baseline", self.name), order, {"prepared": self.prepared})

    def layout(self, shapes: Shapes) -> tuple[tuple[Profile, ...], tuple[Input, ...]]:
        profiles = resolve_profiles(self.signature, shapes)
        return profiles, model_inputs(self.signature, shapes, profiles)

    def calibration_data(self) -> Selection | None:
        settings = self.section.calibration
        if not (settings and settings.dataset):
            return None
        return self._dataset(settings.dataset, "all" if self.section.validation else "kept")

    def validation_data(self) -> tuple[orders.Data, Selection | None]:
        if self.section.validation:
            return "validation", self._dataset(self.section.validation.dataset, "all", labelled=True)
        if self.section.calibration and self.section.calibration.dataset:
            held_out = self._dataset(self.section.calibration.dataset, "held_out", labelled=True)
            if held_out.samples:
                return "held_out", held_out
        return "generated", None

    def statistics(self, target: str | None) -> Step | None:
        """None where nothing can be gathered: without data, or for a plugin's graph with no GPU to run it."""
        data, settings = self.calibration_data(), self.section.calibration
        if not (data and settings):
            return None
        if self.runs_on_cpu:
            profiles, inputs = self._own_layout
            if target in self.section.overrides:
                self._require_same_values(inputs, target)
            order = orders.Gather(
                revisions=tuple(of_samples(data, inputs)),
                profiles=profiles,
                inputs=inputs,
                where=settings.device,
            )
            slot = Slot("statistics", self.name)
            return self._once(Step(slot, order, {"prepared": self.prepared}, datasets={"calibration": data}))
        if target and self.devices.require(target).device.fingerprint.gpu:
            return self._measured(orders.GatherOnDevice, target, data)
        return None

    def calibration_cache(
        self, target: str | None, variant: str | None = None, own: RangeSettings | None = None
    ) -> Step:
        """The ranges by the model's method or, for a variant that has one, by its own."""
        settings = self.section.calibration
        if settings is None:
            raise InputError(
                "INT8 and FP8 need ranges, and planforge never calibrates on noise. Give the model "
                "`calibration: {dataset: NAME}`, or `calibration: {cache: FILE}` to import a cache"
            )
        if own:
            return self._chosen(own, target, variant)
        if settings.cache:
            files = {"cache": self.sources.file(settings.cache, "the calibration cache")}
            slot = Slot("calibration_cache", self.name)
            return self._once(Step(slot, orders.ImportCache(), {"prepared": self.prepared}, files))
        if settings.method == "tensorrt" and target and (data := self.calibration_data()):
            self._require_calibrator(target)
            return self._measured(orders.CalibrateNatively, target, data)
        return self._chosen(settings, target, None)

    def on_device(self, target: str) -> dict[str, Any]:
        """The fields of `orders.OnDevice`."""
        known = self.devices.require(target)
        libraries = tuple(
            library_of(find_library(self.project, plugin, target), plugin, self.sources, known)
            for plugin in self.section.plugins
        )
        return {"device": known.device.fingerprint, "libraries": libraries}

    def plugin_files(self, order: orders.OnDevice) -> dict[str, HashedFile]:
        return {
            f"plugin:{index}": self.sources.file(library.plugin.library, "the plugin library")
            for index, library in enumerate(order.libraries)
            if not library.on_target
        }

    @cached_property
    def _own_layout(self) -> tuple[tuple[Profile, ...], tuple[Input, ...]]:
        """The model's shapes before any override or, if only overrides give any, the first target's."""
        try:
            return self.layout(self.section)
        except InputError:
            first = targets_of(self.project, self.name)[:1] or list(self.project.targets)
            return self.layout(shapes_on(self.project, self.name, first[0]))

    def _dataset(self, name: str, part: Part, labelled: bool = False) -> Selection:
        batched = all(is_batch(spec, 0) for spec in self.signature.inputs if spec.shape)
        return self.sources.dataset(name, part, labelled, self._own_layout[1], batched)

    def _chosen(
        self, settings: CalibrationSettings | RangeSettings, target: str | None, variant: str | None
    ) -> Step:
        statistics = self.statistics(target)
        if statistics is None:
            raise InputError(
                "this variant's ranges come from statistics; give the model `calibration: {dataset: NAME}`"
                if self.calibration_data() is None
                else f"a graph with plugins can only be calibrated on a GPU, and target {target} has none; "
                "use a target that has, or import a cache with `calibration: {cache: FILE}`"
            )
        percentile = settings.percentile if settings.method == "percentile" else None
        order = orders.ChooseRanges.model_validate({"method": settings.method, "percentile": percentile})
        slot = Slot("calibration_cache", self.name, variant, statistics.slot.target)
        return self._once(Step(slot, order, {"statistics": statistics}))

    def _measured(self, kind: type[orders.Measuring], target: str, data: Selection) -> Step:
        profiles, inputs = self.layout(shapes_on(self.project, self.name, target))
        tuning = tuning_on(self.project, self.name, target)
        order = kind(
            **self.on_device(target),
            revisions=tuple(of_samples(data, inputs)),
            profiles=profiles,
            inputs=inputs,
            custom_ops=self.signature.custom_ops,
            options=BuilderOptions(workspace=tuning.workspace, tactic_sources=tuning.tactic_sources),
        )
        slot = Slot(order.kind, self.name, None, target)
        needs = {"prepared": self.prepared}
        return self._once(Step(slot, order, needs, self.plugin_files(order), {"calibration": data}))

    def _require_same_values(self, own: tuple[Input, ...], target: str) -> None:
        """All targets share one calibration. Its ranges hold for another size, but not for another scale."""
        for ours, theirs in zip(own, self.layout(shapes_on(self.project, self.name, target))[1], strict=True):
            a, b = (each.image or ImageSettings() for each in (ours, theirs))
            if changed := [
                key for key in ("color", "scale", "mean", "std") if _value(a, key) != _value(b, key)
            ]:
                raise InputError(
                    f"the override for {target} changes `{changed[0]}` of input {ours.name!r}, but all "
                    "targets share one calibration. List the same ONNX file as a second model for that target"
                )

    def _require_calibrator(self, target: str) -> None:
        device = self.devices.require(target).device
        if not device.abilities.weak_typing:
            raise InputError(
                f"`method: tensorrt` needs TensorRT's own calibrator, which {device.fingerprint.runtime} "
                f"{device.fingerprint.tensorrt} on target {target} does not have; use `method: entropy`"
            )

    def _once(self, step: Step) -> Step:
        return self._steps.setdefault(step.slot, step)


def _value(image: ImageSettings, key: str) -> Any:
    """One mean for all channels may be written once, or once for each."""
    value = getattr(image, key)
    return value[:1] if isinstance(value, tuple) and len(set(value)) == 1 else value
