"""The base class of steps. A subclass declares one node of the pipeline's graph."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from planforge.precision.formats import AUTO
from planforge.sources.files import Selection
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.keys import canonical, keyed
from planforge.steps.core.records import Facts, StepConfig
from planforge.store.documents import digest_of
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Manifest, Slot
from planforge.store.store import Store

if TYPE_CHECKING:
    from planforge.steps.core.plans import EnginePlan, ModelPlan

AssetKey = tuple[str, ...]
DEVICE: AssetKey = ("device",)
REFERENCE_VARIANT = "_reference"
"""The FP32 engine that judges a graph with plugins. No variant of the user's can have this name."""


@dataclass(frozen=True)
class Asset:
    """How Dagster shows a step."""

    description: str
    icon: str | None = None
    check_of: "type[Step] | None" = None
    """Makes it a check on that step's asset. Its facts must be `CheckFacts`."""
    state: Mapping[str, str] = field(default_factory=dict)
    """Roles of `Manifest.state` that get an asset of their own, with their descriptions."""
    priority: int = 0
    """Of the steps that are ready, a run starts with the highest."""


class Step(ABC):
    """One piece of work for one model, cached under a key that covers all that it reads.

    The properties are worked out when first asked for, and may raise InputError. Dicts are by role, and
    the step's manifest has the same roles. A step's module must not import ONNX, NumPy or Dagster.
    """

    kind: ClassVar[str]
    title: ClassVar[str]
    facts: ClassVar[type[Facts]]
    output: ClassVar[str | None] = None
    """The role of its main file."""
    asset: ClassVar[Asset | None] = None
    recipe: ClassVar[int] = 1
    """Raise it when all such steps start to give other results. If only some do, add to `revisions`."""

    def __init__(self, model: "ModelPlan", slot: Slot) -> None:
        self.model = model
        self.slot = slot

    @classmethod
    def of(cls, model: "ModelPlan", variant: str | None = None, target: str | None = None) -> Self:
        """The step of this class that serves a variant on a target. Those that share one get one object."""
        slot = cls.slot_for(model, variant, target)
        return cast(Self, model.steps.setdefault(slot, cls(model, slot)))

    @classmethod
    def slot_for(cls, model: "ModelPlan", variant: str | None, target: str | None) -> Slot:
        return Slot(cls.kind, model.name)

    @classmethod
    def asset_key(cls, slot: Slot) -> AssetKey | None:
        """A step with no asset runs on the way to one that has."""
        return (slot.model, cls.kind) if cls.asset and not slot.variant else None

    def depends_on(self) -> "dict[str, Step]":
        """The steps whose results it reads. Dagster's graph comes from this too, so it asks no device."""
        return {}

    def source_assets(self) -> Iterable[AssetKey]:
        """The assets that show what it reads from outside the store."""
        return ()

    @property
    def shown_with(self) -> "Step":
        """The step whose asset materialises this one."""
        return self

    @property
    def exists(self) -> bool:
        """Whether the model's settings call for such a step at all."""
        return True

    @property
    def is_possible(self) -> bool:
        """Whether it can run. If not, the steps that depend on it run without its result."""
        return True

    @cached_property
    @abstractmethod
    def config(self) -> StepConfig:
        """All the settings that `run` may use, so that the key covers them."""

    @cached_property
    def files(self) -> Mapping[str, HashedFile]:
        return {}

    @cached_property
    def datasets(self) -> Mapping[str, Selection]:
        return {}

    @abstractmethod
    def run(self, context: StepContext) -> StepResult: ...

    def adopted(self, parents: Mapping[str, Manifest]) -> str | None:
        """The ID of another step's manifest, if a parent has chosen that as this one's result."""
        return None

    def is_whole(self, result: Manifest, store: Store) -> bool:
        return all(map(store.holds, result.outputs.values()))

    def fault_in(self, result: Manifest) -> str | None:
        """Why a stored result with the right key is wrong all the same. Only the result itself shows it."""
        return None

    @cached_property
    def needs(self) -> "dict[str, Step]":
        return {role: step for role, step in self.depends_on().items() if step.is_possible}

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = keyed(self.config)
        return settings

    @property
    def digests(self) -> dict[str, str]:
        return {role: file.sha256 for role, file in self.files.items()}

    def planned(self) -> Self:
        """Resolve its inputs and its ancestors' now, so that a bad one raises before any step runs."""
        _ = self.config, self.files, self.datasets
        for need in self.needs.values():
            need.planned()
        return self

    def key(self, parents: Mapping[str, Manifest]) -> str:
        """Parents count by their outputs: one that runs again with the same result makes nothing stale."""
        return self._key(parents, self.settings)

    def asks_for(self, result: Manifest, parents: Mapping[str, Manifest]) -> bool:
        """Whether a result has this step's key, or would with its settings spelled another way."""
        same = canonical(result.settings) == canonical(self.settings)
        return same and self._key(parents, result.settings) == result.key

    def sources(self) -> Iterator[HashedFile]:
        """The user's files that it reads itself."""
        yield from self.files.values()
        for selection in self.datasets.values():
            yield from selection.files.values()
            yield from selection.label_files.values()

    def _key(self, parents: Mapping[str, Manifest], settings: dict[str, Any]) -> str:
        return digest_of(
            {
                "kind": self.kind,
                "recipe": self.recipe,
                "settings": settings,
                "files": self.digests,
                "datasets": {role: selection.digest for role, selection in self.datasets.items()},
                "parents": {role: parents[role].outputs for role in self.needs},
            }
        )


class VariantStep(Step):
    """A step that each variant has on each of its targets."""

    @classmethod
    def of(cls, model: "ModelPlan", variant: str | None = None, target: str | None = None) -> Self:
        from planforge.steps.auto.chosen import CHOSEN  # which are steps themselves

        if cls in CHOSEN and variant in model.variants and model.variants[variant].precision == AUTO:
            return cast(Self, CHOSEN[cls].of(model, variant, target))
        return super().of(model, variant, target)

    @classmethod
    def slot_for(cls, model: "ModelPlan", variant: str | None, target: str | None) -> Slot:
        return Slot(cls.kind, model.name, variant, target)

    @classmethod
    def asset_key(cls, slot: Slot) -> AssetKey | None:
        shown = cls.asset and slot.variant != REFERENCE_VARIANT
        return (slot.model, str(slot.variant), cls.kind) if shown else None

    @cached_property
    def plan(self) -> "EnginePlan":
        return self.model.engine(str(self.slot.variant), str(self.slot.target))

    def check(self) -> None:
        """Refuse what is wrong with the user's files, before any device is asked."""

    def notes(self) -> Iterable[str]:
        """Assumptions that the user should hear of at every build."""
        return ()


def dataset_asset(name: str | None) -> list[AssetKey]:
    return [("datasets", name)] if name else []


def with_ancestors(*steps: Step) -> list[Step]:
    """Each step once, after those that it needs."""
    ordered: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in ordered:
            for need in step.needs.values():
                visit(need)
            ordered[step] = None

    for step in steps:
        visit(step)
    return list(ordered)
