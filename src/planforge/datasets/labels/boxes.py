"""Labelled boxes in a form that all formats share, and how their classes map to a model's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from planforge.datasets.sources import some_of
from planforge.runtime.errors import InputError

_NAME_THEM = "list the model's in `classes`, named as the labels name them"


class Box(NamedTuple):
    class_id: int
    x1: float
    y1: float
    x2: float
    y2: float
    crowd: bool = False
    """A region of many objects. Boxes on it count as neither right nor wrong."""
    area: float | None = None
    """The object's own area in pixels, where the labels give one."""


@dataclass(frozen=True)
class BoxLabels:
    path: Path
    boxes: Mapping[str, tuple[Box, ...]]
    """By picture name. A picture that is missing here is not labelled, and cannot be scored."""
    names: Mapping[int, str]
    """By class id. Empty if the labels do not name their classes."""
    normalised: bool
    """True for YOLO: coordinates run from 0 to 1, and ids are a model's class indices. False for COCO."""
    sizes: Mapping[str, tuple[int, int]]
    """The height and width that the labels state for a picture."""
    unused: tuple[str, ...]
    """The label files, or the pictures that the labels name, for which the dataset has no picture."""

    def in_pixels(self, picture: str, size: tuple[int, int]) -> tuple[Box, ...]:
        """The boxes of a picture that has this height and width."""
        height, width = size
        if (stated := self.sizes.get(picture, size)) != size:
            turned = stated == (width, height)
            raise InputError(
                f"{self.path} labels {picture} at {stated[1]} x {stated[0]} pixels, "
                f"but it has {width} x {height}; "
                + ("label it upright, or remove its EXIF rotation" if turned else "use the labelled original")
            )
        if not self.normalised:
            return self.boxes[picture]
        return tuple(
            box._replace(x1=box.x1 * width, y1=box.y1 * height, x2=box.x2 * width, y2=box.y2 * height)
            for box in self.boxes[picture]
        )

    def for_model(self, count: int | None, names: Sequence[str] = ()) -> Self:
        """The same labels with the model's class indices as ids. Names decide, where both sides have them."""
        used = {box.class_id for boxes in self.boxes.values() for box in boxes}
        indices = self._by_name(used, names)
        if indices is None:
            indices = self._by_position(used, count or len(names) or None)
        boxes = {
            picture: tuple(box._replace(class_id=indices[box.class_id]) for box in boxes)
            for picture, boxes in self.boxes.items()
        }
        own = {indices[key]: name for key, name in self.names.items() if key in indices}
        return replace(self, boxes=boxes, names=dict(enumerate(names)) | own)

    def _by_name(self, used: set[int], names: Sequence[str]) -> dict[int, int] | None:
        """None where names cannot decide, but nothing speaks against the order of the ids."""
        theirs = [_plain(name) for name in names]
        ours = {key: _plain(name) for key, name in self.names.items()}
        indices = {key: theirs.index(name) for key, name in ours.items() if theirs.count(name) == 1}
        if indices and used <= indices.keys():
            return indices
        by_position = self._by_position(used, len(names)) if indices else {}
        if any(by_position.get(key) != index for key, index in indices.items()):
            strays = some_of(self.names[key] for key in used - indices.keys())
            raise InputError(
                f"{self.path} has classes that the model lacks ({strays}), and the others in another order; "
                "name them as the model does, or set `classes`"
            )
        return None

    def _by_position(self, used: set[int], count: int | None) -> dict[int, int]:
        ids = sorted(self.names or used)
        if self.normalised:
            if count and max(used, default=0) >= count:
                picture = next(
                    p for p, boxes in self.boxes.items() if any(b.class_id >= count for b in boxes)
                )
                raise InputError(
                    f"{self.path} has classes up to {max(used)} (see {picture}), but the model's run "
                    f"from 0 to {count - 1}; use the labels that it was trained for, numbered from 0"
                )
            if count and self.names and count - max(ids) not in (1, 2):  # RF-DETR has a spare output
                raise InputError(
                    f"{self.path} has {len(ids)} classes, but the model has {count}; {_NAME_THEM}"
                )
            return {key: key for key in ids}
        if count == len(ids) - 1 and ids[0] == 0 and 0 not in used:  # Roboflow adds a parent category
            ids = ids[1:]
        if count in (None, len(ids)):
            return {key: index for index, key in enumerate(ids)}
        if count == ids[-1] + 1:  # DETR has an output for every id, gaps included
            return {key: key for key in ids}
        raise InputError(
            f"{self.path} has {len(ids)} categories with ids from {ids[0]} to {ids[-1]}, but the model has "
            f"{count} classes; {_NAME_THEM}"
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
