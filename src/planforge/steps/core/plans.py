"""What the steps of one model, and of one engine, all need to know while they are planned."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from planforge.datasets.inputs import Input
from planforge.functions.imports import modules_beside
from planforge.graph.signature import Signature
from planforge.precision.formats import Precision, needs_ranges
from planforge.project.guesses import is_batch
from planforge.project.model import Shapes, Variant
from planforge.project.profiles import model_inputs, resolve_profiles
from planforge.project.schema import ProjectSettings
from planforge.project.specs import EngineSpec, engine_spec, shapes_on, targets_of, tuning_on
from planforge.runtime.decoding.heads import class_names
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Device, Profile
from planforge.sources.devices import Devices
from planforge.sources.files import Part, Selection, Sources
from planforge.sources.plugins import find_library, library_of
from planforge.steps.core.records import AccuracyBudget, DeviceConfig
from planforge.steps.core.step import REFERENCE_VARIANT, Step
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Slot
from planforge.tasks.settings import TaskSettings

Data = Literal["validation", "held_out", "generated"]


class Layout(NamedTuple):
    profiles: tuple[Profile, ...]
    inputs: tuple[Input, ...]


class ModelPlan:
    def __init__(self, project: ProjectSettings, name: str, sources: Sources, devices: Devices) -> None:
        self.project = project
        self.name = name
        self.section = project.models[name]
        self.sources = sources
        self.devices = devices
        self.steps: dict[Slot, Step] = {}
        self.variants = dict(self.section.variants)
        """The project's own, and the hidden ones that have been planned."""
        self._engines: dict[tuple[str, str], EnginePlan] = {}

    def engine(self, variant: str, target: str, spec: EngineSpec | None = None) -> "EnginePlan":
        """Pass the `spec` if it is at hand, to save working it out again."""
        if (variant, target) not in self._engines:
            self._engines[variant, target] = EnginePlan(self, spec or self._spec(variant, target))
            self.variants.setdefault(variant, self._engines[variant, target].settings)
        return self._engines[variant, target]

    @property
    def signature(self) -> Signature:
        return self.sources.model(self.name).signature

    @property
    def runs_on_cpu(self) -> bool:
        """ONNX Runtime cannot run a graph with a plugin's op."""
        return not (self._readable and self.signature.custom_ops)

    def needs_ranges(self, precision: Precision) -> bool:
        return needs_ranges(precision, self.signature.operators if self._readable else {})

    @property
    def calibration_dataset(self) -> str | None:
        return self.section.calibration.dataset if self.section.calibration else None

    @property
    def calibrates_natively(self) -> bool:
        """Whether TensorRT's own calibrator makes the model's cache."""
        settings = self.section.calibration
        return bool(settings and not settings.cache and settings.method == "tensorrt")

    @property
    def calibrates_on_target(self) -> bool:
        settings = self.section.calibration
        return bool(settings and not settings.cache and (self.calibrates_natively or not self.runs_on_cpu))

    def layout(self, shapes: Shapes) -> Layout:
        profiles = resolve_profiles(self.signature, shapes)
        return Layout(profiles, model_inputs(self.signature, shapes, profiles))

    def layout_on(self, target: str) -> Layout:
        return self.layout(shapes_on(self.project, self.name, target))

    @cached_property
    def own_layout(self) -> Layout:
        """The model's shapes before any override or, if only overrides give any, the first target's."""
        try:
            return self.layout(self.section)
        except InputError:
            return self.layout_on([*targets_of(self.project, self.name), *self.project.targets][0])

    @cached_property
    def task(self) -> TaskSettings | None:
        """With the class names of the ONNX file, unless the project gives its own."""
        task = self.section.task
        names = class_names(self.signature.metadata) if task else ()
        if task and names and task.classes in (None, len(names)):
            return task.model_copy(update={"classes": names})
        return task

    def calibration_data(self, labelled: bool = False) -> Selection | None:
        name = self.calibration_dataset
        part: Part = "all" if self.section.validation else "kept"
        return self._dataset(name, part, labelled, self.task) if name else None

    def validation_data(self, task: TaskSettings | None = None) -> tuple[Data, Selection | None]:
        """Labelled for `task`, such as an earlier release's. Default: the model's own."""
        task = task or self.task
        if self.section.validation:
            return "validation", self._dataset(self.section.validation.dataset, "all", True, task)
        if self.calibration_dataset:
            held_out = self._dataset(self.calibration_dataset, "held_out", True, task)
            if held_out.samples:
                return "held_out", held_out
        return "generated", None

    def on_device(self, target: str) -> dict[str, Any]:
        """The fields of a `DeviceConfig`."""
        known = self.devices.require(target)
        found = [
            library_of(find_library(self.project, plugin, target), plugin, self.sources, known)
            for plugin in self.section.plugins
        ]
        return {
            "device": known.device.fingerprint,
            "libraries": [library for library, _ in found],
            "plugins": [plugin for _, plugin in found],
        }

    def plugin_files(self, config: DeviceConfig) -> dict[str, HashedFile]:
        return {
            f"plugin:{index}": self.sources.file(plugin.library, "the plugin library")
            for index, plugin in enumerate(config.plugins)
            if not config.libraries[index].on_target
        }

    def files_of(self, functions: list[Path]) -> dict[str, HashedFile]:
        """Python files of the user's, and the modules beside them that they import."""
        files = {}
        for index, path in enumerate(functions):
            files[f"function:{index}"] = self.sources.file(path, "the function's file")
            for module in modules_beside(path):
                role = f"function:{index}'s {module.relative_to(path.parent)}"
                files[role] = self.sources.file(module, "the function's module")
        return files

    def decode_files(self, task: TaskSettings | None) -> dict[str, HashedFile]:
        """The file of a task's `decode` function, and the modules beside it that it imports."""
        if not (task and task.decode):
            return {}
        path = task.decode.file
        return {"decode": self.sources.file(path, "the `decode` function's file")} | {
            f"decode_module:{module.relative_to(path.parent)}": self.sources.file(module, "the module")
            for module in modules_beside(path)
        }

    @cached_property
    def _readable(self) -> bool:
        """A model that cannot be read still has a graph of steps. They fail when they are planned."""
        with suppress(PlanforgeError):
            return bool(self.signature)
        return False

    def _dataset(self, name: str, part: Part, labelled: bool, task: TaskSettings | None) -> Selection:
        batched = all(is_batch(spec, 0) for spec in self.signature.inputs if spec.shape)
        classes = task.class_names if labelled and task and task.type == "classify" else ()
        return self.sources.dataset(name, part, labelled, self.own_layout.inputs, batched, classes)

    def _spec(self, variant: str, target: str) -> EngineSpec:
        if variant != REFERENCE_VARIANT:
            return engine_spec(self.project, self.name, variant, target)
        # True FP32 with no variant's own settings, so that all variants share it.
        tuning = tuning_on(self.project, self.name, target)
        plain = Variant(
            precision="fp32", tf32=False, workspace=tuning.workspace, tactic_sources=tuning.tactic_sources
        )
        return EngineSpec(self.name, variant, target, plain, shapes_on(self.project, self.name, target))


class EnginePlan:
    """One variant on one target."""

    def __init__(self, model: ModelPlan, spec: EngineSpec) -> None:
        self._model = model
        self.target = spec.target
        self.settings = spec.settings
        self.spec = spec

    @cached_property
    def layout(self) -> Layout:
        return self._model.layout(self.spec.shapes)

    @property
    def device(self) -> Device:
        return self._model.devices.require(self.target).device

    @cached_property
    def on_device(self) -> dict[str, Any]:
        return self._model.on_device(self.target)

    @cached_property
    def budget(self) -> AccuracyBudget:
        """The accuracy budget that the engine is judged by."""
        return self._budget(bool(self._model.section.task and self._model.validation_data()[1]))

    @cached_property
    def search_budget(self) -> AccuracyBudget:
        """The accuracy budget of the search for layers to lift, which sees calibration data alone."""
        return self._budget(self._model.calibration_dataset is not None)

    def _budget(self, has_samples: bool) -> AccuracyBudget:
        """A task's metric means nothing on generated inputs, so the precision's own gates apply to those."""
        task = self._model.task if has_samples else None
        accuracy = replace(self.spec, by_task=task is not None).accuracy
        return AccuracyBudget(accuracy=accuracy, inputs=self.layout.inputs, task=task)

    @cached_property
    def function_files(self) -> dict[str, HashedFile]:
        """The user's accuracy and decoding functions, and the modules beside them that they import."""
        model = self._model
        return model.files_of(self.settings.accuracy.files()) | model.decode_files(model.section.task)
