"""The one planner behind `status`, `build`, the schedule and the sensor: which steps are due."""

from collections.abc import Mapping
from dataclasses import dataclass

from planforge.lineage.revocations import Revocations
from planforge.planning.failures import Failure, Failures
from planforge.project.schema import Project
from planforge.project.specs import EngineSpec
from planforge.runtime.errors import InputError
from planforge.sources.devices import Devices
from planforge.sources.files import Sources
from planforge.steps.engine_steps import EngineSteps
from planforge.steps.model_steps import ModelSteps
from planforge.steps.orders import OnDevice
from planforge.steps.step import Step
from planforge.store.manifest import Manifest
from planforge.store.store import Store


@dataclass(frozen=True)
class StepStatus:
    key: str | None
    """None until every step that it needs has a result."""
    result: Manifest | None = None
    failure: Failure | None = None
    """Its own last failure with this key."""


class Planner:
    """Sees the user's files as they were when it first looked. Make a new one to look again."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.store = Store(project.store)
        self.sources = Sources(project, self.store)
        self.devices = Devices(project, self.store)
        self.failures = Failures(self.store)
        self.revocations = Revocations(self.store)
        self._models = {
            name: ModelSteps(project, name, self.sources, self.devices) for name in project.models
        }
        self._engines: dict[tuple[str, str, str], EngineSteps] = {}
        self._standings: dict[Step, StepStatus] = {}

    def model(self, name: str) -> ModelSteps:
        return self._models[name]

    def engine(self, spec: EngineSpec) -> EngineSteps:
        place = (spec.model, spec.variant, spec.target)
        if place not in self._engines:
            steps = EngineSteps(self._models[spec.model], spec)
            steps.check_sources()
            self._engines[place] = steps
        return self._engines[place]

    def check_sources(self, specs: list[EngineSpec]) -> None:
        """Refuse every wrong input of these engines at once, before anything is written."""
        problems: dict[str, str] = {}
        for spec in specs:
            try:
                self.engine(spec)
            except InputError as error:
                problems.setdefault(str(error), spec.model)
        if problems:
            raise InputError("\n".join(f"{model}: {problem}" for problem, model in problems.items()))

    def standing(self, step: Step) -> StepStatus:
        if step not in self._standings:
            self._standings[step] = self._assess(step)
        return self._standings[step]

    def is_due(self, step: Step) -> bool:
        """Whether `build` must visit it: to make it, or because an earlier result is current again."""
        result = self.standing(step).result
        return result is None or self.store.heads.get(step.slot.note_name) != result.id

    def _stored(self, step: Step, key: str, parents: Mapping[str, Manifest]) -> Manifest | None:
        """The result that stands for a step, if all of its files are whole."""
        result = self.store.result(key)
        if result is None and (last := self.store.head(step.slot)) and step.asks_for(last, parents):
            result = last
        return result if result and all(map(self.store.holds, result.outputs.values())) else None

    def reusable(self, step: Step, parents: Mapping[str, Manifest]) -> Manifest | None:
        """The stored result of a step, unless it was revoked. A step that reads a revoked file is refused."""
        self._require_unrevoked(step)
        return self._unrevoked(self._stored(step, step.key(parents), parents), parents)

    def reassess(self) -> None:
        """Take in results that were stored since."""
        self._standings.clear()

    def _assess(self, step: Step) -> StepStatus:
        parents = {
            role: result for role, need in step.needs.items() if (result := self.standing(need).result)
        }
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
        for library in step.order.libraries if isinstance(step.order, OnDevice) else ():
            read.setdefault(library.sha256, str(library.plugin.library))
        if found := [revoked[digest].about(path) for digest, path in read.items() if digest in revoked]:
            raise InputError(f"{'; '.join(found)}. Remove or replace the file, then build again.")
