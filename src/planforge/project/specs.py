"""The settings of each engine, merged from its target, model, variant and override, in that order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from planforge.accuracy.settings import AccuracySettings, DefaultGates
from planforge.precision.formats import AUTO, FORMATS, Precision
from planforge.project.model import Budget, Model, OverriddenShapes, Shapes, Variant
from planforge.project.schema import ProjectSettings
from planforge.runtime.errors import InputError
from planforge.settings import require_among

Section = TypeVar("Section", bound=BaseModel)


@dataclass(frozen=True)
class EngineSpec:
    model: str
    variant: str
    target: str
    settings: Variant
    shapes: Shapes
    by_task: bool = False
    """Whether it is judged by a task's metric, which takes both a `task` and real samples."""
    judged_as: Precision | None = None
    """The precision whose default gates apply, if not its own. An auto variant's candidates share one."""

    @property
    def default_gates(self) -> DefaultGates:
        return FORMATS[self.judged_as or self.settings.precision].gates

    @property
    def accuracy(self) -> AccuracySettings:
        if self.by_task:
            return self.settings.accuracy.with_task_defaults()
        return self.settings.accuracy.with_defaults(self.default_gates)

    def __str__(self) -> str:
        return f"{self.model}/{self.variant} for {self.target}"


@dataclass(frozen=True)
class Scope:
    """Part of a project. An empty field selects everything."""

    models: Sequence[str] = ()
    variants: Sequence[str] = ()
    targets: Sequence[str] = ()


EVERYTHING = Scope()


def targets_of(project: ProjectSettings, model: str, variant: str | None = None) -> list[str]:
    """Where a model, or one variant of it, is built, in the project's order."""
    section = project.models[model]
    return [
        target
        for target in project.targets
        if target in (section.targets or project.targets)
        and any(variant in (None, name) for name in _variants_on(section, target))
    ]


def shapes_on(project: ProjectSettings, model: str, target: str) -> Shapes:
    section = project.models[model]
    override = section.overrides.get(target)
    if not (override and override.profiles):
        return _layered(Shapes(), [section, override])
    reshaped = {name for name, each in override.inputs.items() if each.shape}
    return _layered(
        OverriddenShapes(inherited=frozenset(section.inputs.keys() - reshaped)), [section, override]
    )


def tuning_on(project: ProjectSettings, model: str, target: str, variant: Variant | None = None) -> Budget:
    section = project.models[model]
    return _layered(Budget(), [project.targets[target], section, variant, section.overrides.get(target)])


def engine_spec(project: ProjectSettings, model: str, variant: str, target: str) -> EngineSpec:
    section = project.models[model]
    own = section.variants[variant]
    settings = own.model_copy(update=dict(tuning_on(project, model, target, own)))
    has_samples = section.validation or (section.calibration and section.calibration.dataset)
    by_task = bool(section.task and has_samples)
    judged_as = ("int8" if section.calibration else "fp16") if own.precision == AUTO else None
    return EngineSpec(model, variant, target, settings, shapes_on(project, model, target), by_task, judged_as)


def engine_specs(project: ProjectSettings, scope: Scope = EVERYTHING) -> list[EngineSpec]:
    _require_known(project, scope)
    specs = [
        engine_spec(project, model, variant, target)
        for model in _among(project.models, scope.models)
        for target in _among(targets_of(project, model), scope.targets)
        for variant in _among(_variants_on(project.models[model], target), scope.variants)
    ]
    if not specs:
        raise InputError(
            "No engine matches this choice of model, variant and target. See `planforge status`."
        )
    return specs


def _variants_on(model: Model, target: str) -> list[str]:
    override = model.overrides.get(target)
    chosen = model.variants if override is None or override.variants is None else override.variants
    return [name for name in model.variants if name in chosen]


def _among(names: Iterable[str], chosen: Sequence[str]) -> list[str]:
    return [name for name in names if not chosen or name in chosen]


def _require_known(project: ProjectSettings, scope: Scope) -> None:
    variants = {name: None for model in project.models.values() for name in model.variants}
    try:
        for what, chosen, known in (
            ("model", scope.models, project.models),
            ("variant", scope.variants, variants),
            ("target", scope.targets, project.targets),
        ):
            for name in chosen:
                require_among(name, list(known), what)
    except ValueError as error:
        raise InputError(f"In {project.path} {error}") from None


def _layered(base: Section, layers: Iterable[BaseModel | None]) -> Section:
    for layer in filter(None, layers):
        written = layer.model_fields_set & type(base).model_fields.keys()
        if written:
            base = base.model_copy(
                update={name: _over(getattr(base, name), getattr(layer, name)) for name in written}
            )
    return base


def _over(earlier: Any, later: Any) -> Any:
    """Sections merge key by key. Lists and single values replace."""
    if isinstance(earlier, BaseModel) and isinstance(later, BaseModel):
        return _layered(earlier, [later])
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {name: _over(earlier.get(name), value) for name, value in later.items()}
    return later
