"""The assets of one variant, partitioned by target: graph, engine, timing cache, benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dagster as dg

from planforge.assets.keys import ACCURACY, DEVICE, dataset_key, identifier, key
from planforge.assets.metadata import metadata_of, timing_cache_metadata
from planforge.assets.models import calibration_targets
from planforge.assets.partitions import partitions, same_target
from planforge.assets.reporting import ensure, materialised, plain_failures
from planforge.precision.formats import WITH_RANGES
from planforge.project.specs import engine_spec, targets_of
from planforge.resources.gpu import GpuResource
from planforge.resources.run_log import Context
from planforge.resources.store import StoreResource
from planforge.steps.engine_steps import EngineSteps
from planforge.steps.model_steps import ModelSteps


@dataclass(frozen=True)
class _Variant:
    model: str
    name: str
    targets: list[str]

    def key(self, asset: str) -> dg.AssetKey:
        return key(self.model, self.name, asset)

    def op(self, asset: str) -> str:
        return identifier(self.model, self.name, asset)

    def spec(self, asset: str, description: str, deps: list[Any], kind: str) -> dg.AssetSpec:
        return dg.AssetSpec(
            self.key(asset),
            deps=deps,
            description=description,
            partitions_def=partitions(self.targets),
            group_name=f"{identifier(self.model)}/{identifier(self.name)}",  # a node shows no prefix
            kinds={kind},
        )

    def steps(self, context: Context, store: StoreResource, gpu: GpuResource) -> EngineSteps:
        target, planner = context.partition_key, store.project.planner
        gpu.device(target, store.reporter(context, target))
        return planner.engine(engine_spec(planner.project, self.model, self.name, target))


def engine_assets(model: ModelSteps) -> Iterator[dg.AssetsDefinition]:
    section = model.section
    judged_on = section.validation or section.calibration
    for name, settings in section.variants.items():
        if targets := targets_of(model.project, model.name, name):
            variant = _Variant(model.name, name, targets)
            yield _graph(variant, _calibration_deps(model, settings.precision))
            yield _engine(variant)
            yield _accuracy(variant, judged_on.dataset if judged_on else None)
            yield _benchmark(variant)


def _calibration_deps(model: ModelSteps, precision: str) -> list[dg.AssetKey | dg.AssetDep]:
    settings = model.section.calibration
    if settings is None or precision == "fp32":
        return []
    cache, on_target = key(model.name, "calibration_cache"), calibration_targets(model)
    if precision in WITH_RANGES or not (on_target or settings.cache):
        return [same_target(cache) if on_target else cache]
    return [dataset_key(settings.dataset)] if settings.dataset else []


def _graph(variant: _Variant, calibration: list[dg.AssetKey | dg.AssetDep]) -> dg.AssetsDefinition:
    description = "The ONNX graph that the target builds: its shapes, opset, casts and Q/DQ nodes."
    deps = [key(variant.model, "prepared"), same_target(DEVICE), *calibration]

    @dg.multi_asset(name=variant.op("graph"), specs=[variant.spec("graph", description, deps, "onnx")])
    def convert(
        context: dg.AssetExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> dg.MaterializeResult[None]:
        with plain_failures():
            return materialised(
                context, store, ensure(context, store, variant.steps(context, store, gpu).graph)
            )

    return convert


def _engine(variant: _Variant) -> dg.AssetsDefinition:
    deps = [variant.key("graph"), same_target(DEVICE)]
    cached = "The tactics that the builder timed or, on TensorRT-RTX, the kernels compiled at first load."
    specs = [
        variant.spec("engine", "The TensorRT engine.", deps, "tensorrt"),
        variant.spec("timing_cache", f"{cached} It speeds up the next build.", deps, "tensorrt"),
    ]

    @dg.multi_asset(name=variant.op("engine"), specs=specs)
    def build(
        context: dg.AssetExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> Iterator[dg.MaterializeResult[None]]:
        with plain_failures():
            manifest = ensure(context, store, variant.steps(context, store, gpu).engine)
        yield materialised(context, store, manifest, variant.key("engine"))
        yield dg.MaterializeResult(
            asset_key=variant.key("timing_cache"),
            data_version=dg.DataVersion(manifest.state.get("timing_cache", "none")),
            metadata=timing_cache_metadata(store.project.planner.store, manifest),
        )

    return build


def _accuracy(variant: _Variant, dataset: str | None) -> dg.AssetsDefinition:
    spec = dg.AssetCheckSpec(
        ACCURACY,
        asset=variant.key("engine"),
        description="Outputs against the FP32 reference: measured on a GPU, simulated without one.",
        additional_deps=[dataset_key(dataset)] if dataset else [],
        partitions_def=partitions(variant.targets),
    )

    @dg.multi_asset_check(name=variant.op(ACCURACY), specs=[spec])
    def check(
        context: dg.AssetCheckExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> Iterator[dg.AssetCheckResult]:
        with plain_failures():
            manifest = ensure(context, store, variant.steps(context, store, gpu).accuracy)
        verdict = manifest.facts["verdict"]
        yield dg.AssetCheckResult(
            passed=verdict == "pass",
            severity=dg.AssetCheckSeverity.ERROR if verdict else dg.AssetCheckSeverity.WARN,
            description="; ".join(manifest.facts["failures"]) or None,
            metadata=metadata_of(store.project.planner.store, manifest),
        )

    return check


def _benchmark(variant: _Variant) -> dg.AssetsDefinition:
    description = "The engine's latency and throughput on the target, timed with CUDA events."
    spec = variant.spec("benchmark", description, [variant.key("engine")], "tensorrt")

    @dg.multi_asset(name=variant.op("benchmark"), specs=[spec])
    def time(
        context: dg.AssetExecutionContext, store: StoreResource, gpu: GpuResource
    ) -> dg.MaterializeResult[None]:
        with plain_failures():
            step = variant.steps(context, store, gpu).benchmark
            return materialised(context, store, ensure(context, store, step))

    return time
