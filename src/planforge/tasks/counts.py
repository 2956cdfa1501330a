"""Metrics that follow from counts per class, summed over the samples: accuracy, mIoU and F1."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from planforge.tasks.evaluator import Evaluator, bootstrap
from planforge.tasks.metric import Against, ClassScore, TaskMetric


@dataclass(frozen=True, eq=False)
class Counts:
    """One sample's. The counts are [2, 3, classes]: the reference, then the candidate.

    The three rows count what is right, what was predicted and what is true.
    """

    on_labels: np.ndarray | None
    expected: np.ndarray
    """Their expected values, if the reference's probabilities are true."""
    moved: np.ndarray
    """[classes]: the sum of the squared changes in each one's probability."""


class CountingEvaluator(Evaluator[Counts]):
    @abstractmethod
    def by_class(self, right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        """The metric of each class. Classes are the last axis, and division by zero may give NaN."""

    def overall(self, right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        """By default all classes are pooled, which is the micro average."""
        return self.by_class(right.sum(axis=-1), predicted.sum(axis=-1), true.sum(axis=-1))

    def measured(self, records: Sequence[Counts], explain: bool) -> TaskMetric | None:
        counts = [each.on_labels for each in records if each.on_labels is not None]
        return self._metric(np.array(counts), "labels", explain) if counts else None

    def estimated(self, records: Sequence[Counts], explain: bool) -> TaskMetric | None:
        counts = [each.expected for each in records]
        return self._metric(np.array(counts), "reference", explain) if counts else None

    def distortion(self, records: Sequence[Counts]) -> float:
        """The drop, if each squared change in probability were a mistake."""
        true = np.sum([each.expected[0, 2] for each in records], axis=0, dtype=float)
        moved = np.sum([each.moved for each in records], axis=0, dtype=float)
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(np.nan_to_num(1 - self.overall(true, true + moved, true)))

    @np.errstate(invalid="ignore", divide="ignore")
    def _metric(self, counts: np.ndarray, against: Against, explain: bool) -> TaskMetric | None:
        totals = counts.sum(axis=0, dtype=float)
        if not totals[0, 2].any():
            return None
        reference, candidate = (float(self.overall(*side)) for side in totals)
        metric = TaskMetric(self.task.title, reference, candidate, len(counts), against)
        if not explain:
            return metric

        def drops(weights: np.ndarray) -> np.ndarray:
            before, after = np.moveaxis(np.tensordot(weights.T.astype(float), counts, 1), 0, 2)
            return np.asarray(self.overall(*before) - self.overall(*after))

        (before, after), support = (self.by_class(*side) for side in totals), totals[0, 2]
        by_class = tuple(
            ClassScore(self.class_name(at), float(before[at]), float(after[at]), int(support[at]))
            for at in np.flatnonzero(support).tolist()
            if against == "labels"
        )
        return replace(metric, interval=bootstrap(len(counts), drops), by_class=by_class)
