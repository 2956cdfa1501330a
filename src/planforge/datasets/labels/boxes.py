"""Labelled boxes in a form that all formats share, and how their classes map to a model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from planforge.datasets.labels.classes import are_names, indices_by_name, why_not_by_order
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

    def for_model(self, count: int | None, names: Sequence[str] = (), is_detr: bool = False) -> Self:
        """The same labels with the model's class indices as ids. Names decide, where both sides have them.

        `is_detr`: the model is of a family that is trained on the category ids as they are.
        """
        used = {box.class_id for boxes in self.boxes.values() for box in boxes}
        indices = indices_by_name(self.names, names)
        if not (indices and used <= indices.keys()):
            # With no name in common, that is the cause to give, whatever the numbers of classes.
            by_order = self._by_position(used, len(names), is_detr) if indices else {}
            if why := why_not_by_order(self.names, names, used, by_order):
                raise InputError(f"{self.path} {why}")
            indices = self._by_position(used, count or len(names) or None, is_detr)
        boxes = {
            picture: tuple(box._replace(class_id=indices[box.class_id]) for box in boxes)
            for picture, boxes in self.boxes.items()
        }
        own = {indices[key]: name for key, name in self.names.items() if key in indices}
        models = dict(enumerate(names))
        return replace(self, boxes=boxes, names=own | models if are_names(names) else models | own)

    def _by_position(self, used: set[int], count: int | None, is_detr: bool) -> dict[int, int]:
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
        has_gaps = ids[-1] - ids[0] >= len(ids)
        if count == ids[-1] + 1 and (is_detr or has_gaps):  # an output for every id, used or not
            return {key: key for key in ids}
        raise InputError(
            f"{self.path} has {len(ids)} categories with ids from {ids[0]} to {ids[-1]}, but the model has "
            f"{count} classes; {_NAME_THEM}"
        )
