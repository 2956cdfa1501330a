"""Laying out a photo's two sets of boxes: which of them differ, and where their labels fit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from planforge.reports.text import elided, one_line
from planforge.tasks.metric import NamedBox, WorstPhoto

Corners = tuple[float, ...]

_SAME_OBJECT_IOU = 0.5
_LETTER_WIDTH, _LINE_HEIGHT = 9, 16  # about, in report.css's font
_LONGEST_NAME = 24


@dataclass(frozen=True)
class DrawnBox:
    """In the drawing's pixels."""

    box: NamedBox
    corners: Corners
    alone: bool
    """The other side has no box of this class here."""
    label: str
    label_at: tuple[float, float]
    """The left end of its baseline."""
    crowded: bool
    """Its label would cover another, so it shows only when the box is pointed at."""


def overlays(photo: WorstPhoto, scale: float) -> tuple[list[DrawnBox], list[DrawnBox]]:
    """The FP32 model's boxes and the engine's. Those that differ come first, then by score."""
    pairs, (height, width) = _pairs(photo.reference, photo.candidate), photo.size
    return (
        _laid_out(photo.reference, pairs.keys(), scale, (scale * width, scale * height)),
        _laid_out(photo.candidate, pairs.values(), scale, (scale * width, scale * height)),
    )


def _laid_out(
    boxes: Sequence[NamedBox], paired: Collection[int], scale: float, room: tuple[float, float]
) -> list[DrawnBox]:
    drawn, taken = [], list[Corners]()
    for at, box in sorted(enumerate(boxes), key=lambda item: (item[0] in paired, -item[1].score)):
        x1, y1, _, y2 = corners = tuple(round(scale * corner, 1) for corner in box.corners)
        label = f"{elided(one_line(box.name), _LONGEST_NAME)}: {box.score:.2f}"
        left = max(min(x1, room[0] - _LETTER_WIDTH * len(label)), 0)
        # Above the box, inside it, or below it.
        tops = [min(max(top, 0), room[1] - _LINE_HEIGHT) for top in (y1 - _LINE_HEIGHT, y1, y2)]
        places = [(left, top, left + _LETTER_WIDTH * len(label), top + _LINE_HEIGHT) for top in tops]
        free = [place for place in places if not any(_shared(place, other) for other in taken)]
        taken += free[:1]
        baseline = round(left + 1, 1), round((free or places)[0][3] - 4, 1)
        drawn.append(DrawnBox(box, corners, at not in paired, label, baseline, crowded=not free))
    return drawn


def _pairs(reference: Sequence[NamedBox], candidate: Sequence[NamedBox]) -> dict[int, int]:
    """Which of the candidate's boxes is each of the reference's, by index. The best overlaps pair first."""
    overlaps = [
        (_iou(first.corners, second.corners), at, other)
        for at, first in enumerate(reference)
        for other, second in enumerate(candidate)
        if first.name == second.name
    ]
    pairs: dict[int, int] = {}
    for overlap, at, other in sorted(overlaps, reverse=True):
        if overlap >= _SAME_OBJECT_IOU and at not in pairs and other not in pairs.values():
            pairs[at] = other
    return pairs


def _iou(first: Corners, second: Corners) -> float:
    shared = _shared(first, second)
    return shared / (_area(first) + _area(second) - shared) if shared else float(first == second)


def _shared(first: Corners, second: Corners) -> float:
    return _area((*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])))


def _area(corners: Corners) -> float:
    return max(corners[2] - corners[0], 0) * max(corners[3] - corners[1], 0)
