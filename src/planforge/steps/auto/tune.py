"""Finding the fastest engine that meets a variant's accuracy budget on its target."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from planforge.precision.formats import AUTO, KeepFp32, TypingMode
from planforge.runtime.errors import InputError
from planforge.runtime.messages import BuilderOptions, Profile
from planforge.sources.files import Selection
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.auto.candidates import (
    FP16,
    FP32,
    CandidatePlan,
    Refinement,
    can_quantize,
    plain,
    planned_candidates,
)
from planforge.steps.benchmark import BenchmarkConfig, BenchmarkStep
from planforge.steps.calibrate import CalibrateStep
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.keys import canonical
from planforge.steps.core.records import AccuracyBudget, Facts
from planforge.steps.core.step import (
    DEVICE,
    Asset,
    AssetKey,
    Step,
    VariantStep,
    dataset_asset,
    with_ancestors,
)
from planforge.steps.prepare import PrepareStep
from planforge.steps.statistics import StatisticsStep
from planforge.store.documents import digest_of
from planforge.store.hashes import HashedFile
from planforge.store.manifest import CANDIDATE, CHOSEN_FILE, Manifest
from planforge.store.store import Store

CandidateVerdict = Literal["pass", "fail", "unjudged", "dropped", "skipped"]


class TuneConfig(BenchmarkConfig, frozen=True):
    minutes: float
    candidates: tuple[str, ...]
    """For each planned candidate, a digest of all that its steps read."""
    # The digests cover the rest too. It is spelled out so that `status` can say what changed.
    budget: AccuracyBudget
    profiles: tuple[Profile, ...]
    options: BuilderOptions
    keep_fp32: KeepFp32
    typing: TypingMode


class CandidateFacts(BaseModel, frozen=True, defer_build=True):
    """Its fields are those of each of `candidates` in the JSON of `status` and `build`."""

    name: str
    verdict: CandidateVerdict
    """`dropped` if it did not build or run, and `skipped` if the time was up."""
    chosen: bool
    reason: str
    latency_ms: float | None = None
    precision: str | None = None
    sha256: str | None = None


class TuneFacts(Facts, frozen=True):
    candidates: tuple[CandidateFacts, ...]
    """In the order that they were tried."""
    chosen: str
    base: str
    refinement: Refinement
    """With `base`, how to make the winner again from other weights."""
    graph: str
    engine: str
    """The manifests of the winner's graph and engine."""

    @property
    def outcome(self) -> str:
        return f"chose {self.chosen}"


class TuneStep(VariantStep):
    """Its candidates' results are its parents, and its outputs are the winner's files."""

    kind = "candidates"
    title = "the race of candidates"
    facts = TuneFacts
    output = CHOSEN_FILE + "engine"
    asset = Asset(
        "The engines that `precision: auto` built, judged and raced, and its choice.",
        "tensorrt",
        priority=-1,  # after the other variants, whose engines then cost it none of its minutes
    )

    @property
    def exists(self) -> bool:
        return self.plan.settings.precision == AUTO

    def depends_on(self) -> dict[str, Step]:
        model, target = self.model, self.slot.target
        needs = {"prepared": PrepareStep.of(model), "statistics": StatisticsStep.of(model, target=target)}
        if model.section.calibration and model.needs_ranges("int8"):
            needs["ranges"] = CalibrateStep.of(model, target=target)
        if reference := self._check.depends_on().get("reference"):
            needs["reference"] = reference
        return needs

    @cached_property
    def needs(self) -> dict[str, Step]:
        """Only what the candidates on this target read."""
        read = with_ancestors(*(each.check for each in self._sound))
        return {role: step for role, step in self.depends_on().items() if step in read}

    def source_assets(self) -> Iterable[AssetKey]:
        data = [*dataset_asset(self.model.calibration_dataset), *self._check.source_assets()]
        return [DEVICE, *dict.fromkeys(data)]

    def check(self) -> None:
        for precision in [FP16, *["int8"] * can_quantize(self.model)]:
            plain(self.model, self.plan.spec, precision).graph.check()

    def notes(self) -> Iterator[str]:
        if not self.plan.device.fingerprint.gpu:
            yield "there is no GPU to race engines on, so `precision: auto` takes FP16"
        elif not can_quantize(self.model):
            yield "`precision: auto` tries no INT8 or FP8, since those take `calibration: {dataset: NAME}`"

    @cached_property
    def contenders(self) -> list[CandidatePlan]:
        """The planned candidates. One of the model's variants that is the same as another is left out."""
        unique: dict[str, CandidatePlan] = {}
        for each in planned_candidates(self.model, self.plan.spec):
            unique.setdefault(_digest(each), each)
        return list(unique.values())

    @cached_property
    def fallback(self) -> CandidatePlan:
        return plain(self.model, self.plan.spec, FP32)

    @cached_property
    def config(self) -> TuneConfig:
        settings = self.plan.settings
        steps = with_ancestors(*(each.check for each in self._sound))
        revisions = sorted({name for step in steps for name in step.config.revisions})
        return TuneConfig(
            **dict(self.benchmark.config) | {"revisions": revisions},
            minutes=settings.tune.minutes,
            candidates=tuple(sorted(map(_digest, [*self.contenders, self.fallback]))),
            budget=self.plan.budget,
            profiles=self.plan.layout.profiles,
            options=settings.builder_options(),
            keep_fp32=settings.keep_fp32,
            typing=settings.typing,
        )

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return {**self.fallback.engine.files, **self._check.files}

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        own = (each for each in self._sound if each.spec.variant not in self.model.section.variants)
        return {role: data for each in own for role, data in each.graph.datasets.items()} | dict(
            self._check.datasets
        )

    def is_whole(self, result: Manifest, store: Store) -> bool:
        facts = TuneFacts.of(result)
        return super().is_whole(result, store) and all(map(store.readable, (facts.graph, facts.engine)))

    def run(self, context: StepContext) -> StepResult:
        from planforge.steps.run.tournament import Tournament

        return Tournament(context, self).result()

    @property
    def benchmark(self) -> BenchmarkStep:
        return BenchmarkStep.of(self.model, self.slot.variant, self.slot.target)

    @property
    def _check(self) -> AccuracyStep:
        return AccuracyStep.of(self.model, self.slot.variant, self.slot.target)

    @cached_property
    def _sound(self) -> list[CandidatePlan]:
        """The candidates that can be planned. If none can, the fault is not theirs, and it is raised."""
        everything = [*self.contenders, self.fallback]
        if not (sound := [each for each in everything if _can_be_planned(each)]):
            everything[0].check.planned()
        return sound


def _can_be_planned(candidate: CandidatePlan) -> bool:
    try:
        candidate.check.planned()
    except InputError:  # it is dropped with this reason when its turn comes
        return False
    return True


def _digest(candidate: CandidatePlan) -> str:
    if not _can_be_planned(candidate):
        return candidate.name
    return digest_of(
        [
            [step.kind, step.recipe, canonical(step.settings), step.digests]
            + [data.digest for data in step.datasets.values()]
            for step in with_ancestors(candidate.check)
        ]
    )


def result_of(store: Store, race: Manifest, candidate: str, kind: type[Step]) -> Manifest | None:
    """What one of a candidate's steps made, if the candidate got that far."""
    return store.readable(race.parents.get(f"{CANDIDATE}{candidate}:{kind.kind}"))


def races_won(store: Store, engine: Manifest) -> list[Manifest]:
    """The races that chose an engine's bytes, oldest first."""
    return [step for step in store.makers(engine.outputs["engine"]) if step.slot.kind == TuneStep.kind]
