"""Histograms of a model's activations, and the methods that choose each tensor's INT8 range from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from planforge.calibration.cache import Method, Ranges
from planforge.runtime.builder.histogram import Histogram, read_histograms, write_histograms
from planforge.runtime.errors import InputError

Counts = NDArray[np.float64]
Ends = NDArray[np.intp]

_LEVELS = 128  # magnitudes that INT8 tells apart
_CANDIDATES = 512
_ALWAYS_ZERO = 1.0  # the range of a tensor that was always zero: any will do, but a scale must be positive
_LEAST_RANGE = 1e-30  # the scale of this range is still a normal float32
_ENTROPY_KEEPS = 99.9  # the percentage of values that the entropy method never clips


@dataclass(frozen=True)
class Statistics:
    histograms: dict[str, Histogram]
    """For the float inputs and every float tensor that a node computes, in the order of the graph."""
    samples: int
    ran_on: str | None = None
    """Where they were measured, such as "the CPU". This is not saved."""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(*read_histograms(path))

    def save(self, path: Path) -> None:
        write_histograms(path, self.histograms, self.samples)

    @property
    def amax(self) -> dict[str, float]:
        """Each tensor's largest finite magnitude."""
        return {name: histogram.amax for name, histogram in self.histograms.items()}

    @property
    def non_finite(self) -> tuple[str, ...]:
        """The tensors in which an infinity or a NaN was seen."""
        return tuple(name for name, histogram in self.histograms.items() if histogram.non_finite)


def choose_ranges(statistics: Statistics, method: Method, percentile: float = 99.99) -> Ranges:
    """A range for every tensor: finite, above zero, and no greater than what was seen."""
    if not 0 < percentile <= 100:
        raise InputError(f"a percentile of {percentile} is out of range; give one above 0 and up to 100")
    rules: dict[str, Callable[[Counts], int]] = {
        "entropy": _least_divergence,
        "minmax": len,
        "percentile": partial(_holding, percentile=percentile),
        "mse": _least_squared_error,
    }
    if method not in rules:
        raise InputError(f"{method!r} is not a calibration method; use one of {', '.join(rules)}")
    return {name: _range(histogram, rules[method]) for name, histogram in statistics.histograms.items()}


def _range(histogram: Histogram, bins_to_keep: Callable[[Counts], int]) -> float:
    if histogram.amax < _LEAST_RANGE:
        return _ALWAYS_ZERO
    counts = np.trim_zeros(histogram.counts, "b").astype(np.float64)
    # Zero is exact at any scale. After a Relu it is most values, and would pull every range down.
    counts[0] = min(counts[0], counts[1])
    return min(bins_to_keep(counts) * histogram.width, histogram.amax)


def _holding(counts: Counts, percentile: float) -> int:
    """The number of bins that hold this percentage of the values."""
    below = np.cumsum(counts)
    return int(np.searchsorted(below, below[-1] * (percentile / 100))) + 1


def _least_divergence(counts: Counts) -> int:
    """NVIDIA's entropy method: the least KL divergence between the clipped histogram and its 128 levels.

    A level spreads its mass evenly over its occupied bins, so the sum over bins is one over levels, and
    running totals give it for all candidates at once.
    """
    ends = _candidates(max(_LEVELS, _holding(counts, _ENTROPY_KEEPS)), len(counts))
    clipped = counts.sum() - _running(counts)[ends]
    counts = _without_spikes(counts)
    edges = ends[:, None] * np.arange(_LEVELS + 1) // _LEVELS
    mass, occupied = (np.diff(_running(values)[edges]) for values in (counts, counts > 0))
    kept, last = mass.sum(axis=1), counts[ends - 1]
    occupied[:, -1] += last == 0
    log_density = np.log(np.maximum(mass, 1e-9) / np.maximum(occupied, 1))
    p_log_p = _running(_x_log_x(counts))[ends - 1] + _x_log_x(last + clipped)
    p_log_q = (mass * log_density).sum(axis=1) + clipped * log_density[:, -1]
    total = kept + clipped
    return int(ends[np.argmin((p_log_p - p_log_q) / total + np.log(kept / total))])


def _without_spikes(counts: Counts) -> Counts:
    """Flat areas, such as a letterbox's borders, repeat one value; the divergence would chase those bins."""
    occupied = counts > 0
    nearby = np.median(sliding_window_view(np.pad(counts[occupied], 4, mode="reflect"), 9), axis=1)
    levelled = counts.copy()
    levelled[occupied] = np.minimum(counts[occupied], nearby + 4 * np.sqrt(nearby))
    return levelled


def _least_squared_error(counts: Counts) -> int:
    """Each value counts as its bin's centre, and goes to the nearest level or is clipped to the last."""
    ends = _candidates(_LEVELS, len(counts))
    levels = ends[:, None] / (_LEVELS - 1) * np.arange(_LEVELS)
    inner = np.ceil((levels[:, :-1] + levels[:, 1:]) / 2 - 0.5).astype(np.intp)
    edges = np.pad(inner, ((0, 0), (1, 1)), constant_values=(0, len(counts)))
    mass, moment = (np.diff(_running(v)[edges]) for v in (counts, counts * (np.arange(len(counts)) + 0.5)))
    # The sum of the squared values is the same for every candidate, so it is left out.
    return int(ends[np.argmin((levels * (levels * mass - 2 * moment)).sum(axis=1))])


def _candidates(least: int, most: int) -> Ends:
    """Bin counts to try, widest first, so that a tie clips nothing."""
    return np.unique(np.geomspace(least, most, _CANDIDATES).round().astype(np.intp))[::-1]


def _running(values: NDArray[np.generic]) -> Counts:
    return np.concatenate([[0.0], np.cumsum(values)])


def _x_log_x(values: Counts) -> Counts:
    return values * np.log(np.maximum(values, 1))
