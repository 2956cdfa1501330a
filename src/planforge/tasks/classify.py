"""Classification: a sample's label is a class index, and the metric is top-1 accuracy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from planforge.datasets.listing import Sample
from planforge.runtime.decoding.scores import are_probabilities, class_output, probabilities
from planforge.runtime.errors import InputError
from planforge.tasks.evaluator import Comparison, Evaluator, bootstrap
from planforge.tasks.metric import Against, ClassScore, TaskMetric
from planforge.tasks.predictions import Prediction


@dataclass(frozen=True)
class Picks:
    """Pairs hold the reference's figure, then the candidate's."""

    label: int | None
    picks: tuple[int, int]
    odds: tuple[float, float]
    """The reference's probability of each pick."""
    distortion: float
    classes: int | None


class Classification(Evaluator[Picks]):
    def read(self, comparison: Comparison) -> list[Picks]:
        name = class_output(comparison.reference)
        self.outputs = () if name is None else (name,)
        if name is None or np.shape(comparison.candidate[name]) != comparison.reference[name].shape:
            return []
        sides = (comparison.reference[name], comparison.candidate[name])
        rows = zip(comparison.samples, *(side.reshape(len(side), -1) for side in sides), strict=False)
        return [self._picks(sample.class_index, *pair) for sample, *pair in rows if sample]

    def label_of(self, sample: Sample) -> int | None:
        return sample.class_index

    def measured(self, records: Sequence[Picks], explain: bool) -> TaskMetric | None:
        labelled = [each for each in records if each.label is not None]
        if not labelled or self.label_problem(records):
            return None
        labels = np.array([each.label for each in labelled])
        right = np.array([each.picks for each in labelled]) == labels[:, None]
        by_class = []
        for label, count in sorted(Counter(labels.tolist()).items()) if explain else ():
            before, after = right[labels == label].mean(axis=0).tolist()
            by_class.append(ClassScore(self.class_name(label), before, after, count))
        return replace(self._metric(right.astype(float), "labels", explain), by_class=tuple(by_class))

    def estimated(self, records: Sequence[Picks], explain: bool) -> TaskMetric | None:
        return (
            self._metric(np.array([each.odds for each in records]), "reference", explain) if records else None
        )

    def distortion(self, records: Sequence[Picks]) -> float:
        return float(np.mean([each.distortion for each in records]))

    def predictions(self, record: Picks) -> list[Prediction]:
        return [Prediction(self.class_name(record.picks[1]))]

    def label_problem(self, records: Sequence[Picks]) -> str | None:
        rows = [(each.label, each.picks[0]) for each in records if each.label is not None]
        if rows and (classes := records[0].classes) and (last := max(rows)[0]) >= classes:
            return f"the labels go up to {last}, but the model's classes are 0 to {classes - 1}"
        offsets = Counter(label - pick for label, pick in rows)
        for offset, side in ((1, "above"), (-1, "below")):
            if offsets[offset] > max(len(rows) / 2, 2 * offsets[0], 2):
                return (
                    f"most labels are one {side} the FP32 model's answer, so they count from another number"
                )
        return None

    def _picks(self, label: int | None, reference: np.ndarray, candidate: np.ndarray) -> Picks:
        if reference.dtype.kind != "f":
            agree = float(reference[0] == candidate[0])
            return Picks(label, (int(reference[0]), int(candidate[0])), (1.0, agree), 1 - agree, None)
        if (named := self.setup.settings.class_count) not in (None, len(reference)):
            raise InputError(
                f"the task has {named} `classes`, but output {self.outputs[0]!r} scores {len(reference)}; "
                "correct them"
            )
        before, after = probabilities(np.stack([reference, candidate]), are_probabilities(reference))
        first, second = int(reference.argmax()), int(candidate.argmax())
        odds = float(before[first]), float(before[second])
        return Picks(label, (first, second), odds, float(np.square(before - after).sum()), len(reference))

    def _metric(self, right: np.ndarray, against: Against, explain: bool) -> TaskMetric:
        """`right` is [samples, 2]: how likely each side's pick is to be right."""
        count, lost = len(right), right[:, 0] - right[:, 1]
        interval = bootstrap(count, lambda weights: lost @ weights / count) if explain else None
        reference, candidate = right.mean(axis=0).tolist()
        return TaskMetric(self.task.title, reference, candidate, count, against, interval)


def changed_answers(records: Sequence[Picks]) -> int:
    """How many samples one side gets right and the other wrong."""
    return sum((each.picks[0] == each.label) != (each.picks[1] == each.label) for each in records)
