"""Judging an engine's outputs against the FP32 reference."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel

from planforge.accuracy.settings import AccuracySettings
from planforge.accuracy.verdict import Verdict
from planforge.datasets.settings import ImageSettings
from planforge.datasets.sources import counted
from planforge.runtime.messages import Profile
from planforge.sources.files import Selection
from planforge.steps.core import revisions
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.keys import keyed
from planforge.steps.core.plans import Data
from planforge.steps.core.records import AccuracyBudget, CheckFacts
from planforge.steps.core.step import REFERENCE_VARIANT, Asset, AssetKey, Step, VariantStep, dataset_asset
from planforge.steps.core.tasks import require_fitting_labels, require_fitting_text, require_known_head
from planforge.steps.engine import EngineRunConfig, EngineStep
from planforge.steps.prepare import PrepareStep
from planforge.store.documents import typed
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Manifest
from planforge.store.store import Store
from planforge.tasks.metric import Against, points
from planforge.tasks.settings import TaskSettings
from planforge.tasks.table import BY_METRIC, Task

Reference = Literal["onnx", "fp32_engine", "supplied"]


class AccuracyConfig(EngineRunConfig, frozen=True):
    profiles: tuple[Profile, ...]
    budget: AccuracyBudget
    data: Data
    reference: Reference
    runs_on_cpu: bool
    label_problem: str | None = None


class TaskFacts(BaseModel, frozen=True, defer_build=True):
    """The task's metric, from 0 to 1. Against the reference it is an estimate, and only `drop` counts."""

    metric: str
    against: Against
    reference: float
    value: float
    drop: float
    interval: tuple[float, float] | None
    samples: int
    lost_boxes: float | None = None
    """The share of the FP32 model's confident boxes that the engine lacks."""

    @classmethod
    def of(cls, verdict: Verdict) -> Self | None:
        if not (found := verdict.task):
            return None
        return cls(
            metric=next(task.metric for task in BY_METRIC.values() if task.title == found.name),
            against=found.against,
            reference=found.reference,
            value=found.candidate,
            drop=found.drop,
            interval=found.interval,
            samples=found.samples,
            lost_boxes=verdict.lost_boxes.share if verdict.lost_boxes else None,
        )

    @property
    def title(self) -> str:
        return BY_METRIC[self.metric].title

    @property
    def is_estimate(self) -> bool:
        return self.against == "reference"

    @property
    def headline(self) -> str:
        """As in "mAP 29.7 (-0.53)", or "mAP drop 0.53 (estimate)"."""
        if self.is_estimate:
            return f"{self.title} drop {points(self.drop)} (estimate)"
        change = points(-self.drop)
        return f"{self.title} {points(self.value)} ({change if change.startswith('-') else '+' + change})"

    @property
    def drop_range(self) -> str | None:
        return " to ".join(map(points, self.interval)) if self.interval else None

    @property
    def sample_count(self) -> str:
        return counted(self.samples, BY_METRIC[self.metric].samples)

    @property
    def evidence(self) -> str:
        """What goes with the headline where there is room."""
        interval = f"the drop's 95% interval is {self.drop_range} " if self.interval else ""
        lost = "" if self.lost_boxes is None else f"; {self.lost_boxes:.1%} of confident boxes lost"
        return f"{interval}on {self.sample_count}{lost}"


class AccuracyFacts(CheckFacts, frozen=True):
    """Its fields are `accuracy` in the JSON of `status`, `convert` and a release."""

    basis: Literal["measured", "simulated"] | None
    data: Data | None
    reference: Reference | None
    task: TaskFacts | None = None
    samples: int | None = None
    cosine: float | None = None
    snr_db: float | None = None
    top1_agreement: float | None = None
    top1: float | None = None
    top1_drop: float | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def unjudged(cls, why: str, data: Data | None = None, reference: Reference | None = None) -> Self:
        return cls(verdict=None, basis=None, data=data, reference=reference, failures=(f"not judged: {why}",))

    @property
    def on_labels(self) -> tuple[Task, float] | None:
        """The engine's score on real labels. A classifier that names no task has only `top1`."""
        if self.task:
            return (BY_METRIC[self.task.metric], self.task.value) if self.task.against == "labels" else None
        return None if self.top1 is None else (BY_METRIC["top1"], self.top1)

    @property
    def outcome(self) -> str:
        return f"{self.task.headline}, {self.verdict}" if self.task else super().outcome

    @property
    def summary(self) -> str:
        return f"{self.verdict} ({self.basis}, {str(self.data).replace('_', ' ')})"


class AccuracyStep(VariantStep):
    kind = "accuracy"
    title = "the accuracy check"
    facts = AccuracyFacts
    asset = Asset(
        "Outputs against the FP32 reference: measured on a GPU, simulated without one.", check_of=EngineStep
    )

    @property
    def engine(self) -> EngineStep:
        return EngineStep.of(self.model, self.slot.variant, self.slot.target)

    def depends_on(self) -> dict[str, Step]:
        needs = {"prepared": PrepareStep.of(self.model), "graph": self.engine.graph, "engine": self.engine}
        if self._reference == "fp32_engine":
            needs["reference"] = EngineStep.of(self.model, REFERENCE_VARIANT, self.slot.target)
        return needs

    def source_assets(self) -> Iterable[AssetKey]:
        validation = self.model.section.validation
        return dataset_asset(validation.dataset if validation else self.model.calibration_dataset)

    def check(self) -> None:
        _ = self.files
        require_fitting_labels(self.model.task, self.datasets.get("validation"))
        require_fitting_text(self.datasets.get("validation"), self.plan.layout.inputs)
        if self.model.task:
            require_known_head(self.model.task, self.model.signature, self.plan.layout.inputs)

    def notes(self) -> Iterator[str]:
        calibration, validation = self.model.calibration_data(), self.datasets.get("validation")
        has_pictures = any(data and data.is_pictures for data in (calibration, validation))
        for each in self.plan.layout.inputs if has_pictures else ():
            if each.value is None and each.image is None:
                yield f"input {each.name!r} has no `image` section, so this assumes {ImageSettings()}"
            if each.name in self.model.signature.scaled_inputs and (each.image or ImageSettings()).scale > 1:
                yield f"the graph itself divides input {each.name!r} by 255, so it likely wants `scale: 1`"
        if validation and validation.labels:
            yield from validation.labels.warnings
        if self.model.task and not validation:
            yield (
                "there are no samples to score the task on, so this is judged by decibels on generated "
                "inputs; give the model `validation: {dataset: NAME}`"
            )
        is_calibrated = self.plan.settings.precision != "fp32"
        if (
            calibration
            and validation
            and is_calibrated
            and (both := calibration.contents & validation.contents)
        ):
            yield (
                f"{len(both)} of {len(validation.contents)} validation samples are calibration samples "
                "too, so the verdict may flatter; validate on others, or remove `validation` to have "
                "some held out"
            )

    @cached_property
    def config(self) -> AccuracyConfig:
        plan, (data, samples) = self.plan, self.model.validation_data()
        inputs = plan.layout.inputs
        gated = plan.budget.accuracy.gates_on_labels and not (samples and samples.has_sound_labels)
        classifies = not plan.budget.task or plan.budget.task.type == "classify"
        revised = (
            revisions.of_samples(self.model.sources, samples, inputs)
            if samples
            else revisions.of_generated(inputs)
        )
        return AccuracyConfig(
            **plan.on_device,
            revisions=(*revised, *["labels"] * gated),
            label_problem=samples.samples[0].label_problem if samples and classifies else None,
            dla_core=plan.settings.dla_core,
            profiles=plan.layout.profiles,
            budget=plan.budget,
            data=data,
            reference=self._reference,
            runs_on_cpu=self.model.runs_on_cpu,
        )

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return self.plan.function_files

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        validation, samples = self.model.section.validation, self.model.validation_data()[1]
        if samples and validation and validation.outputs:
            expected = self.model.sources.expected_outputs(validation.outputs, samples)
            return {"validation": samples, "expected": expected}
        return {"validation": samples} if samples else {}

    def fault_in(self, result: Manifest) -> str | None:
        if result.libraries["planforge"].startswith("0.1.") and self.config.budget.accuracy.gates_on_labels:
            facts = AccuracyFacts.of(result)
            if facts.verdict == "pass" and not facts.top1:
                return revisions.REVISIONS["labels"]
        return None

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.accuracy import judged

        return judged(context, self)

    @property
    def _reference(self) -> Reference:
        if self.model.section.validation and self.model.section.validation.outputs:
            return "supplied"
        return "onnx" if self.model.runs_on_cpu else "fp32_engine"


def verdict_of(store: Store, check: Manifest) -> Verdict:
    """The figures of each output. A check that judged nothing has none."""
    return typed(Verdict, store.records.get(check.details["verdict"]))


def was_judged_by(check: Manifest, settings: AccuracySettings) -> bool:
    return bool(check.settings["budget"]["accuracy"] == keyed(settings))


def differs_only_in_gates(check: Manifest, other: Manifest) -> bool:
    """Whether two checks of an engine looked at the same samples in the same way."""
    first, second = (
        (each.datasets, {**each.settings, "budget": {**each.settings["budget"], "accuracy": None}})
        for each in (check, other)
    )
    return first == second


def could_run_on_cpu(check: Manifest) -> bool:
    return bool(check.settings["runs_on_cpu"])


def judged_task(check: Manifest) -> TaskSettings | None:
    """A check's task, with only the settings that its gates depend on: `type` and `confidence`."""
    task = check.settings["budget"].get("task", {})
    kept = {name: task[name] for name in ("type", "confidence") if name in task}
    return TaskSettings.model_validate(kept) if kept else None
