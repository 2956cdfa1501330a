"""The steps of one variant on one target: graph, engine, accuracy and benchmark."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from planforge.accuracy.imports import modules_beside
from planforge.datasets.settings import ImageSettings
from planforge.graph.signature import require_buildable
from planforge.precision.formats import FORMATS, WITH_RANGES, Quantization, TypingMode, needs_ranges
from planforge.project.model import Variant
from planforge.project.profiles import benchmark_shapes
from planforge.project.specs import EngineSpec, tuning_on
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile
from planforge.sources.files import Selection
from planforge.sources.plugins import find_library
from planforge.steps import orders, revisions
from planforge.steps.model_steps import ModelSteps
from planforge.steps.step import Step
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Kind, Slot

REFERENCE_VARIANT = "_reference"  # no variant of the user's can have this name
_BENCHMARK_SAMPLES = 8


class EngineSteps:
    """Making one refuses a wrong model or shape. Its steps also need the target to have been reached."""

    def __init__(self, model: ModelSteps, spec: EngineSpec) -> None:
        self._model = model
        self._spec = spec
        self._settings = spec.settings
        self._profiles, self._inputs = model.layout(spec.shapes)
        self._shapes = benchmark_shapes(spec.settings.benchmark, self._profiles)

    def check_sources(self) -> None:
        """Refuse all that is wrong with the user's files, without a word to the device."""
        model = self._model
        if self._settings.dla_core is not None:
            _require_static(self._profiles)
        model.calibration_data()
        self._expected_outputs()
        self._function_files()
        for plugin in model.section.plugins:
            find_library(model.project, plugin, self._spec.target)
        if self._needs_ranges and not model.calibrates_on_target:
            self._ranges()

    def notes(self) -> Iterator[str]:
        """What was assumed, or weakens the verdict, that the user should hear of at every build."""
        calibration, (_, validation) = self._model.calibration_data(), self._model.validation_data()
        if any(data and data.is_pictures for data in (calibration, validation)):
            for each in self._inputs:
                if each.value is None and each.image is None:
                    yield f"input {each.name!r} has no `image` section, so this assumes {ImageSettings()}"
                if (
                    each.name in self._model.signature.scaled_inputs
                    and (each.image or ImageSettings()).scale > 1
                ):
                    yield (
                        f"the graph itself divides input {each.name!r} by 255, so it likely wants `scale: 1`"
                    )
        if calibration and validation and self._settings.precision != "fp32":
            shared = len(calibration.contents & validation.contents)
            if shared:
                yield (
                    f"{shared} of {len(validation.contents)} validation samples are calibration samples "
                    "too, so the verdict may flatter; validate on others, or remove `validation` to have "
                    "some held out"
                )

    @cached_property
    def graph(self) -> Step:
        device = self._model.devices.require(self._spec.target).device
        require_buildable(self._model.signature, device, bool(self._model.section.plugins))
        wanted, typings = self._settings.typing, self._typings
        if wanted not in ("auto", *typings):
            raise InputError(
                f"`typing: {wanted}` is not possible for this variant on target {self._spec.target}. "
                "TensorRT 8 is weakly typed, as are DLA and INT8 from a cache on 10; 11 and TensorRT-RTX "
                "are strongly typed. Use `typing: auto`."
            )
        return self._graph(wanted if len(typings) > 1 else "auto")

    @cached_property
    def engine(self) -> Step:
        order = orders.BuildEngine(
            **self._on_device,
            profiles=self._profiles,
            custom_ops=self._model.signature.custom_ops,
            options=self._settings.builder_options(),
        )
        may_switch = self._settings.typing == "auto" and len(self._typings) > 1
        graphs = {str(typing): self._graph(typing) for typing in self._typings if may_switch}
        files = self._model.plugin_files(order)
        return Step(self._slot("engine"), order, {"graph": self.graph}, files, candidates=graphs)

    def _graph(self, typing: TypingMode) -> Step:
        model, settings, searches = self._model, self._settings, self._searches
        device = model.devices.require(self._spec.target).device
        data, statistics = model.calibration_data() if searches else None, self._statistics()
        order = orders.Convert(
            revisions=(
                *revisions.of_graph(
                    model.signature, device.fingerprint, settings.precision, bool(statistics)
                ),
                *revisions.of_samples(data, self._inputs),
            ),
            device=device.fingerprint,
            profiles=self._profiles,
            precision=settings.precision,
            quantization=self._quantization(device.abilities.weak_typing),
            fp16=settings.fp16,
            dla=settings.dla_core is not None,
            keep_fp32=settings.keep_fp32,
            search=self._budget if searches else None,
            typing=typing,
        )
        needs = {"prepared": model.prepared, "ranges": self._ranges(), "statistics": statistics}
        files = self._function_files() if searches else {}
        return Step(self._slot("graph"), order, _present(needs), files, _present({"calibration": data}))

    @property
    def _typings(self) -> list[TypingMode]:
        """Those that the target can build this variant with."""
        abilities = self._model.devices.require(self._spec.target).device.abilities
        if not abilities.weak_typing:
            return ["strong"]
        by_flags = self._settings.dla_core is not None or (
            self._needs_ranges and self._quantization(True) == "cache"
        )
        return ["weak", "strong"] if abilities.strong_typing and not by_flags else ["weak"]

    @cached_property
    def accuracy(self) -> Step:
        data, samples = self._model.validation_data()
        expected = self._expected_outputs()
        reference: orders.Reference = (
            "supplied" if expected else "onnx" if self._model.runs_on_cpu else "fp32_engine"
        )
        gated = self._budget.accuracy.gates_on_labels and not (samples and samples.has_sound_labels)
        order = orders.CheckAccuracy(
            revisions=(
                *(
                    revisions.of_samples(samples, self._inputs)
                    if samples
                    else revisions.of_generated(self._inputs)
                ),
                *["labels"] * gated,
            ),
            label_problem=samples.samples[0].label_problem if samples else None,
            **self._on_device,
            dla_core=self._settings.dla_core,
            profiles=self._profiles,
            budget=self._budget,
            data=data,
            reference=reference,
            runs_on_cpu=self._model.runs_on_cpu,
        )
        needs = {"prepared": self._model.prepared, "graph": self.graph, "engine": self.engine}
        if reference == "fp32_engine" and order.device.gpu:
            needs["reference"] = self._reference_engine()
        datasets = _present({"validation": samples, "expected": expected})
        return Step(self._slot("accuracy"), order, needs, self._function_files(), datasets)

    @cached_property
    def benchmark(self) -> Step:
        device = self._model.devices.require(self._spec.target).device
        samples = self._model.validation_data()[1] if device.fingerprint.gpu else None
        order = orders.Time(
            **self._on_device,
            dla_core=self._settings.dla_core,
            shapes=self._shapes,
            inputs=self._inputs,
            seconds=self._settings.benchmark.seconds,
            power_mode=device.power_mode,
        )
        datasets = {"samples": samples.narrowed(_BENCHMARK_SAMPLES)} if samples else {}
        return Step(self._slot("benchmark"), order, {"engine": self.engine}, datasets=datasets)

    @cached_property
    def _on_device(self) -> dict[str, Any]:
        return self._model.on_device(self._spec.target)

    @cached_property
    def _budget(self) -> orders.Judging:
        return orders.Judging(accuracy=self._spec.accuracy, inputs=self._inputs)

    @property
    def _needs_ranges(self) -> bool:
        return needs_ranges(self._settings.precision, self._model.signature.operators)

    @property
    def _searches(self) -> bool:
        """Noise shows where floats overflow, but not which layers suffer from ranges made for real data."""
        settings, model = self._settings, self._model
        if settings.precision == "fp32" or settings.accuracy.fallback == "none" or not model.runs_on_cpu:
            return False
        return settings.precision not in WITH_RANGES or model.calibration_data() is not None

    def _slot(self, kind: Kind) -> Slot:
        return Slot(kind, self._spec.model, self._spec.variant, self._spec.target)

    def _ranges(self) -> Step | None:
        if not self._needs_ranges:
            return None
        return self._model.calibration_cache(
            self._spec.target, self._spec.variant, self._settings.calibration
        )

    def _statistics(self) -> Step | None:
        """Observed magnitudes say what would overflow. They are not worth a second calibration."""
        precision, shared = self._settings.precision, self._model.section.calibration
        narrow = FORMATS[precision].uses_statistics
        native = self._needs_ranges and shared and shared.method == "tensorrt"
        return self._model.statistics(self._spec.target) if narrow and not native else None

    def _quantization(self, takes_caches: bool) -> Quantization:
        shared = self._model.section.calibration
        native = shared is not None and shared.method == "tensorrt" and not self._settings.calibration
        by_cache = (
            takes_caches
            and FORMATS[self._settings.precision].from_cache
            and (native or self._settings.dla_core is not None)
        )
        return self._settings.quantization or ("cache" if by_cache else "qdq")

    def _function_files(self) -> dict[str, HashedFile]:
        files = {}
        for index, path in enumerate(self._settings.accuracy.files()):
            files[f"function:{index}"] = self._model.sources.file(path, "the accuracy function's file")
            for module in modules_beside(path):
                role = f"function:{index}'s {module.relative_to(path.parent)}"
                files[role] = self._model.sources.file(module, "the accuracy function's module")
        return files

    def _expected_outputs(self) -> Selection | None:
        validation, samples = self._model.section.validation, self._model.validation_data()[1]
        if validation and validation.outputs and samples:
            return self._model.sources.expected_outputs(validation.outputs, samples)
        return None

    def _reference_engine(self) -> Step:
        """True FP32, with none of the variant's own settings, so that all variants share it."""
        tuning = tuning_on(self._model.project, self._spec.model, self._spec.target)
        plain = Variant(
            precision="fp32", tf32=False, workspace=tuning.workspace, tactic_sources=tuning.tactic_sources
        )
        return EngineSteps(self._model, replace(self._spec, variant=REFERENCE_VARIANT, settings=plain)).engine


def _require_static(profiles: Sequence[Profile]) -> None:
    for name, sizes in (entry for profile in profiles for entry in profile.items()):
        if sizes.min != sizes.max or sizes != profiles[0][name]:
            raise InputError(
                f"a DLA takes fixed shapes only, so with a range for input {name!r} all would run on the "
                "GPU. Give it one `shape`, or remove `dla_core`"
            )


def _present(items: dict[str, Any]) -> dict[str, Any]:
    return {role: item for role, item in items.items() if item is not None}
