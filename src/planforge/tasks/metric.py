"""A task's metric for the FP32 model and a candidate, as a verdict stores it."""

from dataclasses import dataclass
from typing import Literal

Against = Literal["labels", "reference"]
"""`reference` marks an estimate, made from the FP32 model's own scores for want of labels."""


@dataclass(frozen=True)
class ClassScore:
    name: str
    reference: float
    candidate: float
    support: int
    """How many labelled samples, objects, pixels or entities the class has."""


@dataclass(frozen=True)
class NamedBox:
    name: str
    score: float
    corners: tuple[float, float, float, float]
    """x1, y1, x2, y2 in the photo's pixels."""


@dataclass(frozen=True)
class WorstPhoto:
    """A photo on which the candidate makes more mistakes than the FP32 model, above `task.confidence`."""

    sample: str
    size: tuple[int, int]
    """Height and width."""
    missed: int
    false: int
    reference: tuple[NamedBox, ...]
    candidate: tuple[NamedBox, ...]


@dataclass(frozen=True)
class TaskMetric:
    """Over a whole dataset, from 0 to 1. Of an estimate, only the drop means much."""

    name: str
    """The task's `title`."""
    reference: float
    candidate: float
    samples: int
    against: Against = "labels"
    interval: tuple[float, float] | None = None
    """The drop's 95% interval, by a paired bootstrap over the samples."""
    by_class: tuple[ClassScore, ...] = ()
    """Only on labels."""
    worst: tuple[WorstPhoto, ...] = ()

    @property
    def drop(self) -> float:
        return round(self.reference - self.candidate, 9)


@dataclass(frozen=True)
class LostBoxes:
    """How many of the FP32 model's confident boxes the candidate lacks."""

    lost: int
    confident: int

    @property
    def share(self) -> float | None:
        """None if the reference has no confident box, so that nothing was checked."""
        return self.lost / self.confident if self.confident else None


def points(share: float) -> str:
    """A metric or its drop as people quote it: 0.302 is 30.2. Small figures get a second decimal."""
    return f"{round(100 * share, 2) + 0:.{1 if abs(share) >= 0.05 else 2}f}"
