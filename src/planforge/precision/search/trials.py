"""Trying conversions on a bounded number of samples, against the FP32 model's outputs."""

import math
import threading
from collections.abc import Iterable, Sized
from copy import copy
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, NamedTuple, TypeVar

from planforge.accuracy.judge import Judge
from planforge.accuracy.settings import AccuracySettings, Gates
from planforge.accuracy.task import Purpose
from planforge.accuracy.verdict import Verdict
from planforge.datasets.listing import FeedSamples
from planforge.datasets.loader import Loader, map_in_order, usable_cores
from planforge.graph.analysis.ordering import reorderable_outputs
from planforge.graph.session import Session
from planforge.precision.convert import SourceModel
from planforge.precision.costs import Costs
from planforge.precision.simulate import quantization_alone, simulation
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed
from planforge.tasks.evaluator import Comparison, Evaluator

_MOST_SAMPLES = 128
_MOST_READ = 1024
_SAMPLE_BYTES = 512 << 20
# A task's errors lie in the few objects of each sample, not in all of its values, so it takes more samples.
_LEAST_FOR_A_TASK, _TASK_PATIENCE, _TASK_BYTES = 96, 2, 1280 << 20
_ACTIVATIONS = 1 << 30
_WEIGHTS = 1 << 27

SomeGates = TypeVar("SomeGates", bound=Gates)


class Case(NamedTuple):
    feed: Feed
    reference: Feed
    samples: FeedSamples
    memo: dict[str, Any]


@dataclass(frozen=True)
class TimeEstimate:
    """Rough seconds on two cores. They are estimated, not measured, so that a search is reproducible."""

    per_trial: float
    per_sample: float

    @classmethod
    def of(cls, costs: Costs, patience: int = 1) -> "TimeEstimate":
        """With `patience`, so many times as much work counts as a second."""
        return cls(
            (max(0.2, costs.nodes * 8e-4) + costs.weights / 3e7) / patience,
            (max(1e-3, costs.nodes * 2e-6) + costs.multiply_adds / 6e10 + costs.activations / 5e8) / patience,
        )

    def samples(self, seconds: float, least: int, most: int) -> int:
        return max(least, min(most, int(seconds / self.per_sample)))

    def trials(self, seconds: float, samples: int) -> int:
        return int(seconds / (self.per_trial + samples * self.per_sample))


class Trials:
    """Judges conversions on samples spread over `feeds`, against the outputs of the unconverted model."""

    def __init__(
        self,
        source: SourceModel,
        accuracy: AccuracySettings,
        feeds: Iterable[Feed],
        evaluator: Evaluator[Any] | None = None,
    ) -> None:
        patience = _TASK_PATIENCE if evaluator else 1
        self.estimate = TimeEstimate.of(source.costs, patience)
        outputs = {name: _with_top1_headroom(gates) for name, gates in accuracy.outputs.items()}
        accuracy = _with_top1_headroom(accuracy).model_copy(update={"outputs": outputs})
        gates = source.recipe.format.gates
        self.accuracy = accuracy.with_task_defaults() if evaluator else accuracy.with_defaults(gates)
        self.evaluator = evaluator
        self._unordered = reorderable_outputs(source.model)
        self._judging = threading.Lock()  # a user's function may not be ready for threads
        self._most_at_once = max(1, min(usable_cores(), _ACTIVATIONS // max(source.costs.activations, 1)))
        wanted = self.estimate.samples(5, least=_LEAST_FOR_A_TASK if evaluator else 8, most=_MOST_SAMPLES)
        self._cases = self._sampled(source, feeds, wanted, _TASK_BYTES if evaluator else _SAMPLE_BYTES)

    def _sampled(self, source: SourceModel, feeds: Iterable[Feed], wanted: int, room: int) -> list[Case]:
        at_once = min(self._most_at_once, len(feeds)) if isinstance(feeds, Sized) else self._most_at_once
        session = Session(source.model, not source.prequantized, threads=usable_cores() // max(at_once, 1))
        available = min(len(feeds), _MOST_READ) if isinstance(feeds, Sized) else 0
        labelled = feeds.with_samples() if isinstance(feeds, Loader) else zip(feeds, repeat(()))
        found = islice(labelled, _MOST_READ)

        def case(sample: tuple[Feed, FeedSamples]) -> Case:
            return Case(sample[0], session.run(sample[0]), sample[1], {})

        if not (first := next(map(case, found), None)):
            raise InputError("There are no samples to search on. Name a dataset, or set `fallback: none`.")
        size = sum(array.nbytes for array in (*first.feed.values(), *first.reference.values()))
        wanted = max(1, min(wanted, room // max(size, 1)))
        places = {max(count, math.ceil(count * available / wanted)) for count in range(1, wanted)}
        spread = (each for at, each in enumerate(islice(found, max(places, default=0)), 1) if at in places)
        return [first, *map_in_order(case, spread, at_once)]

    @property
    def feeds(self) -> list[Feed]:
        return [case.feed for case in self._cases]

    def split(self, enough: int) -> tuple["Trials", "Trials"]:
        """Every other sample, and the rest. A single sample goes in both parts.

        A task's estimate varies much between samples, so then the first part takes no more than is `enough`.
        """
        step = max(2, len(self._cases) // enough) if self.evaluator else 2
        first, second = copy(self), copy(self)
        first._cases = self._cases[::step]
        second._cases = [case for at, case in enumerate(self._cases) if at % step] or self._cases
        return first, second

    def at_once(self, source: SourceModel, samples: int) -> int:
        """How many trials on so many samples to run side by side: one more than fills the cores."""
        by_cores = self._most_at_once // min(samples, len(self._cases)) + 1
        return max(1, min(by_cores, _WEIGHTS // max(source.costs.weights, 1)))

    def judge(
        self,
        source: SourceModel,
        samples: int | None = None,
        purpose: Purpose = "search",
        floats: bool = True,
    ) -> Verdict:
        """Without `floats`, the rounding of 16-bit floats is left out, which halves the time."""
        cases = self._cases[:: math.ceil(len(self._cases) / (samples or len(self._cases)))]
        if floats:
            converted = source.convert()
            model = simulation(converted.model, converted.typing, converted.ranges)
        else:
            model = quantization_alone(source)
        # One sample per core is faster than one sample on all cores, if their activations fit in memory.
        at_once = min(self._most_at_once, len(cases))
        session = Session(model, optimise=not floats, threads=usable_cores() // at_once, arena=False)
        candidates = map_in_order(session.run, [case.feed for case in cases], at_once)
        judge = Judge(self.accuracy, self._unordered, self.evaluator, purpose)
        for case, candidate in zip(cases, candidates, strict=True):
            with self._judging:
                judge.add(Comparison(case.feed, case.reference, candidate, case.samples, memo=case.memo))
        with self._judging:
            return judge.verdict()


def _with_top1_headroom(gates: SomeGates) -> SomeGates:
    """Allow a quarter fewer top-1 disagreements. A passing verdict's margin does not cover that gate."""
    if gates.min_top1_agreement is None:
        return gates
    return gates.model_copy(update={"min_top1_agreement": 1 - (1 - gates.min_top1_agreement) * 0.75})
