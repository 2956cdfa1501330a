"""Loading and calling a user's own judge of an output."""

import math
import runpy

import numpy as np

from planforge.accuracy.imports import forget_modules_beside, importing_beside
from planforge.accuracy.settings import Function
from planforge.runtime.errors import InputError


class Scorer:
    """Calls the user's function on each sample, and averages what it returns."""

    def __init__(self, function: Function) -> None:
        self.label = f"{function.file.name}:{function.name}"
        if not function.file.is_file():
            raise InputError(
                f"{function.file} does not exist; it should define {function.name}. Check the path."
            )
        forget_modules_beside(function.file)
        try:
            # runpy reads the source. An import might use bytecode from before an edit.
            with importing_beside(function.file):
                call = runpy.run_path(str(function.file)).get(function.name)
        except (Exception, SystemExit) as error:
            raise InputError(f"{function.file} could not be loaded: {error!r}. Correct it.") from error
        if not callable(call):
            raise InputError(
                f"{function.file} has no function {function.name}. Define it, taking (reference, candidate)."
            )
        self._call, self._file = call, function.file
        self._scores: list[float] = []

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        try:
            # Copies, since the reference is used again for the next candidate.
            with importing_beside(self._file):
                score = self._call(reference.copy(), candidate.copy())
        except Exception as error:
            raise InputError(f"{self.label} raised {error!r}. It must return a bool or a number.") from error
        if np.ndim(score) or np.asarray(score).dtype.kind not in "biuf":
            raise InputError(
                f"{self.label} returned {type(score).__name__}. It must return a bool or a number."
            )
        self._scores.append(float(score))

    @property
    def mean(self) -> float | None:
        """None if there was no sample, or a score was not finite."""
        total = sum(self._scores)
        return total / len(self._scores) if self._scores and math.isfinite(total) else None
