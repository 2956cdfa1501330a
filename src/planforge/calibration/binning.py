"""Adding tensors to their histograms, in loops that Numba compiles.

One call counts several tensors, because a thread must reacquire the GIL after each call, and on many cores
that costs more than the counting.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from planforge.runtime.builder.histogram import BINS, Histogram, bin_width

_MAGNITUDE, _INFINITY = np.int32(0x7FFF_FFFF), np.int32(0x7F80_0000)
_BLOCK = 1024
_ZERO_BINS = 16
_GROUP = 8  # tensors per call. Shorter groups are padded, since Numba compiles each tuple length anew
_bin_width = njit()(bin_width)


class _Buffer(NamedTuple):
    """The fields of `Histogram` as arrays, with a row for each tensor of a group."""

    amax: NDArray[np.float64]
    counts: NDArray[np.int64]
    non_finite: NDArray[np.int64]


class HistogramCollector:
    """Accumulates histograms. Threads may call `add` at once: each takes a buffer that no other is using."""

    def __init__(self) -> None:
        self._idle: dict[tuple[str, ...], list[_Buffer]] = {}

    def add(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        names = tuple(tensors)
        for start in range(0, len(names), _GROUP):
            group = names[start : start + _GROUP]
            idle = self._idle.setdefault(group, [])
            try:
                buffer = idle.pop()
            except IndexError:
                rows = len(group)
                buffer = _Buffer(np.zeros(rows), np.zeros((rows, BINS), np.int64), np.zeros(rows, np.int64))
            values = [_flat(tensors[name]) for name in group]
            _measure(tuple(values + values[:1] * (_GROUP - len(group))), *buffer)
            idle.append(buffer)

    def histograms(self) -> dict[str, Histogram]:
        """The totals, in the order in which tensors were first added. Every `add` must have returned."""
        totals = defaultdict[str, Histogram](Histogram)
        for group, buffers in self._idle.items():
            for buffer in buffers:
                for name, amax, counts, non_finite in zip(group, *buffer, strict=True):
                    totals[name] += Histogram(float(amax), counts, int(non_finite))
        return dict(totals)


def histogram_of(tensor: NDArray[Any]) -> Histogram:
    collector = HistogramCollector()
    collector.add({"": tensor})
    return collector.histograms()[""]


def warm_up() -> None:
    """Compile the loops, or load them from Numba's cache."""
    try:
        histogram_of(np.zeros(1))
    except (EOFError, UnpicklingError):  # the cache file is truncated
        _measure.recompile()
        histogram_of(np.zeros(1))


def _flat(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if tensor.dtype != np.float32:
        with np.errstate(over="ignore"):
            tensor = tensor.astype(np.float32)
    values = tensor.ravel()
    values.flags.writeable = False  # only this view; Numba would compile writeable arrays separately
    return values


@njit(nogil=True)
def _measure(
    tensors: tuple[NDArray[np.float32], ...],
    amax: NDArray[np.float64],
    counts: NDArray[np.int64],
    non_finite: NDArray[np.int64],
) -> None:
    for row in range(amax.size):
        values = tensors[row]
        bits = _largest_bits(values)
        if bits >= _INFINITY:
            values = values[np.isfinite(values)]
            bits = _largest_bits(values)
        non_finite[row] += tensors[row].size - values.size
        old_width = _bin_width(amax[row])
        amax[row] = max(amax[row], np.int32(bits).view(np.float32))
        width = _bin_width(amax[row])
        if width > old_width:
            _widen_bins(counts[row], int(min(width / old_width, BINS)))
        _count(values, np.float32(1 / width), counts[row])


with suppress(RuntimeError, AttributeError):  # no cache folder is writeable, or Numba's JIT is disabled
    _measure.enable_caching()


@njit()
def _largest_bits(values: NDArray[np.float32]) -> np.int32:
    """The largest magnitude, as bits. Floats order as their bits do, and integer maxima vectorise."""
    bits, largest = values.view(np.int32), np.int32(0)
    for at in range(bits.size):
        largest = max(largest, np.int32(bits[at] & _MAGNITUDE))
    return largest


@njit()
def _widen_bins(counts: NDArray[np.int64], times: int) -> None:
    """Make the bins `times` as wide."""
    for at in range(1, BINS):
        counts[at // times] += counts[at]
        counts[at] = 0


@njit()
def _count(values: NDArray[np.float32], scale: np.float32, total: NDArray[np.int64]) -> None:
    counts, bins = np.zeros(BINS + _ZERO_BINS, np.int64), np.empty(_BLOCK, np.uint32)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        for at in range(block.size):  # a loop of its own, so that it is vectorised
            # Zeros are spread over extra bins: they are common, and updates of one counter cannot overlap.
            bins[at] = np.int32(abs(block[at]) * scale) or np.int32(BINS + at % _ZERO_BINS)
        for at in range(block.size):
            counts[bins[at]] += 1
    for at in range(counts.size):
        total[at if at < BINS else 0] += counts[at]
