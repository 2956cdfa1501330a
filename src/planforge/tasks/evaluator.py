"""What every task provides: its reading of outputs, and its metric with and without labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from planforge.datasets.inputs import Input
from planforge.datasets.labels.files import LabelFiles
from planforge.datasets.listing import FeedSamples, Sample
from planforge.runtime.decoding.heads import Fit
from planforge.runtime.samples import Feed
from planforge.tasks.metric import LostBoxes, TaskMetric
from planforge.tasks.predictions import Prediction
from planforge.tasks.settings import TaskSettings

Record = TypeVar("Record")

_RESAMPLES_AT_ONCE = 100


@dataclass(frozen=True)
class TaskSetup:
    settings: TaskSettings
    inputs: Sequence[Input] = ()
    samples: Sequence[Sample] = ()
    labels: LabelFiles | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The ONNX file's."""


@dataclass(frozen=True)
class Comparison:
    """One feed, and what the FP32 model and the candidate made of it."""

    inputs: Feed
    reference: Feed
    candidate: Feed
    samples: FeedSamples
    """Empty if the feed is not from a dataset."""
    fit: Fit | None = None
    """Under `task.in_engine`, the head by which both sides have been decoded into `detections`."""
    undecoded: Feed | None = None
    """The FP32 model's own outputs, in that case."""
    memo: dict[str, Any] = field(default_factory=dict)
    """For what an evaluator makes of `reference`. A search passes the same one in each trial of this feed."""


class Evaluator(ABC, Generic[Record]):
    """Reduces each sample's outputs to a small record, and scores lists of those.

    One evaluator serves many candidates, so it keeps no records. Labels or outputs that do not fit the task
    raise InputError. With `explain`, a metric gets its interval and details, which take longer.
    """

    def __init__(self, setup: TaskSetup) -> None:
        self.setup = setup
        self.task = setup.settings.task
        self.outputs: tuple[str, ...] = ()
        """The outputs that the task reads. Known after the first `read`."""

    @abstractmethod
    def read(self, comparison: Comparison) -> list[Record]:
        """A record for each sample of the feed."""

    @abstractmethod
    def label_of(self, sample: Sample) -> object:
        """As a user's function gets it. None for a sample that has none."""

    @abstractmethod
    def measured(self, records: Sequence[Record], explain: bool) -> TaskMetric | None:
        """The metric on the labels, if there are any."""

    @abstractmethod
    def estimated(self, records: Sequence[Record], explain: bool) -> TaskMetric | None:
        """The drop that labels are expected to show, going by the FP32 model's probabilities.

        Its answers themselves would make poor labels: each coin toss that it happened to call one way would
        count against the candidate. None if the FP32 model finds nothing.
        """

    @abstractmethod
    def distortion(self, records: Sequence[Record]) -> float:
        """Roughly the drop, but smooth enough to rank layers by on a few samples."""

    @abstractmethod
    def predictions(self, record: Record) -> list[Prediction]:
        """What the candidate found in the sample."""

    def label_problem(self, records: Sequence[Record]) -> str | None:
        """Why labels that were inferred from a dataset's layout cannot be trusted."""
        return None

    def lost_boxes(self, records: Sequence[Record]) -> LostBoxes | None:
        return None

    def notes(self, records: Sequence[Record]) -> Iterator[str]:
        """What was assumed or left out."""
        yield from ()

    def class_name(self, index: int) -> str:
        names = self.setup.settings.class_names
        return names[index] if 0 <= index < len(names) else f"class {index}"


def bootstrap(samples: int, drops: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    """The 95% interval of a drop. `drops` gives it for each column of [samples, resamples] counts.

    The same inputs give the same interval. Large sets get fewer resamples, to keep this to seconds.
    """
    random, found = np.random.default_rng(0), []
    for _ in range(0, min(max(1_000_000 // samples, 200), 1000), _RESAMPLES_AT_ONCE):
        draws = random.multinomial(samples, np.full(samples, 1 / samples), _RESAMPLES_AT_ONCE)
        found.append(drops(np.ascontiguousarray(draws.T, np.uint8)))
    low, middle, high = np.nanquantile(found, [0.025, 0.5, 0.975])
    # A resample lacks some rare classes, which biases a mean over classes. So the interval is recentred.
    bias = middle - drops(np.ones((samples, 1), np.uint8))[0]
    return round(float(low - bias), 9), round(float(high - bias), 9)
