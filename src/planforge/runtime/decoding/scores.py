"""Class scores: which output of a classifier holds them, and how they become probabilities."""

from __future__ import annotations

from typing import Mapping

import numpy as np

_ROUNDING = 1e-3  # a Resize after the softmax may step just outside


def class_output(outputs: Mapping[str, np.ndarray]) -> str | None:
    """The first output with a score per class, or else the first with a class per row."""
    fitting = (name for fits in (_is_scores, _is_class) for name, array in outputs.items() if fits(array))
    return next(fitting, None)


def probabilities(scores: np.ndarray, is_normalised: bool) -> np.ndarray:
    """From scores with the classes on the last axis. A row with NaN or infinity gives all zeros."""
    with np.errstate(invalid="ignore", over="ignore"):
        odds = scores.astype(np.float32)
        odds = odds.clip(0) if is_normalised else np.exp(odds - odds.max(axis=-1, keepdims=True))
        return np.asarray(np.nan_to_num(odds / odds.sum(axis=-1, keepdims=True), posinf=0))


def are_probabilities(scores: np.ndarray) -> bool:
    """Whether the graph has its own softmax or sigmoid. Logits do not stay between 0 and 1."""
    return bool(((scores >= -_ROUNDING) & (scores <= 1 + _ROUNDING)).all())


def _is_scores(array: np.ndarray) -> bool:
    if array.dtype.kind != "f" or array.ndim < 2:
        return False
    return sum(size != 1 for size in array.shape[1:]) == 1 and array.size > 0


def _is_class(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.ndim > 0 and array.size == len(array)
