"""Ultralytics' data.yaml, which names a dataset's splits and classes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from planforge.datasets.labels.boxes import BoxLabels
from planforge.datasets.labels.yolo import read_boxes
from planforge.datasets.sources import read_source
from planforge.locations import as_cached, beside
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded, read_text

_SPLITS = ("train", "val", "test")
_NOTHING: tuple[object, ...] = ("", "null", "~", None, [])


@dataclass(frozen=True)
class YoloSplit:
    path: Path
    pictures: dict[str, str]
    """Absolute paths by name within the split."""
    label_files: dict[str, str | None]
    """By picture name. None for a picture that has no such file."""
    names: dict[int, str]
    label_folders: tuple[Path, ...]
    """Of the split's folders. A list file has none, since it may pick from a folder that others share."""

    def read_labels(self) -> BoxLabels:
        if not any(self.label_files.values()):
            picture = min(self.pictures.values())
            raise InputError(
                f"{self.path}: none of the {len(self.pictures)} pictures has labels; "
                f"those of {picture} belong in {label_file(picture)}"
            )
        boxes = read_boxes(self.label_files, self.names)
        return BoxLabels(self.path, boxes, self.names, normalised=True, sizes={})


def read_data_yaml(path: Path, split: str = "val") -> YoloSplit:
    """Find a split's pictures and label files. None of them is opened."""
    content = _content(path)
    files: set[str] = set()
    folders = []
    for places in _split_places(path, content, split):
        source = read_source(_located(path, places))
        if lacking := [file for file in source.files.values() if source.listed and not Path(file).is_file()]:
            raise InputError(
                f"{source.path} lists {lacking[0]}, which does not exist; correct or remove that line"
            )
        files.update(source.files.values())
        if source.path.is_dir():
            folders.append(Path(label_file(f"{source.path}/any.jpg")).parent)
    start = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    pictures = {file[start:]: file for file in sorted(files)}
    labels = {name: label_file(file) for name, file in pictures.items()}
    existing = {name: file if Path(file).is_file() else None for name, file in labels.items()}
    return YoloSplit(path, pictures, existing, _names(path, content), tuple(folders))


def split_places(path: Path, split: str) -> list[list[Path]]:
    """For each folder or list of a split, where it may lie: absolute, or relative to the file's folder."""
    return _split_places(path, _content(path), split)


def _content(path: Path) -> dict[str, Any]:
    try:  # The base loader leaves values as text, so a class may be called `no` or `010`.
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: this is not YAML "
            f"({getattr(error, 'problem', 'unreadable')}); check its indentation, quotes and brackets"
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not an Ultralytics dataset; it needs the keys `val` and `names`")
    if "kpt_shape" in content:
        raise InputError(f"{path} is a dataset of keypoints (`kpt_shape`); use one of boxes or polygons")
    return content


def _split_places(path: Path, content: dict[str, Any], split: str) -> list[list[Path]]:
    entries = content.get(split)
    if entries in _NOTHING:
        present = ", ".join(name for name in _SPLITS if content.get(name) not in _NOTHING) or "none"
        raise InputError(f"{path} has no split `{split}` (it has {present}); add it, or set `split`")
    entries = entries if isinstance(entries, list) else [entries]
    return [_places(path, content.get("path"), entry) for entry in entries]


def _places(path: Path, root: Any, entry: Any) -> list[Path]:
    """Where a split may lie, the likeliest first.

    A `path` often starts from Ultralytics' own folder of datasets, or from another machine's root, so the
    file's own folder is tried as well. Roboflow writes `../valid/images` for what lies beside the file.
    """
    root = "" if root in _NOTHING else root
    if not isinstance(entry, str) or not isinstance(root, str):
        raise InputError(
            f"{path}: `path` must be a folder, and a split a folder, a list file or a list of those"
        )
    entry, bases = entry.replace("\\", "/"), (expanded(root.replace("\\", "/")), Path())
    return [base / expanded(tail) for base in bases for tail in (entry, entry.removeprefix("../"))]


def _located(path: Path, places: list[Path]) -> Path:
    """The first that exists. A downloaded file names nothing of this machine's."""
    if cached := as_cached(path):
        names = [beside(cached.url.name, place) for place in places]
        if not (inside := [cached.top / name for name in names if name is not None]):
            raise InputError(
                f"{path} names {places[-1]}, which is not on its host or in its bucket; "
                "give the split's path relative to that file"
            )
        places = inside
    else:
        places = [path.absolute().parent / place for place in places]
    for place in places:
        if place.exists():
            return place
    raise InputError(f"{path} names {places[0]}, which does not exist; correct `path` or the split")


def label_file(picture: str) -> str:
    """The last folder called `images` becomes `labels`. Without one, labels lie beside the pictures."""
    return "/labels/".join(picture.rsplit("/images/", 1)).rpartition(".")[0] + ".txt"


def _names(path: Path, content: dict[str, Any]) -> dict[int, str]:
    names, count = content.get("names") or [], content.get("nc")
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(v, str) for k, v in names.items()):
        raise InputError(f"{path}: `names` must be a list such as [cat, dog], or lines such as `0: cat`")
    if names and count not in (*_NOTHING, str(len(names))):
        raise InputError(f"{path}: `nc` is {count}, but `names` has {len(names)}; correct or remove `nc`")
    return {int(key): name for key, name in names.items()}
