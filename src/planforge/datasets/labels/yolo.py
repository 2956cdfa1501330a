"""YOLO's format: a text file for each picture, with a box or a polygon on each line."""

import math
from collections.abc import Mapping
from pathlib import Path

from planforge.datasets.labels.boxes import Box, BoxLabels
from planforge.runtime.errors import InputError
from planforge.runtime.files import read_text

_OVERHANG = 0.01  # Ultralytics allows as much
_EXPECTED = "write `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`, separated by spaces"


def read_yolo(folder: Path, files: Mapping[str, str | None], names_file: Path | None) -> BoxLabels:
    """`files` has each picture's label file in `folder`, if any."""
    lines = read_text(names_file).strip().splitlines() if names_file else []
    names = dict(enumerate(map(str.strip, lines)))
    return BoxLabels(folder, read_boxes(files, names), names, normalised=True, sizes={})


def read_boxes(files: Mapping[str, str | None], names: Mapping[int, str]) -> dict[str, tuple[Box, ...]]:
    """Each picture's boxes. One without a label file has no objects."""
    return {picture: _read_file(file, names) if file else () for picture, file in files.items()}


def _read_file(file: str, names: Mapping[int, str]) -> tuple[Box, ...]:
    boxes = []
    for at, line in enumerate(read_text(file).splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                boxes.append(_box(words, names))
            except ValueError as error:
                raise InputError(f"{file}, line {at}: {error}") from None
    return tuple(dict.fromkeys(boxes))  # a repeated line is one object, as in Ultralytics


def _box(words: list[str], names: Mapping[int, str]) -> Box:
    label, *values = map(_number, words)
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        hint = "remove the confidence, if these are predictions" if len(values) == 5 else _EXPECTED
        raise ValueError(f"{len(words)} numbers are neither a box nor a polygon; {hint}")
    if label < 0 or not label.is_integer():
        raise ValueError(f"the class is {words[0]}; start the line with a whole number from 0")
    if names and int(label) not in names:
        raise ValueError(
            f"class {label:g} is not among the {len(names)} names; number them from 0, or add it"
        )
    if strays := [value for value in values if not -_OVERHANG <= value <= 1 + _OVERHANG]:
        raise ValueError(f"{strays[0]:g} is not from 0 to 1; divide pixels by the picture's width and height")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return Box(int(label), min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values
    return Box(int(label), x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _number(word: str) -> float:
    try:
        if math.isfinite(number := float(word)):
            return number
    except ValueError:
        pass
    raise ValueError(f"{word!r:.60} is not a number; {_EXPECTED}, with decimal points")
