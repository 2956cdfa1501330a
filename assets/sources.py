"""The assets that observe the pipeline's inputs: the model files, the datasets and the devices."""

from collections.abc import Iterator

import dagster as dg

from planforge.assets.display.events import of_device
from planforge.assets.display.markdown import literal
from planforge.assets.names import Namespace, partitions
from planforge.assets.run import asset_op
from planforge.project.schema import Project
from planforge.steps.core.step import DEVICE


def source_assets(project: Project, names: Namespace) -> Iterator[dg.AssetsDefinition]:
    yield _device(project, names)
    for name in project.datasets:
        told = f"The samples picked from the dataset {literal(name)}, by digest, and what each is used for."
        spec = dg.AssetSpec(names.key("datasets", name), description=told, group_name=names.group("datasets"))
        yield _file(names, ("datasets", name), spec)
    for name, model in project.models.items():
        spec = dg.AssetSpec(
            names.key(name, "onnx"),
            deps=[dg.AssetKey(path.split("/")) for path in model.upstream],
            description=f"The ONNX file of model {literal(name)}, with its external data, as it is on disk.",
            group_name=names.group(name),
            kinds={"onnx"},
        )
        yield _file(names, (name, "onnx"), spec)


def _file(names: Namespace, asset: tuple[str, str], spec: dg.AssetSpec) -> dg.AssetsDefinition:
    return asset_op(names, names.name(*asset), [spec], lambda run: [run.source(asset)])


def _device(project: Project, names: Namespace) -> dg.AssetsDefinition:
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
