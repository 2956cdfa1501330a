"""The assets that observe the pipeline's inputs: the model files, the datasets and the devices."""

from collections.abc import Iterator

import dagster as dg

from planforge.assets.display.events import Shown, of_device
from planforge.assets.names import Namespace, partitions
from planforge.assets.run import AssetRun, asset_op
from planforge.project.schema import ProjectSettings
from planforge.reports.markdown import literal
from planforge.runtime.errors import InputError
from planforge.sources.urls.uses import asset_uses
from planforge.steps.core.step import DEVICE


def source_assets(project: ProjectSettings, names: Namespace) -> Iterator[dg.AssetsDefinition]:
    yield _device(project, names)
    for name in project.datasets:
        told = f"The samples picked from the dataset {literal(name)}, by digest, and what each is used for."
        spec = dg.AssetSpec(names.key("datasets", name), description=told, group_name=names.group("datasets"))
        yield _file(names, ("datasets", name), spec)
    for name, model in project.models.items():
        spec = dg.AssetSpec(
            names.key(name, "onnx"),
            deps=[_upstream(names, name, path) for path in model.upstream],
            description=f"The ONNX file of model {literal(name)}, with its external data, as it is on disk.",
            group_name=names.group(name),
            kinds={"onnx"},
        )
        yield _file(names, (name, "onnx"), spec)


def _upstream(names: Namespace, model: str, path: str) -> dg.AssetKey:
    key = dg.AssetKey(path.split("/"))
    if key == names.table or key.has_prefix(names.key(model).path):
        raise InputError(
            f"models.{model}.upstream: {path} is among the assets that are made from {model}. Name the one "
            "that writes its ONNX file, or give planforge's assets a `key_prefix`."
        )
    return key


def _file(names: Namespace, asset: tuple[str, str], spec: dg.AssetSpec) -> dg.AssetsDefinition:
    def observe(run: AssetRun) -> list[Shown]:
        run.download(asset_uses(run.planner.project, [asset]))
        return [run.source(asset)]

    return asset_op(names, names.name(*asset), [spec], observe)


def _device(project: ProjectSettings, names: Namespace) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        names.device,
        description="The target's GPU, TensorRT and CUDA. When they change, its engines are stale.",
        partitions_def=partitions(project.targets),
        group_name=names.group("devices"),
        kinds={"nvidia"},
    )
    return asset_op(
        names,
        names.name(*DEVICE),
        [spec],
        lambda run: [of_device(target := run.context.partition_key, run.device(target))],
    )
