"""The paths of a project file, each with what it is read as. For a URL, that decides what comes with it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from planforge.datasets.settings import DatasetSettings
from planforge.project.schema import ProjectSettings


class Purpose(NamedTuple):
    kind: Literal["model", "samples", "split", "text", "labels", "tokenizer", "beside"]
    detail: str = ""
    """The name of the split, or the relative path of a file that may lie beside this one."""


Use = tuple[Path, Purpose]


def dataset_uses(settings: DatasetSettings) -> Iterator[Use]:
    if settings.data_yaml:
        purpose = Purpose("split", settings.split)
    else:
        purpose = Purpose("text" if settings.tokenizer else "samples")
    for path in [settings.path] if isinstance(settings.path, Path) else settings.path.values():
        yield path, purpose
    if settings.labels:
        yield settings.labels, Purpose("labels")
    if settings.tokenizer:
        yield settings.tokenizer, Purpose("tokenizer")


def asset_uses(project: ProjectSettings, assets: Iterable[tuple[str, ...]]) -> Iterator[Use]:
    """Those of the assets `MODEL/onnx` and `datasets/NAME`. Other assets have none."""
    for asset in assets:
        match asset:
            case ("datasets", dataset):
                yield from dataset_uses(project.datasets[dataset])
            case (model, "onnx"):
                yield project.models[model].onnx, Purpose("model")


def model_uses(project: ProjectSettings, models: Iterable[str]) -> Iterator[Use]:
    """Each model's ONNX file, and the datasets that it reads."""
    for model in (project.models[name] for name in models):
        yield model.onnx, Purpose("model")
        for section in (model.calibration, model.validation):
            if section and section.dataset:
                yield from dataset_uses(project.datasets[section.dataset])


def project_uses(project: ProjectSettings) -> Iterator[Use]:
    yield from ((model.onnx, Purpose("model")) for model in project.models.values())
    yield from (use for dataset in project.datasets.values() for use in dataset_uses(dataset))
