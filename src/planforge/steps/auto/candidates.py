"""The engines that `precision: auto` tries. Each is what an ordinary variant with its settings would be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from planforge.precision.formats import AUTO, KeepFp16, first_typing
from planforge.project.model import RangeSettings, Variant
from planforge.project.specs import EngineSpec, Scope, engine_specs
from planforge.project.tuning import Tuning
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.convert import ConvertStep
from planforge.steps.core.plans import EnginePlan, ModelPlan
from planforge.steps.engine import EngineStep

FP16, FP32 = "fp16", "fp32"
BEST_LEVEL = 5


@dataclass(frozen=True)
class Refinement:
    """What was changed in a planned candidate after a race."""

    keep_fp16: tuple[str, ...] = ()
    optimization_level: int | None = None
    unlifted: bool = False


@dataclass(frozen=True, eq=False)
class CandidatePlan:
    name: str
    model: ModelPlan
    auto: EngineSpec
    """The variant that it competes for."""
    spec: EngineSpec
    """A hidden variant or, for one of the model's other variants, that one."""
    base: str
    """The planned candidate that it is, or refines."""
    refinement: Refinement = field(default_factory=Refinement)
    is_long_shot: bool = False
    """Whether it waits until the layers' times have been acted on."""

    @cached_property
    def engine(self) -> EngineStep:
        self.model.engine(self.spec.variant, self.spec.target, self.spec)
        return EngineStep.of(self.model, self.spec.variant, self.spec.target)

    @property
    def graph(self) -> ConvertStep:
        return self.engine.graph

    @cached_property
    def check(self) -> AccuracyStep:
        return CandidateCheck(self)

    def refined(self, name: str, refinement: Refinement) -> "CandidatePlan":
        settings, changes = self.spec.settings, dict[str, Any]()
        if refinement.keep_fp16:
            names = dict.fromkeys((*settings.keep_fp16.names, *refinement.keep_fp16))
            changes["keep_fp16"] = KeepFp16(op_types=settings.keep_fp16.op_types, names=tuple(names))
        if refinement.optimization_level is not None:
            changes["optimization_level"] = refinement.optimization_level
        if refinement.unlifted:
            changes["accuracy"] = settings.accuracy.model_copy(update={"fallback": "tuning"})
        spec = replace(
            self.spec, variant=_hidden(self.auto, name), settings=settings.model_copy(update=changes)
        )
        return replace(self, name=name, spec=spec, refinement=refinement)


class CandidateCheck(AccuracyStep):
    """It has the key of the auto variant's own check, so the winner is not judged twice."""

    def __init__(self, candidate: CandidatePlan) -> None:
        model, auto = candidate.model, candidate.auto
        super().__init__(model, self.slot_for(model, _hidden(auto, candidate.name), auto.target))
        self._candidate = candidate

    @cached_property
    def plan(self) -> EnginePlan:
        return self.model.engine(self._candidate.auto.variant, self._candidate.auto.target)

    @property
    def engine(self) -> EngineStep:
        return self._candidate.engine


def plain(model: ModelPlan, auto: EngineSpec, precision: str) -> CandidatePlan:
    """The variant with nothing changed but its precision. This asks no device."""
    return _candidate(model, auto, precision, {"precision": precision})


def can_quantize(model: ModelPlan) -> bool:
    return model.section.calibration is not None or not model.needs_ranges("int8")


def planned_candidates(model: ModelPlan, auto: EngineSpec) -> Iterator[CandidatePlan]:
    """All that apply to the target, the likeliest gains first. Without a GPU nothing can be raced."""
    device = model.devices.require(auto.target).device
    own = [
        each for each in _formats(model, auto) if each.spec.settings.precision in device.abilities.precisions
    ]
    if not device.fingerprint.gpu:
        yield from (each for each in own if each.name == FP16)
        return
    yield from own
    other = "weak" if first_typing(device) == "strong" else "strong"
    for each in own:
        if each.name in (FP16, "int8") and auto.settings.typing == "auto" and len(each.graph.typings) > 1:
            changes = {"precision": each.spec.settings.precision, "typing": other}
            yield _candidate(model, auto, f"{each.name}-{other}", changes, is_long_shot=True)
    for spec in engine_specs(model.project, Scope([model.name], (), [auto.target])):
        if spec.settings.precision != AUTO and _may_stand_for(spec.settings, auto.settings):
            name = f"variant-{spec.variant}"
            yield CandidatePlan(name, model, auto, spec, name, is_long_shot=True)


def _formats(model: ModelPlan, auto: EngineSpec) -> Iterator[CandidatePlan]:
    on_dla, calibration = auto.settings.dla_core is not None, model.section.calibration
    yield plain(model, auto, FP16)
    if can_quantize(model) and (on_dla or not model.needs_ranges("int8")):
        yield plain(model, auto, "int8")
    elif calibration:
        qdq = {"precision": "int8", "quantization": "qdq"}
        yield _candidate(model, auto, "int8", qdq)
        if (
            model.devices.require(auto.target).device.abilities.weak_typing
            and auto.settings.typing != "strong"
        ):
            cache = {"precision": "int8", "quantization": "cache"}
            # Without Q/DQ nodes no range is tuned, and entropy's clip what a detector needs.
            if calibration.dataset and (calibration.cache or calibration.method != "minmax"):
                ranges = {"calibration": RangeSettings(method="minmax")}
                yield _candidate(model, auto, "int8-cache-minmax", cache | ranges)
            yield _candidate(model, auto, "int8-cache", cache)
        yield plain(model, auto, "fp8")
        yield _candidate(model, auto, "int8-inputs", qdq | {"placement": "inputs"}, is_long_shot=True)
    if not on_dla:
        yield _candidate(model, auto, "bf16", {"precision": "bf16"}, is_long_shot=True)


def _candidate(
    model: ModelPlan, auto: EngineSpec, name: str, changes: Mapping[str, Any], is_long_shot: bool = False
) -> CandidatePlan:
    spec = replace(auto, variant=_hidden(auto, name), settings=auto.settings.model_copy(update=changes))
    return CandidatePlan(name, model, auto, spec, name, is_long_shot=is_long_shot)


def _hidden(auto: EngineSpec, name: str) -> str:
    """The project file refuses such a name for a variant of the user's."""
    return f"{auto.variant}.{name}"


def _may_stand_for(other: Variant, auto: Variant) -> bool:
    """Whether a variant runs on the same processor, with each builder setting of the auto one."""
    unset = Tuning()
    asked = [name for name in Tuning.model_fields if getattr(auto, name) != getattr(unset, name)]
    return all(getattr(other, name) == getattr(auto, name) for name in ("dla_core", *asked))
