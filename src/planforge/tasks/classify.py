"""Classification: a sample's label is a class index, and the metric is top-1 accuracy."""

import math
from collections import Counter

import numpy as np

from planforge.datasets.listing import FeedSamples
from planforge.runtime.samples import Feed
from planforge.tasks.table import Evaluation, Evaluator, TaskMetric


class Top1Accuracy(Evaluator):
    def __init__(self) -> None:
        self._classes: int | None = None
        self._rows: list[tuple[int, int, int]] = []
        """The label, the reference's class and the candidate's."""

    def add(self, reference: Feed, candidate: Feed, samples: FeedSamples) -> None:
        """Reads the first output with a score per class, or else the first with a class per row."""
        names = [name for name, array in reference.items() if _is_scores(array)]
        names += [name for name, array in reference.items() if _is_class(array)]
        if not names or np.shape(candidate.get(names[0], ())) != reference[names[0]].shape:
            return
        picks = (_picks(side[names[0]]) for side in (reference, candidate))
        for sample, expected, found in zip(samples, *picks, strict=False):
            if sample and sample.class_index is not None:
                self._rows.append((sample.class_index, expected, found))
                if _is_scores(scores := reference[names[0]]):
                    self._classes = scores[0].size

    def result(self) -> Evaluation:
        if not self._rows:
            return Evaluation()
        labels, reference, candidate = np.array(self._rows).T
        if problem := self._label_problem(labels, reference):
            return Evaluation(label_problem=problem)
        before, after = reference == labels, candidate == labels
        # McNemar's test: rows that change between right and wrong at random cancel out but for this many.
        chance = math.floor(2 * math.sqrt(np.count_nonzero(before != after)))
        metric = TaskMetric("top-1", float(before.mean()), float(after.mean()), len(labels))
        return Evaluation(metric, chance / len(labels))

    def _label_problem(self, labels: np.ndarray, reference: np.ndarray) -> str | None:
        if self._classes and labels.max() >= self._classes:
            return f"the labels go up to {labels.max()}, but the model's classes are 0 to {self._classes - 1}"
        offsets = Counter((labels - reference).tolist())
        for offset, side in ((1, "above"), (-1, "below")):
            if offsets[offset] > max(len(labels) / 2, 2 * offsets[0], 2):
                return (
                    f"most labels are one {side} the FP32 model's answer, so they count from another number"
                )
        return None


def _is_scores(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or array.ndim < 2:
        return False
    return sum(size != 1 for size in array.shape[1:]) == 1 and array.size > 0


def _is_class(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.ndim > 0 and array.size == len(array)


def _picks(array: np.ndarray) -> list[int]:
    picks = array.reshape(len(array), -1).argmax(axis=1) if array.dtype.kind == "f" else array.ravel()
    return list(picks.tolist())
