"""The assets that observe the pipeline's inputs: the model files, the datasets and the devices."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import dagster as dg

from planforge.assets.keys import DEVICE, identifier, key, partitions
from planforge.assets.metadata import plain_failures, table, tensors
from planforge.project.schema import Project
from planforge.resources.gpu import GpuResource
from planforge.resources.store import ProjectResource, StoreResource
from planforge.store.documents import digest_of

_PREVIEWED_SAMPLES = 10


def source_assets(project: Project) -> Iterator[dg.AssetsDefinition]:
    yield _device(project)
    yield from map(_dataset, project.datasets)
    yield from map(_onnx, project.models)


def _onnx(model: str) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        key(model, "onnx"),
        description="The ONNX file with its external data, as it is on disk now.",
        group_name=identifier(model),
        kinds={"onnx"},
    )

    @dg.multi_asset(name=identifier(model, "onnx"), specs=[spec])
    def observe(project: ProjectResource) -> dg.MaterializeResult[None]:
        with plain_failures():
            source = project.planner.sources.model(model)
        return dg.MaterializeResult(
            data_version=dg.DataVersion(
                digest_of({role: file.sha256 for role, file in source.files.items()})
            ),
            metadata={
                "path": dg.MetadataValue.path(source.files["onnx"].path),
                "sha256": source.files["onnx"].sha256,
                "bytes": sum(Path(file.path).stat().st_size for file in source.files.values()),
                "opset": source.signature.opset,
                "inputs": tensors(source.signature.inputs),
                "outputs": tensors(source.signature.outputs),
                "operators": dg.MetadataValue.json(source.signature.operators),
            },
        )

    return observe


def _dataset(name: str) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        key("datasets", name),
        description="The samples picked from the dataset, by digest.",
        group_name="datasets",
    )

    @dg.multi_asset(name=identifier("datasets", name), specs=[spec])
    def observe(project: ProjectResource) -> dg.MaterializeResult[None]:
        with plain_failures():
            selection = project.planner.sources.dataset(name)
        preview = [
            {"name": sample["name"], "sha256": ", ".join(sample["files"].values())}
            for sample in selection.listing["samples"][:_PREVIEWED_SAMPLES]
        ]
        return dg.MaterializeResult(
            data_version=dg.DataVersion(selection.digest),
            metadata={
                "digest": selection.digest,
                "samples": len(selection.samples),
                "preview": table(preview),
            },
        )

    return observe


def _device(project: Project) -> dg.AssetsDefinition:
    @dg.asset(key=DEVICE, partitions_def=partitions(project.targets), group_name="devices", kinds={"nvidia"})
    def device(
        context: dg.AssetExecutionContext, gpu: GpuResource, store: StoreResource
    ) -> dg.MaterializeResult[None]:
        """The target's GPU, TensorRT and CUDA. When they change, its engines are stale."""
        target = context.partition_key
        with plain_failures():
            found = gpu.device(target, store.reporter(context, target)).device
        facts = {**asdict(found.fingerprint), "power_mode": found.power_mode, "no_gpu": found.no_gpu_reason}
        return dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of(found.fingerprint)),
            metadata={
                **{name: value for name, value in facts.items() if value},
                "precisions": ", ".join(found.abilities.precisions),
            },
        )

    return device
