"""A draft as the text of a project file. Users' text stays text, in values and in comments."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

import jinja2
import yaml

from planforge.datasets.settings import DatasetSettings, ImageSettings
from planforge.project import guesses
from planforge.runtime.decoding.heads import HEADS
from planforge.runtime.device import host
from planforge.scaffold.draft import ProjectDraft, plain
from planforge.scaffold.metadata import METADATA
from planforge.scaffold.preprocessing import ASPECTS
from planforge.tasks.table import TASKS

_YAML_WORDS = {"null", "true", "false", "yes", "no", "on", "off"}
_LINE = 100


def render(draft: ProjectDraft, written: Callable[[Path], str]) -> str:
    """`written` gives a path as the file is to have it."""
    model, classes = draft.model, draft.task.classes
    stated = model.exported.task
    is_jetson = host.l4t_release() is not None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("planforge.scaffold", "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "text": _as_yaml,
        "comment": _as_comment,
        "name_lines": _name_lines,
        "image": _image,
        "dataset": lambda settings: _dataset(settings, written),
    }
    return environment.get_template("planforge.yaml.jinja").render(
        draft=draft,
        task=draft.task,
        splits=draft.splits,
        names_in_onnx=classes and classes.source == METADATA,
        heads=HEADS,
        may_detect=model.picture and (not stated or stated.value == "detect"),
        metric=TASKS[draft.task.name].title if draft.task.name else None,
        name=guesses.name_for(model.onnx),
        onnx=written(model.onnx),
        runtime="tensorrt" if find_spec("tensorrt") or is_jetson else "rtx",
        python=is_jetson and not find_spec("tensorrt") and "/usr/bin/python3",
        size=model.size,
        extents={name: list(sizes) for name, sizes in model.extents.items()},
        takes_tokens=guesses.takes_tokens(model.signature),
        custom_ops=", ".join(op.name for op in model.signature.custom_ops),
    )


def _image(image: ImageSettings) -> str:
    keys = [
        key for keys in ASPECTS.values() for key in keys if key != "crop_fraction" or image.resize == "crop"
    ]
    return "{" + ", ".join(f"{key}: {plain(getattr(image, key))}" for key in keys) + "}"


def _dataset(settings: DatasetSettings, written: Callable[[Path], str]) -> str:
    paths = {key: value for key, value in settings if isinstance(value, Path)}
    values = {key: _as_yaml(written(path)) for key, path in paths.items()} | {
        "split": settings.data_yaml and settings.split,
        "share": settings.share and plain(settings.share),
        "samples": str(settings.samples),
    }
    return "{" + ", ".join(f"{key}: {value}" for key, value in values.items() if value) + "}"


def _name_lines(names: Iterable[str]) -> Iterator[str]:
    line = ""
    for name in map(_as_yaml, names):
        if line and len(line) + len(name) > _LINE:
            yield line.rstrip()
            line = ""
        line += f"{name}, "
    yield line.rstrip()


def _as_yaml(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", text) and text.lower() not in _YAML_WORDS:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")


def _as_comment(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
