"""The one planner behind `status`, `build`, the schedule and the sensor: which steps are due."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from planforge.lineage.revocations import Revocations
from planforge.planning.watcher import NOBODY, Failure
from planforge.project.schema import ProjectSettings
from planforge.project.specs import EngineSpec
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Reporter
from planforge.sources.devices import Devices
from planforge.sources.files import Sources
from planforge.sources.urls.downloads import NoCopyError
from planforge.sources.urls.uses import model_uses
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import DeviceConfig
from planforge.steps.core.step import Step, VariantStep
from planforge.steps.registry import VARIANT_STEPS
from planforge.store.manifest import Manifest, Slot
from planforge.store.store import Store

AnyStep = TypeVar("AnyStep", bound=Step)


@dataclass(frozen=True)
class StepStatus:
    key: str | None
    """None until every step that it needs has a result."""
    result: Manifest | None = None
    failure: Failure | None = None
    """The step's last failure with this key. Failures of its ancestors are not included."""


@dataclass(frozen=True)
class _FailureNote:
    key: str
    failure: Failure


class Failures:
    """The last failure of each step, so that `status` can explain it and the schedule does not repeat it."""

    def __init__(self, store: Store) -> None:
        self._notes = store.notes("failures")

    def get(self, slot: Slot, key: str) -> Failure | None:
        note = self._notes.read(slot.note_name, _FailureNote)
        return note.failure if note and note.key == key else None

    def put(self, slot: Slot, key: str, failure: Failure) -> None:
        with suppress(OSError):  # the failure may be that the disk is full
            self._notes.put(slot.note_name, _FailureNote(key, failure))

    def clear(self, slot: Slot) -> None:
        self._notes.drop(slot.note_name)


class Planner:
    """Works out each step's key and status. It caches what it reads: make a new one to see later changes."""

    def __init__(self, project: ProjectSettings) -> None:
        self.project = project
        self.store = Store(project.store)
        self.sources = Sources(project, self.store)
        self.devices = Devices(project, self.store)
        self.failures = Failures(self.store)
        self.revocations = Revocations(self.store)
        self._models = {name: ModelPlan(project, name, self.sources, self.devices) for name in project.models}
        self._checked: dict[tuple[str, str, str], list[VariantStep]] = {}
        self._statuses: dict[Step, StepStatus] = {}

    def model(self, name: str) -> ModelPlan:
        return self._models[name]

    def step(self, kind: type[AnyStep], place: EngineSpec | Slot) -> AnyStep:
        """The step of that class for a model, or for one of its variants on a target."""
        return kind.of(self._models[place.model], place.variant, place.target).planned()

    def engine_steps(self, spec: EngineSpec) -> list[VariantStep]:
        """The steps of one variant on one target. The target must have been probed at least once."""
        return [step.planned() for step in self._check(spec)]

    def download(self, models: Iterable[str], reporter: Callable[[str], Reporter] = NOBODY.reporter) -> None:
        """Bring the copies of the URLs that these models read up to date. Call it before planning them."""
        self.sources.downloads.refresh(model_uses(self.project, models), reporter)

    def look_at_urls(self, models: Iterable[str]) -> None:
        """Only find out which of those copies are behind their sources, which makes engines stale."""
        self.sources.downloads.look(model_uses(self.project, models))

    def url_notes(self, models: Iterable[str]) -> list[str]:
        return list(self.sources.downloads.notes(model_uses(self.project, models)))

    def check_sources(self, specs: list[EngineSpec]) -> None:
        """Refuse every wrong input of these engines at once, before anything is written."""
        problems: dict[str, str] = {}
        for spec in specs:
            try:
                self._check(spec)
            except InputError as error:
                problems.setdefault(str(error), spec.model)
            except NoCopyError:
                continue  # each engine's status tells of it
        if problems:
            raise InputError("\n".join(f"{model}: {problem}" for problem, model in problems.items()))

    def status(self, step: Step) -> StepStatus:
        if step not in self._statuses:
            self._statuses[step] = self._assess(step)
        return self._statuses[step]

    def is_due(self, step: Step) -> bool:
        """Whether a step must run, or has an earlier result that must be recorded as its latest again."""
        result = self.status(step).result
        return result is None or self.store.heads.get(step.slot.note_name) != result.id

    def _stored(self, step: Step, key: str, parents: Mapping[str, Manifest]) -> Manifest | None:
        """The stored result with a step's key, if all of its files are whole."""
        if adopted := step.adopted(parents):
            return self.store.readable(adopted)
        result = self.store.result(key)
        if result is None and (last := self.store.head(step.slot)) and step.asks_for(last, parents):
            result = last
        return result if result and not step.fault_in(result) and step.is_whole(result, self.store) else None

    def reusable(self, step: Step, parents: Mapping[str, Manifest]) -> Manifest | None:
        """The stored result of a step, unless it was revoked. A step that reads a revoked file is refused."""
        self._require_unrevoked(step)
        return self._unrevoked(self._stored(step, step.key(parents), parents), parents)

    def reassess(self, *steps: Step) -> None:
        """Forget the status of these steps, or of all, to see the results that were stored meanwhile."""
        for step in steps or list(self._statuses):
            self._statuses.pop(step, None)

    def _check(self, spec: EngineSpec) -> list[VariantStep]:
        model, place = self._models[spec.model], (spec.model, spec.variant, spec.target)
        if place not in self._checked:
            model.engine(spec.variant, spec.target, spec)
            steps = [kind.of(model, spec.variant, spec.target) for kind in VARIANT_STEPS]
            with self.sources.downloads.naming_urls():
                for step in steps:
                    step.check()
            self._checked[place] = steps
        return self._checked[place]

    def _assess(self, step: Step) -> StepStatus:
        parents = {role: result for role, need in step.needs.items() if (result := self.status(need).result)}
        if len(parents) < len(step.needs):
            return StepStatus(None)
        key = step.key(parents)
        try:
            self._require_unrevoked(step)
        except InputError as error:
            return StepStatus(key, None, Failure.of(error))
        result = self._unrevoked(self._stored(step, key, parents), parents)
        return StepStatus(key, result, None if result else self.failures.get(step.slot, key))

    def _unrevoked(self, result: Manifest | None, parents: Mapping[str, Manifest]) -> Manifest | None:
        return None if result and self.revocations.spoil(result, parents.values()) else result

    def _require_unrevoked(self, step: Step) -> None:
        if not (revoked := self.revocations.by_digest):
            return
        read = {file.sha256: file.path for file in step.sources()}
        if isinstance(config := step.config, DeviceConfig):
            for library, plugin in zip(config.libraries, config.plugins, strict=True):
                read.setdefault(library.sha256, str(plugin.library))
        if found := [revoked[digest].about(path) for digest, path in read.items() if digest in revoked]:
            raise InputError(f"{'; '.join(found)}. Remove or replace the file, then build again.")
