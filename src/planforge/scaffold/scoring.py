"""Scoring the FP32 model on a few labelled photos, under one head and preprocessing after another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from planforge.datasets.listing import Sample, share_position
from planforge.datasets.loader import Loader
from planforge.datasets.settings import ImageSettings
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Reporter
from planforge.scaffold.model import ModelFile
from planforge.scaffold.splits import Data
from planforge.tasks.evaluator import Comparison, Evaluator, TaskSetup
from planforge.tasks.settings import TaskSettings


@dataclass(frozen=True)
class Candidate:
    head: str | None
    image: ImageSettings


class TrialScorer:
    """No photo is run twice with the same preprocessing, as long as its heads are asked for together."""

    def __init__(
        self, model: ModelFile, task: TaskSettings, data: Data, most: int, reporter: Reporter
    ) -> None:
        self._model, self._task, self._data, self._reporter = model, task, data, reporter
        self._records: dict[Candidate, list[Any]] = defaultdict(list)
        self._evaluators: dict[object, Evaluator[Any]] = {}
        self.errors: dict[Candidate, InputError] = {}
        """Why a candidate cannot read the outputs or the labels."""
        self.photos = list(islice(self._labelled(), most))
        if not self.photos:
            raise InputError("no validation photo has a label; label more")

    def run(self, candidates: Sequence[Candidate], photos: int, title: str) -> None:
        """Brings each candidate to this many photos."""
        pending: dict[tuple[ImageSettings, int], list[Candidate]] = defaultdict(list)
        for each in candidates:
            if each not in self.errors and (start := len(self._records[each])) < photos:
                pending[each.image, start].append(each)
        done, total = 0, sum(photos - start for _, start in pending)
        for (image, start), sharing in pending.items():
            for feed, samples in Loader(
                self.photos[start:photos], self._model.inputs_with(image)
            ).with_samples():
                outputs = self._model.session.run(feed)
                for each in sharing:
                    self._read(each, Comparison(feed, outputs, outputs, samples))
                done += sum(sample is not None for sample in samples)
                self._reporter.progress(title, done, total)

    def score(self, candidate: Candidate, photos: int) -> float:
        return self._score(candidate, self._records[candidate][:photos])

    def each_score(self, candidate: Candidate, photos: int) -> np.ndarray:
        return np.array([self._score(candidate, [record]) for record in self._records[candidate][:photos]])

    def label_problem(self, candidate: Candidate) -> str | None:
        return self.photos[0].label_problem or self.evaluator(candidate).label_problem(
            self._records[candidate]
        )

    def evaluator(self, candidate: Candidate) -> Evaluator[Any]:
        """Each reads the labels anew, so candidates that differ only in their pixels' values share one."""
        key = candidate.head, candidate.image.resize, candidate.image.crop_fraction
        if key not in self._evaluators:
            self._evaluators[key] = self._new_evaluator(candidate, self.photos)
        return self._evaluators[key]

    def _read(self, candidate: Candidate, comparison: Comparison) -> None:
        try:
            with np.errstate(all="ignore"):  # the wrong scale may overflow
                self._records[candidate] += self.evaluator(candidate).read(comparison)
        except InputError as error:
            self.errors.setdefault(candidate, error)

    def _score(self, candidate: Candidate, records: Sequence[Any]) -> float:
        metric = self.evaluator(candidate).measured(records, False) if records else None
        return metric.reference if metric else 0.0

    def _new_evaluator(self, candidate: Candidate, samples: Sequence[Sample]) -> Evaluator[Any]:
        task = self._task.model_copy(update={"head": candidate.head})
        inputs, metadata = self._model.inputs_with(candidate.image), self._model.signature.metadata
        return task.task.evaluator(TaskSetup(task, inputs, samples, self._data.labels, metadata))

    def _labelled(self) -> Iterator[Sample]:
        """The readable photos that show something, in an order that mixes their folders."""
        evaluator = self._new_evaluator(Candidate(None, ImageSettings()), self._data.samples)
        files = self._data.labels.by_sample if self._data.labels else {}
        mixed = sorted(self._data.samples, key=lambda sample: share_position(sample.name))
        for _, samples in Loader(mixed, self._model.inputs).with_samples():
            for sample in filter(None, samples):
                label = evaluator.label_of(sample)  # a mask is unknown until outputs have been read
                if sample.name in files if label is None else np.asarray(label).size:
                    yield sample
