"""Converting the prepared graph for a target: its shapes, opset, casts and Q/DQ nodes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from planforge.graph.ends.spec import Ends
from planforge.graph.signature import require_buildable
from planforge.precision.formats import (
    FORMATS,
    WITH_RANGES,
    KeepFp16,
    KeepFp32,
    Placement,
    Precision,
    Quantization,
    TypingMode,
)
from planforge.precision.summary import Summary
from planforge.runtime.decoding.heads import Fit
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Fingerprint, Profile
from planforge.sources.files import Selection
from planforge.steps.calibrate import CalibrateStep
from planforge.steps.core import revisions
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.ends import ends_of, require_no_output_gates
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import AccuracyBudget, Facts, StepConfig
from planforge.steps.core.step import (
    DEVICE,
    REFERENCE_VARIANT,
    Asset,
    AssetKey,
    Step,
    VariantStep,
    dataset_asset,
    with_ancestors,
)
from planforge.steps.core.tasks import require_fitting_labels
from planforge.steps.prepare import PrepareStep
from planforge.steps.statistics import StatisticsStep, require_shared_values
from planforge.store.documents import typed
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Manifest, Slot
from planforge.store.store import Store


class ConvertConfig(StepConfig, frozen=True):
    device: Fingerprint
    profiles: tuple[Profile, ...]
    precision: Precision
    quantization: Quantization
    fp16: bool
    dla: bool
    keep_fp32: KeepFp32
    search: AccuracyBudget | None
    typing: TypingMode = "auto"
    placement: Placement = "fused"
    keep_fp16: KeepFp16 = KeepFp16()
    in_engine: Ends = Ends()


class ConvertFacts(Facts, frozen=True):
    precision: str
    shares: dict[str, float]
    """Of the multiply-adds, by precision."""
    confirmed: bool
    """Whether ONNX Runtime could show that the rewrites changed no output."""
    lifted: int
    reads_cache: bool
    """Whether the builder takes its ranges from a calibration cache, and not from Q/DQ nodes."""
    decodes: Fit | None = None
    """The outputs that the graph turns into `detections`, under `task.in_engine`."""


class ConvertStep(VariantStep):
    kind = output = "graph"
    title = "the graph"
    facts = ConvertFacts
    asset = Asset("The ONNX graph that the target builds: its shapes, opset, casts and Q/DQ nodes.", "onnx")

    def __init__(self, model: ModelPlan, slot: Slot, typing: TypingMode | None = None) -> None:
        """With a `typing`, it is a candidate that takes the place of the variant's own setting."""
        super().__init__(model, slot)
        self._typing = typing

    def depends_on(self) -> dict[str, Step]:
        model, precision = self.model, self.plan.settings.precision
        needs: dict[str, Step] = {"prepared": PrepareStep.of(model)}
        if model.needs_ranges(precision):
            needs["ranges"] = CalibrateStep.of(model, self.slot.variant, self.slot.target)
        # Magnitudes say what would overflow. That is not worth a second calibration beside TensorRT's own.
        if FORMATS[precision].uses_statistics and not ("ranges" in needs and model.calibrates_natively):
            needs["statistics"] = StatisticsStep.of(model, target=self.slot.target)
        return needs

    def source_assets(self) -> Iterable[AssetKey]:
        return [DEVICE, *dataset_asset(self.model.calibration_dataset if self._searches else None)]

    def check(self) -> None:
        profiles = self.plan.layout.profiles
        if self.plan.settings.dla_core is not None:
            _require_static(profiles)
        require_no_output_gates(self.ends, self.plan.settings.accuracy)
        self.model.calibration_data()
        if self.model.section.task:
            require_fitting_labels(self.model.section.task, self.datasets.get("calibration"))
        if "ranges" in (needs := self.depends_on()) and not self.model.calibrates_on_target:
            needs["ranges"].planned()
            self._require_shared_values()

    @cached_property
    def config(self) -> ConvertConfig:
        signature, settings, device = self.model.signature, self.plan.settings, self.plan.device
        require_buildable(signature, device, bool(self.model.section.plugins))
        if settings.typing not in ("auto", *self.typings):
            raise InputError(
                f"`typing: {settings.typing}` is not possible for this variant on target {self.plan.target}. "
                "TensorRT 8 is weakly typed, as are DLA and INT8 from a cache on 10; 11 and TensorRT-RTX "
                "are strongly typed. Use `typing: auto`."
            )
        self._require_shared_values()
        return ConvertConfig(
            revisions=(
                *revisions.of_graph(
                    signature, device.fingerprint, settings.precision, "statistics" in self.needs
                ),
                *revisions.of_samples(
                    self.model.sources, self.datasets.get("calibration"), self.plan.layout.inputs
                ),
            ),
            device=device.fingerprint,
            profiles=self.plan.layout.profiles,
            precision=settings.precision,
            quantization=self._quantization,
            fp16=settings.fp16,
            dla=settings.dla_core is not None,
            keep_fp32=settings.keep_fp32,
            search=self.plan.search_budget if self._searches else None,
            typing=self._typing or (settings.typing if len(self.typings) > 1 else "auto"),
            placement=settings.placement,
            keep_fp16=settings.keep_fp16,
            in_engine=self.ends,
        )

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return self.plan.function_files if self._searches else {}

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        data = self.model.calibration_data(labelled=bool(self.model.section.task)) if self._searches else None
        return {"calibration": data} if data else {}

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.conversion import converted

        return converted(context, self)

    @cached_property
    def ends(self) -> Ends:
        """What turns the model's inputs and outputs into the engine's. A reference engine has none."""
        if self.slot.variant == REFERENCE_VARIANT:
            return Ends()
        task = self.model.section.task
        return ends_of(self.plan.layout.inputs, self.model.task if task and task.in_engine else None)

    @property
    def typings(self) -> list[TypingMode]:
        """The typing modes, strong or weak, that the target can build this variant with."""
        abilities, settings = self.plan.device.abilities, self.plan.settings
        if not abilities.weak_typing:
            return ["strong"]
        by_cache = self.model.needs_ranges(settings.precision) and self._quantization == "cache"
        by_flags = by_cache or settings.dla_core is not None
        return ["weak", "strong"] if abilities.strong_typing and not by_flags else ["weak"]

    @property
    def _quantization(self) -> Quantization:
        settings = self.plan.settings
        is_native = self.model.calibrates_natively and not settings.calibration
        takes_cache = self.plan.device.abilities.weak_typing and FORMATS[settings.precision].from_cache
        by_cache = takes_cache and (is_native or settings.dla_core is not None)
        return settings.quantization or ("cache" if by_cache else "qdq")

    @property
    def _searches(self) -> bool:
        """Noise shows where floats overflow, but not which layers suffer from ranges made for real data."""
        settings, model = self.plan.settings, self.model
        # Not `_quantization`, which asks the device: Dagster's graph is drawn before any has answered.
        has_tunings = settings.precision == "int8" and settings.quantization != "cache"
        is_asked = settings.accuracy.fallback in (("auto", "tuning") if has_tunings else ("auto",))
        if settings.precision == "fp32" or not is_asked or not model.runs_on_cpu:
            return False
        return settings.precision not in WITH_RANGES or model.calibration_dataset is not None

    def _require_shared_values(self) -> None:
        model, target = self.model, self.plan.target
        is_overridden = model.runs_on_cpu and target in model.section.overrides
        if is_overridden and StatisticsStep.of(model) in with_ancestors(self):
            require_shared_values(model, target)


def summary_of(store: Store, graph: Manifest) -> Summary:
    return typed(Summary, store.records.get(graph.details["summary"]))


def _require_static(profiles: Sequence[Profile]) -> None:
    for name, sizes in (entry for profile in profiles for entry in profile.items()):
        if sizes.min != sizes.max or sizes != profiles[0][name]:
            raise InputError(
                f"a DLA takes fixed shapes only, so with a range for input {name!r} all would run on the "
                "GPU. Give it one `shape`, or remove `dla_core`"
            )
