"""Counting how often the candidate picks the reference's class, and how often each picks the label."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from planforge.accuracy.verdict import TaskMetric
from planforge.datasets.batches import Label
from planforge.runtime.samples import Feed


@dataclass
class Agreement:
    total: int = 0
    misses: int = 0
    clear_misses: int = 0
    """Those that were not near-ties in the reference."""

    def add_equal(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        misses = int(np.count_nonzero(reference != candidate))
        self._add(reference.size, misses, misses)

    def add_scores(self, reference: np.ndarray, candidate: np.ndarray, axis: int, tie: float) -> None:
        """A lead of less than `tie` times the spread of its row is a near-tie."""
        picked = np.take_along_axis(reference, candidate.argmax(axis, keepdims=True), axis)
        lead = reference.max(axis, keepdims=True) - picked
        clear = lead > tie * reference.std(axis, keepdims=True)
        self._add(lead.size, int(np.count_nonzero(lead)), int(np.count_nonzero(clear)))

    def _add(self, total: int, misses: int, clear_misses: int) -> None:
        self.total += total
        self.misses += misses
        self.clear_misses += clear_misses

    @property
    def share(self) -> float | None:
        return (self.total - self.misses) / self.total if self.total else None


@dataclass
class TaskAccuracy:
    total: int = 0
    reference: int = 0
    candidate: int = 0
    changed: int = 0
    """Rows that one got right and the other wrong."""
    classes: int | None = None
    greatest_label: int = 0
    offsets: Counter[int] = field(default_factory=Counter)
    """How often the label was so far above the reference's pick."""

    def add(self, reference: Feed, candidate: Feed, label: Label) -> None:
        """Judge the first output with a score per class, or else the first with a class per row."""
        names = [name for name, array in reference.items() if _is_scores(array)]
        names += [name for name, array in reference.items() if _is_class(array)]
        if label is None or not names or np.shape(candidate.get(names[0], ())) != reference[names[0]].shape:
            return
        if _is_scores(scores := reference[names[0]]):
            self.classes = scores[0].size
        labels = label if isinstance(label, tuple) else (label,)
        picks = (_picks(side[names[0]]) for side in (reference, candidate))
        for wanted, ours, theirs in zip(labels, *picks, strict=False):
            if wanted is not None:
                self.total += 1
                self.greatest_label = max(self.greatest_label, wanted)
                self.offsets[wanted - ours] += 1
                self.reference += int(ours == wanted)
                self.candidate += int(theirs == wanted)
                self.changed += int((ours == wanted) != (theirs == wanted))

    @property
    def problem(self) -> str | None:
        if self.classes and self.greatest_label >= self.classes:
            return (
                f"the labels go up to {self.greatest_label}, but the model's classes are 0 to "
                f"{self.classes - 1}"
            )
        for offset, side in ((1, "above"), (-1, "below")):
            if self.offsets[offset] > max(self.total / 2, 2 * self.reference, 2):
                return (
                    f"most labels are one {side} the FP32 model's answer, so they count from another number"
                )
        return None

    @property
    def metric(self) -> TaskMetric | None:
        if not self.total or self.problem:
            return None
        return TaskMetric("top-1", self.reference / self.total, self.candidate / self.total, self.total)


def _is_scores(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or array.ndim < 2:
        return False
    return sum(size != 1 for size in array.shape[1:]) == 1 and array.size > 0


def _is_class(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.ndim > 0 and array.size == len(array)


def _picks(array: np.ndarray) -> list[int]:
    picks = array.reshape(len(array), -1).argmax(axis=1) if array.dtype.kind == "f" else array.ravel()
    return list(picks.tolist())
