"""What the exports to Ultralytics and DeepStream share: all models or none, and what loading them takes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from planforge.releases.export.formats import ExportRequest
from planforge.releases.export.vision import VisionModel, describe
from planforge.releases.release import Member, Release
from planforge.runtime.deploy.deployment import inside
from planforge.runtime.errors import InputError

Translated = TypeVar("Translated")


def translate_all(
    request: ExportRequest, release: Release, framework: str, translate: Callable[[VisionModel], Translated]
) -> list[tuple[VisionModel, Translated]]:
    """Each model in the framework's terms. One InputError gives the reasons for all that are refused."""
    found, refusals = [], []
    for name, member in release.models.items():
        try:
            model = describe(request.planner, name, member)
            found.append((model, translate(model)))
        except InputError as error:
            refusals.append(f"\n  {name}: {error}.")
    if refusals and found:
        able = ", ".join(model.name for model, _ in found)
        refusals.append(f"\nTo export only {able}, add an entry to `releases` with `models: [{able}]`.")
    if refusals:
        raise InputError(f"{framework} cannot take {release}, so nothing was written:{''.join(refusals)}")
    return found


def nvinfer_config(model: str) -> str:
    return f"config_infer_{model}.txt"


def require_free(folder: Path, *others: str) -> None:
    """Refuse a folder that has one of these files of another export, which rely on its engines."""
    for name in others:
        if (folder / name).exists():
            raise InputError(
                f"{folder} holds {name}, whose engine would be replaced. Give --out another folder."
            )


def copy_plugins(request: ExportRequest, release: Release, member: Member, folder: Path) -> list[Path]:
    return [
        request.copy(release, plugin.library, inside(folder, plugin.library))
        for plugin in member.plugins
        if not plugin.on_target
    ]


def version_notes(release: Release, framework: str) -> list[str]:
    device = release.device
    return [] if device.runtime == "rtx" else [f"Run {framework} with TensorRT {device.tensorrt}."]


def all_warnings(release: Release, framework: str, models: list[VisionModel]) -> Iterator[str]:
    if release.device.runtime == "rtx":
        yield (
            f"{framework} cannot load TensorRT-RTX engines, which these are. Build for a target with "
            "`runtime: tensorrt`, and export that."
        )
    for model in models:
        warnings = (*_loading_warnings(model.member, framework), *model.warnings)
        yield from (f"{model.name}: {warning}." for warning in warnings)


def _loading_warnings(member: Member, framework: str) -> Iterator[str]:
    if member.builder.version_compatible:
        yield (
            f"{framework} does not allow the host code in a `version_compatible` engine, so it will not load "
            "this one. Build it without that setting"
        )
    if member.plugins:
        libraries = ", ".join(plugin.library for plugin in member.plugins)
        yield f"{framework} will not load its plugins. Put the full path of {libraries} in LD_PRELOAD"
    if symbols := [symbol for plugin in member.plugins for symbol in plugin.register]:
        yield f"{framework} does not call {', '.join(symbols)}. Register the plugins as the library loads"
