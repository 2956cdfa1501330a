"""What `Predictor` gives for a frame."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Sequence

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

UNSEEN = -1
"""In a mask, the pixels that `resize: crop` cut away."""


@dataclass(frozen=True, eq=False)
class DetectResult:
    """The objects in a frame, best first."""

    boxes: NDArray[np.float32]
    """[n, 4]: x1, y1, x2, y2 in the frame's pixels."""
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]
    class_names: Sequence[str] = field(repr=False)
    """All of the model's, by index."""

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """Of each box's class."""
        return [_name(self.class_names, index) for index in self.classes.tolist()]


@dataclass(frozen=True, eq=False)
class ClassifyResult:
    index: int
    """The likeliest class."""
    probabilities: NDArray[np.float32] | None = field(repr=False)
    """Of each class. None if the model gives only an index."""
    class_names: Sequence[str] = field(repr=False)

    @property
    def name(self) -> str:
        return _name(self.class_names, self.index)

    @property
    def score(self) -> float:
        return 1.0 if self.probabilities is None else float(self.probabilities[self.index])

    def top(self, count: int = 5) -> list[tuple[str, float]]:
        """The names and probabilities of the likeliest classes."""
        if self.probabilities is None:
            return [(self.name, self.score)][:count]
        best = np.argsort(-self.probabilities, kind="stable")[:count].tolist()
        return [(_name(self.class_names, index), float(self.probabilities[index])) for index in best]


@dataclass(frozen=True, eq=False)
class SegmentResult:
    mask: NDArray[np.int32]
    """[height, width] of the frame: each pixel's class, or -1 where `resize: crop` cut it away."""
    class_names: Sequence[str] = field(repr=False)

    @property
    def shares(self) -> dict[str, float]:
        """The part of the frame that each class covers, for those that occur."""
        counts = np.bincount(self.mask[self.mask >= 0]).tolist()
        return {
            _name(self.class_names, at): count / self.mask.size for at, count in enumerate(counts) if count
        }


def _name(names: Sequence[str], index: int) -> str:
    return names[index] if 0 <= index < len(names) else f"class {index}"
