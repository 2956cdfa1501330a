"""An asset, or a check, for each step of the registry that declares one. Targets are the partitions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import dagster as dg

from planforge.assets.display import events, readings
from planforge.assets.display.readings import FRESH, Reading
from planforge.assets.display.task_metadata import check_description
from planforge.assets.layout import assets_of, assets_to_select, shown_steps, targets_shown
from planforge.assets.names import Namespace, partitions, same_target
from planforge.assets.run import AssetRun, asset_op, check_op
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.specs import Scope
from planforge.reports.markdown import literal
from planforge.runtime.errors import PlanforgeError
from planforge.sources.urls.uses import model_uses
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.step import DEVICE, Asset, AssetKey, Step
from planforge.steps.engine import EngineStep
from planforge.store.manifest import Slot


def step_assets(model: ModelPlan, names: Namespace) -> Iterator[dg.AssetsDefinition]:
    for parts, steps in shown_steps(model):
        if asset := steps[0].asset:
            yield (_check if asset.check_of else _assets)(names, parts, asset, steps)
        if isinstance(steps[0], EngineStep):
            yield _fresh(names, parts, steps[0])


def _assets(names: Namespace, parts: AssetKey, asset: Asset, steps: Sequence[Step]) -> dg.AssetsDefinition:
    """`steps` has the asset's step for each partition."""
    first = steps[0]
    kind, slot = type(first), first.slot
    deps = {dep.asset_key: dep for step in steps for dep in _dependencies(names, step)}
    whose = f"Model {literal(slot.model)}" + (f", variant {literal(slot.variant)}" if slot.variant else "")
    specs = [
        dg.AssetSpec(
            names.key(*own),
            deps=deps.values(),
            description=f"{description} {whose}.",
            partitions_def=partitions(targets_shown(first)) if slot.target else None,
            group_name=names.group(*parts[:-1]),
            kinds={asset.icon} if asset.icon else None,
        )
        for own, description in zip(assets_of(first), [asset.description, *asset.state.values()], strict=True)
    ]

    def materialise(run: AssetRun) -> list[events.Shown]:
        step = _step(run, kind, slot, run.context.partition_key if slot.target else None)
        return events.of_step(run.planner, step, run.make(step), run.id)

    return asset_op(names, names.name(*parts), specs, materialise, asset.priority)


def _check(names: Namespace, parts: AssetKey, asset: Asset, steps: Sequence[Step]) -> dg.AssetsDefinition:
    first = steps[0]
    kind, slot = type(first), first.slot
    spec = dg.AssetCheckSpec(
        kind.kind,
        asset=names.key(*assets_to_select(first)[0]),
        description=check_description(first, asset),
        additional_deps=[names.key(*source) for source in first.source_assets()],
        partitions_def=partitions(targets_shown(first)),
    )

    def read(run: AssetRun) -> list[Reading]:
        if run.target:
            run.make(_step(run, kind, slot, run.target))
        for status in () if run.target else _statuses(run, slot):
            if EngineStep in status.current and kind not in status.current:  # it builds no engine
                with suppress(PlanforgeError):  # which the reading then tells
                    run.make(_step(run, kind, slot, status.spec.target))
        return [readings.verdict(run.planner.store, status, kind) for status in _statuses(run, slot)]

    return check_op(names, names.name(*parts), spec, read)


def _fresh(names: Namespace, engine: AssetKey, step: Step) -> dg.AssetsDefinition:
    spec = dg.AssetCheckSpec(
        FRESH,
        asset=names.key(*engine),
        description="Whether the engine is made from today's inputs, and if not, why. Dagster's own badge "
        "does not see that far upstream.",
        partitions_def=partitions(targets_shown(step)),
    )
    slot = step.slot
    return check_op(
        names, names.name(*engine, FRESH), spec, lambda run: [*map(readings.freshness, _statuses(run, slot))]
    )


def _statuses(run: AssetRun, slot: Slot) -> list[EngineStatus]:
    run.planner.reassess()
    return engine_statuses(run.planner, Scope([slot.model], [str(slot.variant)]))


def _step(run: AssetRun, kind: type[Step], slot: Slot, target: str | None) -> Step:
    if target:
        run.device(target)
    run.download(model_uses(run.planner.project, [slot.model]))
    return run.planner.step(kind, slot._replace(target=target))


def _dependencies(names: Namespace, step: Step) -> Iterator[dg.AssetDep]:
    """The nearest assets upstream. A source that one of those already reads is left out, save the device."""
    parents, sources = _upstream(step)
    inherited, own = {source for parent in parents for source in _upstream(parent)[1]}, targets_shown(step)
    for source in sources:
        if source == DEVICE:
            yield same_target(names.device, list(step.model.project.targets), own)
        elif source not in inherited:
            yield dg.AssetDep(names.key(*source))
    for parent in parents:
        key, theirs = names.key(*assets_of(parent)[0]), targets_shown(parent)
        yield same_target(key, theirs, own) if theirs and theirs != own else dg.AssetDep(key)


def _upstream(step: Step) -> tuple[list[Step], list[AssetKey]]:
    """The steps with assets, and the sources, that a step reads directly or through steps with none."""
    parents, sources = [], list(step.source_assets())
    for need in step.depends_on().values():
        if need.exists and assets_of(need):
            parents.append(need)
        else:
            more_parents, more_sources = _upstream(need)
            parents, sources = parents + more_parents, sources + more_sources
    return parents, sources
