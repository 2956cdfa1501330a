"""An asset, or a check, for each step of the registry that declares one. Targets are the partitions."""

from collections.abc import Iterator, Sequence

import dagster as dg

from planforge.assets.keys import DEVICE, identifier, key, partitions, same_target
from planforge.assets.metadata import data_version, ensure, metadata_of, plain_failures, state_metadata
from planforge.assets.task_metadata import check_description, result_description
from planforge.project.specs import targets_of
from planforge.resources.gpu import GpuResource
from planforge.resources.store import Context, StoreResource
from planforge.steps.core.plans import ModelPlan
from planforge.steps.core.records import CheckFacts
from planforge.steps.core.step import Asset, AssetKey, Step, VariantStep
from planforge.steps.registry import STEPS
from planforge.store.manifest import Manifest, Slot


def step_assets(model: ModelPlan) -> Iterator[dg.AssetsDefinition]:
    for kind in STEPS.values():
        if not kind.asset:
            continue
        by_key: dict[AssetKey, dict[Step, None]] = {}
        for place in _places(model, kind):
            step = kind.of(model, *place)
            if step.exists and (parts := kind.asset_key(step.slot)):
                by_key.setdefault(parts, {})[step] = None
        for parts, steps in by_key.items():
            yield (_check if kind.asset.check_of else _assets)(parts, kind.asset, list(steps))


def targets_shown(step: Step) -> list[str]:
    """The partitions of a step's asset."""
    model, slot = step.model, step.slot
    return targets_of(model.project, model.name, slot.variant) if slot.target else []


def keys_shown(step: Step) -> list[dg.AssetKey]:
    """The assets that a run selects for a step to run."""
    if step.asset and step.asset.check_of:
        return keys_shown(step.asset.check_of.of(step.model, step.slot.variant, step.slot.target))
    if not (step.asset and (parts := step.asset_key(step.slot))):
        return []
    return [key(*parts), *(key(*parts[:-1], role) for role in step.asset.state)]


def _places(model: ModelPlan, kind: type[Step]) -> Sequence[tuple[str | None, str | None]]:
    """The variants and targets that may have such a step."""
    project, name = model.project, model.name
    if issubclass(kind, VariantStep):
        return [(own, target) for own in model.section.variants for target in targets_of(project, name, own)]
    return [(None, target) for target in targets_of(project, name)] or [(None, None)]


def _assets(parts: AssetKey, asset: Asset, steps: Sequence[Step]) -> dg.AssetsDefinition:
    """`steps` has the asset's step for each partition."""
    first = steps[0]
    kind, slot, keys = type(first), first.slot, keys_shown(first)
    deps = {dep.asset_key: dep for step in steps for dep in _dependencies(step)}
    specs = [
        dg.AssetSpec(
            own,
            deps=deps.values(),
            description=description,
            partitions_def=partitions(targets_shown(first)) if slot.target else None,
            group_name="/".join(map(identifier, parts[:-1])),  # a node shows no prefix
            kinds={asset.icon} if asset.icon else None,
        )
        for own, description in zip(keys, [asset.description, *asset.state.values()], strict=True)
    ]

    @dg.multi_asset(name=identifier(*parts), specs=specs)
    def materialise(
        context: dg.AssetExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> Iterator[dg.MaterializeResult[None]]:
        manifest = _run(context, store, gpu, kind, slot)
        metadata = metadata_of(store.project.planner.store, manifest)
        metadata["reused"] = manifest.run != context.run.run_id
        yield dg.MaterializeResult(asset_key=keys[0], data_version=data_version(manifest), metadata=metadata)
        for own, role in zip(keys[1:], asset.state, strict=True):
            yield dg.MaterializeResult(
                asset_key=own,
                data_version=dg.DataVersion(manifest.state.get(role, "none")),
                metadata=state_metadata(store.project.planner.store, manifest, role),
            )

    return materialise


def _check(parts: AssetKey, asset: Asset, steps: Sequence[Step]) -> dg.AssetsDefinition:
    first = steps[0]
    kind, slot = type(first), first.slot
    spec = dg.AssetCheckSpec(
        kind.kind,
        asset=keys_shown(first)[0],
        description=check_description(first, asset),
        additional_deps=[key(*source) for source in first.source_assets()],
        partitions_def=partitions(targets_shown(first)) if slot.target else None,
    )

    @dg.multi_asset_check(name=identifier(*parts), specs=[spec])
    def check(
        context: dg.AssetCheckExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> Iterator[dg.AssetCheckResult]:
        manifest = _run(context, store, gpu, kind, slot)
        facts = CheckFacts.of(manifest)
        yield dg.AssetCheckResult(
            passed=facts.verdict == "pass",
            severity=dg.AssetCheckSeverity.ERROR if facts.verdict else dg.AssetCheckSeverity.WARN,
            description=result_description(manifest),
            metadata=metadata_of(store.project.planner.store, manifest),
        )

    return check


def _run(context: Context, store: StoreResource, gpu: GpuResource, kind: type[Step], slot: Slot) -> Manifest:
    with plain_failures():
        if slot.target:
            slot = slot._replace(target=context.partition_key)
            gpu.device(context.partition_key, store.reporter(context, context.partition_key))
        step = store.project.planner.step(kind, slot)
        for need in step.needs.values():
            if need.shown_with is step:
                ensure(context, store, need)  # part of this asset, and so forced with it
        return ensure(context, store, step)


def _dependencies(step: Step) -> Iterator[dg.AssetDep]:
    """The nearest assets upstream. A source that one of those already reads is left out, save the device."""
    parents, sources = _upstream(step)
    inherited = {source for parent in parents for source in _upstream(parent)[1]}
    for source in sources:
        if key(*source) == DEVICE:
            yield same_target(DEVICE)
        elif source not in inherited:
            yield dg.AssetDep(key(*source))
    for parent in parents:
        own = keys_shown(parent)[0]
        yield same_target(own) if parent.slot.target and not parent.slot.variant else dg.AssetDep(own)


def _upstream(step: Step) -> tuple[list[Step], list[AssetKey]]:
    """The steps with assets, and the sources, that a step reads directly or through steps with none."""
    parents, sources = [], list(step.source_assets())
    for need in step.depends_on().values():
        # An asset that only a GPU can make must not hold back the engines that can do without it.
        shown = need if need.shown_with is step or need.slot.target else need.shown_with
        if shown.exists and keys_shown(shown):
            parents.append(shown)
        else:
            more_parents, more_sources = _upstream(need)
            parents, sources = parents + more_parents, sources + more_sources
    return parents, sources
