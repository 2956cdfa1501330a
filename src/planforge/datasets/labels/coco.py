"""COCO's JSON format for boxes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from planforge.datasets.labels.boxes import Box, BoxLabels
from planforge.datasets.sources import some_of
from planforge.runtime.errors import InputError
from planforge.runtime.files import read_text

Item = TypeVar("Item")
Entry = dict[str, Any]

_SECTIONS = ("images", "annotations", "categories")
_SLACK = 0.05  # of a picture's side


def read_coco(path: Path, pictures: Iterable[str]) -> BoxLabels:
    """The labels of `pictures`, which are paths within their dataset."""
    content = _content(path)

    def section(name: str, read: Callable[[Entry], Item]) -> list[Item]:
        return [_entry(read, entry, f"{path}, {name}[{at}]") for at, entry in enumerate(content[name])]

    names = _by_id(section("categories", _category), f"{path}, categories")
    images = _by_id(section("images", _image), f"{path}, images")
    boxes = defaultdict(list)
    for image, box in section("annotations", lambda entry: _annotation(entry, images, names)):
        boxes[image].append(box)
    _require_xywh_in_pixels(path, [(box, images[key][1]) for key, own in boxes.items() for box in own])
    files = {key: file for key, (file, _) in images.items()}
    found = _paired(path, files, list(pictures))
    return BoxLabels(
        path,
        {picture: tuple(boxes[key]) for picture, key in found.items()},
        dict(sorted(names.items())),
        normalised=False,
        sizes={picture: size for picture, key in found.items() if (size := images[key][1])},
    )


def _content(path: Path) -> Entry:
    try:
        content = json.loads(read_text(path), object_hook=_without_masks)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}); "
            "export the labels again as COCO JSON"
        ) from None
    except RecursionError:
        content = None
    for name in _SECTIONS:
        if not isinstance(content, dict) or not isinstance(content.get(name), list) or not content[name]:
            raise InputError(
                f"{path} lists no `{name}`; COCO labels have {', '.join(_SECTIONS)}, "
                "as in instances_val2017.json"
            )
    return dict(content)


def _without_masks(entry: Entry) -> Entry:
    """Polygons would take most of the memory."""
    entry.pop("segmentation", None)
    return entry


def _entry(read: Callable[[Entry], Item], entry: Any, place: str) -> Item:
    try:
        if not isinstance(entry, dict):
            raise ValueError(f"{entry!r:.60} is not an object")
        return read(entry)
    except KeyError as error:
        raise InputError(f"{place} has no `{error.args[0]}`; add it, or remove the entry") from None
    except ValueError as error:
        raise InputError(f"{place}: {error}; correct or remove the entry") from None


def _by_id(entries: list[tuple[Any, Item]], place: str) -> dict[Any, Item]:
    found: dict[Any, Item] = {}
    for at, (key, value) in enumerate(entries):
        if found.setdefault(key, value) != value:
            raise InputError(f"{place}[{at}]: the id {key} is already taken; give each entry its own")
    return found


def _number(value: Any, key: str) -> float:
    """Some exporters write numbers in quotes."""
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"`{key}` has {value!r:.60} where a number belongs")


def _whole(entry: Entry, key: str) -> int:
    number = _number(entry[key], key)
    if number < 0 or not number.is_integer():
        raise ValueError(f"`{key}` is {entry[key]}, not a whole number from 0")
    return int(number)


def _image_id(value: Any) -> str:
    return str(value).removesuffix(".0")


def _category(entry: Entry) -> tuple[int, str]:
    return _whole(entry, "id"), str(entry["name"] or entry["id"]).strip()


def _image(entry: Entry) -> tuple[str, tuple[str, tuple[int, int] | None]]:
    stated = entry.get("height") and entry.get("width")
    size = (_whole(entry, "height"), _whole(entry, "width")) if stated else None
    return _image_id(entry["id"]), (str(entry["file_name"]).replace("\\", "/"), size)


def _annotation(entry: Entry, images: dict[str, Any], names: dict[int, str]) -> tuple[str, Box]:
    image, category, bbox = _image_id(entry["image_id"]), _whole(entry, "category_id"), entry["bbox"]
    if image not in images:
        raise ValueError(f"`images` has no id {image}")
    if category not in names:
        raise ValueError(f"`categories` has no id {category}")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"`bbox` is {bbox!r:.60}, not [x, y, width, height]")
    x, y, width, height = (_number(value, "bbox") for value in bbox)
    if width < 0 or height < 0:
        raise ValueError(f"`bbox` {bbox} has a negative width or height")
    if (size := images[image][1]) and (x > size[1] or y > size[0]):
        raise ValueError(f"`bbox` {bbox} lies outside its picture of {size[1]} x {size[0]} pixels")
    crowd = bool(_number(entry.get("iscrowd") or 0, "iscrowd"))
    area = None if entry.get("area") is None else _number(entry["area"], "area")
    return image, Box(category, x, y, x + width, y + height, crowd, area)


def _require_xywh_in_pixels(path: Path, boxes: list[tuple[Box, tuple[int, int] | None]]) -> None:
    """Only all boxes together can tell. Each comes with its picture's height and width, if stated."""
    remedy = "COCO's `bbox` is [x, y, width, height] in pixels"
    if all(max(box.x1, box.y1, box.x2 - box.x1, box.y2 - box.y1) <= 1 + _SLACK for box, _ in boxes):
        raise InputError(
            f"{path}: every `bbox` runs from 0 to 1, but {remedy}; multiply by the picture's width and height"
        )
    sides = [
        [(box.x1, box.x2 - box.x1, size[1]), (box.y1, box.y2 - box.y1, size[0])]
        for box, size in boxes
        if size
    ]
    fit_as_corners = all(
        start <= extent <= (1 + _SLACK) * most for two in sides for start, extent, most in two
    )
    outside = sum(any(start + extent > (1 + _SLACK) * most for start, extent, most in two) for two in sides)
    if fit_as_corners and outside > len(sides) / 4:
        raise InputError(
            f"{path}: {outside} of {len(sides)} boxes reach beyond their pictures, and all would fit as "
            f"[x1, y1, x2, y2], but {remedy}; subtract x1 from x2, and y1 from y2"
        )


def _paired(path: Path, files: dict[str, str], pictures: list[str]) -> dict[str, str]:
    """Each picture's id. Either path may have leading folders that the other lacks."""
    by_name = defaultdict(list)
    for key, file in files.items():
        by_name[file.rpartition("/")[2]].append(key)
    found: dict[str, str] = {}
    owners: dict[str, str] = {}
    exact = set(pictures).intersection(files.values())
    for picture in pictures:
        keys = by_name[picture.rpartition("/")[2]]
        if picture in exact:
            keys = [key for key in keys if files[key] == picture]
        else:
            keys = [key for key in keys if files[key] not in exact and _same_end(files[key], picture)]
        if len(keys) > 1:
            raise InputError(
                f"{path}: the images with ids {some_of(keys)} all fit {picture}; keep one of them"
            )
        if keys:
            found[picture] = keys[0]
            if (other := owners.setdefault(keys[0], picture)) != picture:
                raise InputError(
                    f"{path}: {files[keys[0]]} fits both {other} and {picture}; "
                    "name only the folder that these labels are for"
                )
    if not found:
        raise InputError(
            f"{path} labels none of the pictures: it names {some_of(files.values())}, and the dataset has "
            f"{some_of(pictures)}. Use the labels of this split"
        )
    return found


def _same_end(first: str, second: str) -> bool:
    return all(a == b for a, b in zip(first.split("/")[::-1], second.split("/")[::-1], strict=False))
