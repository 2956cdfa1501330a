"""The flags that commands share, and the parsing of those that stand in for a project file."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from planforge.oneshot.scratch import Section, given
from planforge.runtime.errors import InputError

Value = TypeVar("Value")

ProjectPath = Annotated[
    Path | None,
    typer.Option(
        "--project",
        "-p",
        help="The project file, or its folder. Default: $PLANFORGE_PROJECT, then ./planforge.yaml.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show all of TensorRT's log.")]
Models = Annotated[list[str] | None, typer.Option("--model", help="Only this model. May be repeated.")]
Variants = Annotated[list[str] | None, typer.Option("--variant", help="Only this variant. May be repeated.")]
Targets = Annotated[list[str] | None, typer.Option("--target", help="Only this target. May be repeated.")]


Target = Annotated[
    str | None, typer.Option("--target", help="The target. A project's only one need not be named.")
]
Hosts = Annotated[list[str] | None, typer.Option("--host", help="Only this host. May be repeated.")]
Offline = Annotated[
    bool, typer.Option("--offline", help="Go by this store alone, though the remote or a host may know more.")
]
Runtime = Annotated[str | None, typer.Option(help="tensorrt or rtx. Default: tensorrt if it is installed.")]
DeviceIndex = Annotated[int | None, typer.Option("--device", min=0, help="The GPU's number. Default: 0.")]
Python = Annotated[str | None, typer.Option(help="The interpreter that has TensorRT. Default: this one.")]
TacticSources = Annotated[str | None, typer.Option(help="Changes to the default set, as in -cublas,-cudnn.")]
PluginLibraries = Annotated[
    list[str] | None, typer.Option("--plugin-lib", "--plugin_lib", help="A plugin library. May be repeated.")
]
Register = Annotated[
    list[str] | None,
    typer.Option(help="The C function that registers the plugins. Default: one named like it."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="An input's shape, as in images=1x3x640x640. May be repeated."),
]
Values = Annotated[
    list[str] | None,
    typer.Option(
        "--value", help="An input's values, as in sr=16000, size=image_size or size=8,8:32,32:64,64."
    ),
]
InputSize = Annotated[int | None, typer.Option(min=1, help="The pictures' side. Default: the model's own.")]
NumSamples = Annotated[int, typer.Option(min=1, help="How many to use, spread across the tree.")]
Color = Annotated[str | None, typer.Option(help="rgb, bgr or gray. Default: rgb.")]
Resize = Annotated[str | None, typer.Option(help="stretch, letterbox or crop. Default: stretch.")]
Scale = Annotated[float | None, typer.Option(help="What pixels are divided by. Default: 255.")]
Mean = Annotated[str | None, typer.Option(help="Then subtracted, as in 0.485,0.456,0.406.")]
Std = Annotated[str | None, typer.Option(help="What the result is divided by.")]


def image_of(
    color: str | None, resize: str | None, scale: float | None, mean: str | None, std: str | None
) -> Section:
    return given(color=color, resize=resize, scale=scale, mean=items_of(mean), std=items_of(std))


def values_of(flags: Iterable[str] | None) -> Section:
    values: Section = {}
    for flag in flags or ():
        name, _, text = flag.rpartition("=")
        ends = list(map(items_of, text.split(":")))
        if not name or len(ends) not in (1, 3):
            raise InputError(f"--value {flag!r} cannot be read. Write it like --value sr=16000.")
        ranged = dict(zip(("min", "opt", "max"), ends * (3 // len(ends)), strict=True))
        values[name] = text if text.isidentifier() else ranged
    return values


def only(what: str, *values: Value | None) -> Value | None:
    """The value of a setting that several flags can give. Flags that disagree are refused."""
    distinct = list(dict.fromkeys(value for value in values if value is not None))
    if len(distinct) > 1:
        raise InputError(f"{what} was given twice, as {distinct[0]} and as {distinct[1]}. Give it once.")
    return distinct[0] if distinct else None


def bytes_of(count: float | None, shift: int) -> int | None:
    if count is not None and not math.isfinite(count):
        raise InputError(f"{count} is not a size. Give a number, or leave it out for no limit.")
    return None if count is None else int(count * (1 << shift))


def items_of(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def sizes_by_name(flag: str, example: str, values: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    found = {}
    for value in values or ():
        match = re.fullmatch(r"(.+)[=:]((?:0,)?[1-9]\d*(?:[x,][1-9]\d*)*)", value.strip())
        if not match:
            raise InputError(f"{flag} {value!r} cannot be read. Write it like {flag} {example}.")
        found[match[1]] = tuple(map(int, re.split("[x,]", match[2])))
    return found


def shapes_of(values: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    return sizes_by_name("--shape", "images=1x3x640x640", values)


def extents_of(values: Iterable[str] | None) -> dict[str, tuple[int, int, int]]:
    extents = {}
    for name, sizes in sizes_by_name("--dim", "keypoints=1,512,2048", values).items():
        if len(sizes) not in (1, 3):
            raise InputError(
                f"--dim {name} has {len(sizes)} sizes. Give one, or the least, best and greatest."
            )
        extents[name] = (sizes[0], sizes[len(sizes) // 2], sizes[-1])
    return extents
