"""Scoring an output with the user's own function, or with a class that scores the whole dataset."""

import inspect
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from planforge.functions.function import Function
from planforge.runtime.errors import InputError

Extras = Mapping[str, Callable[[], Any]]
"""Gives the arguments that a function may ask for by name: `inputs` and `labels`."""

_RETURNS = "a bool or a number"


class Scorer:
    """A function's scores are averaged. A class has `update` called on each sample, then `compute`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._update = function.load("reference, candidate")
        self._compute: Callable[[], Any] | None = None
        self._scores: list[float] = []
        self._calls = 0
        if isinstance(self._update, type):
            metric = function.call(self._update, "an object, given no arguments")
            if not (hasattr(metric, "update") and hasattr(metric, "compute")):
                raise InputError(
                    f"{function} is a class, so give it `update(self, reference, candidate)` "
                    "and `compute(self)`."
                )
            self._update, self._compute = metric.update, metric.compute
        self._asks_for = list(inspect.signature(self._update).parameters)[2:]

    def add(self, reference: np.ndarray, candidate: np.ndarray, extras: Extras) -> None:
        # Copies, since the reference and the inputs are used again for the next candidate.
        named = {name: deepcopy(get()) for name, get in extras.items() if name in self._asks_for}
        if "labels" in named and all(label is None for label in named["labels"]):
            return
        self._calls += 1
        score = self.function.call(
            lambda: self._update(reference.copy(), candidate.copy(), **named), _RETURNS
        )
        if not self._compute:
            self._scores.append(self._number(score))

    @property
    def lacks_labels(self) -> bool:
        """Whether it asks for labels, and no sample had any."""
        return "labels" in self._asks_for and not self._calls

    def score(self) -> float | None:
        """None if there was no sample, or a score was not finite."""
        if not self._calls:
            return None
        scores = (
            [self._number(self.function.call(self._compute, _RETURNS))] if self._compute else self._scores
        )
        total = sum(scores)
        return total / len(scores) if math.isfinite(total) else None

    def _number(self, score: Any) -> float:
        if np.ndim(score) or np.asarray(score).dtype.kind not in "biuf":
            raise InputError(f"{self.function} returned {type(score).__name__}. It must return {_RETURNS}.")
        return float(score)
