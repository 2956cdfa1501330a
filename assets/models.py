"""The assets that a model's variants share."""

from collections.abc import Iterator
from contextlib import suppress

import dagster as dg

from planforge.assets.keys import DEVICE, dataset_key, identifier, key
from planforge.assets.partitions import partitions, same_target
from planforge.assets.reporting import ensure, materialised, plain_failures
from planforge.project.specs import targets_of
from planforge.resources.gpu import GpuResource
from planforge.resources.store import StoreResource
from planforge.runtime.errors import InputError
from planforge.steps.model_steps import ModelSteps


def model_assets(model: ModelSteps) -> Iterator[dg.AssetsDefinition]:
    yield _prepared(model.name)
    if model.section.calibration:
        yield _calibration_cache(model, model.section.calibration.dataset)


def calibration_targets(model: ModelSteps) -> list[str] | None:
    """The partitions of a model's calibration cache, or None where one serves all targets."""
    with suppress(InputError):  # a model that cannot be read fails when it is run, not here
        if model.calibrates_on_target:
            return targets_of(model.project, model.name) or None
    return None


def _prepared(model: str) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        key(model, "prepared"),
        deps=[key(model, "onnx")],
        description="The graph, checked and with its constants folded. It is the same for every target.",
        group_name=identifier(model),
        kinds={"onnx"},
    )

    @dg.multi_asset(name=identifier(model, "prepared"), specs=[spec])
    def prepare(context: dg.AssetExecutionContext, store: StoreResource) -> dg.MaterializeResult[None]:
        with plain_failures():
            step = store.project.planner.model(model).prepared
            return materialised(context, store, ensure(context, store, step))

    return prepare


def _calibration_cache(model: ModelSteps, dataset: str | None) -> dg.AssetsDefinition:
    name, targets = model.name, calibration_targets(model)
    spec = dg.AssetSpec(
        key(name, "calibration_cache"),
        deps=[
            key(name, "prepared"),
            *([dataset_key(dataset)] if dataset else []),
            *([same_target(DEVICE)] if targets else []),
        ],
        description="Each tensor's range, as a TensorRT calibration cache, and the statistics behind it.",
        group_name=identifier(name),
        partitions_def=partitions(targets) if targets else None,
    )

    @dg.multi_asset(name=identifier(name, "calibration_cache"), specs=[spec])
    def calibrate(
        context: dg.AssetExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> dg.MaterializeResult[None]:
        with plain_failures():
            target = context.partition_key if targets else None
            if target:
                gpu.device(target, store.reporter(context, target))
            step = store.project.planner.model(name).calibration_cache(target)
            if statistics := step.needs.get("statistics"):
                ensure(context, store, statistics)  # part of this asset, and so forced with it
            return materialised(context, store, ensure(context, store, step))

    return calibrate
