"""Counting every element of every tensor into its histogram.

Numba compiles the loops, and one call counts several tensors. After each call a thread must win back the GIL,
and on many cores it is that, and not the counting, which sets the pace.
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
_SPARES = 16
_GROUP = 8  # tensors in a call. Fewer are padded, since each length of tuple would be compiled
_bin_width = njit()(bin_width)


class _Sheet(NamedTuple):
    """A row for each tensor of a group, with the fields of a `Histogram`."""

    amax: NDArray[np.float64]
    counts: NDArray[np.int64]
    non_finite: NDArray[np.int64]


class Tally:
    """Histograms so far. Threads may add at the same time: each takes a sheet that no other is using."""

    def __init__(self) -> None:
        self._idle: dict[tuple[str, ...], list[_Sheet]] = {}

    def add(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        names = tuple(tensors)
        for start in range(0, len(names), _GROUP):
            group = names[start : start + _GROUP]
            idle = self._idle.setdefault(group, [])
            try:
                sheet = idle.pop()
            except IndexError:
                rows = len(group)
                sheet = _Sheet(np.zeros(rows), np.zeros((rows, BINS), np.int64), np.zeros(rows, np.int64))
            values = [_flat(tensors[name]) for name in group]
            _measure(tuple(values + values[:1] * (_GROUP - len(group))), *sheet)
            idle.append(sheet)

    def histograms(self) -> dict[str, Histogram]:
        """In the order in which the tensors first came. Every `add` must have returned."""
        totals = defaultdict[str, Histogram](Histogram)
        for group, sheets in self._idle.items():
            for sheet in sheets:
                for name, amax, counts, non_finite in zip(group, *sheet, strict=True):
                    totals[name] += Histogram(float(amax), counts, int(non_finite))
        return dict(totals)


def histogram_of(tensor: NDArray[Any]) -> Histogram:
    tally = Tally()
    tally.add({"": tensor})
    return tally.histograms()[""]


def load_loops() -> None:
    """Compile them, or read what an earlier process compiled."""
    try:
        histogram_of(np.zeros(1))
    except (EOFError, UnpicklingError):  # a power cut left half of a file
        _measure.recompile()
        histogram_of(np.zeros(1))


def _flat(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if tensor.dtype != np.float32:
        with np.errstate(over="ignore"):
            tensor = tensor.astype(np.float32)
    values = tensor.ravel()
    values.flags.writeable = False  # of this view alone. Some tensors are so, and each kind would be compiled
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
            _fold(counts[row], int(min(width / old_width, BINS)))
        _count(values, np.float32(1 / width), counts[row])


with suppress(RuntimeError, AttributeError):  # there is no folder to write to, or compiling is turned off
    _measure.enable_caching()


@njit()
def _largest_bits(values: NDArray[np.float32]) -> np.int32:
    """Magnitudes sort as their bits do, with inf and NaN on top, and a maximum of integers is vectorised."""
    bits, largest = values.view(np.int32), np.int32(0)
    for at in range(bits.size):
        largest = max(largest, np.int32(bits[at] & _MAGNITUDE))
    return largest


@njit()
def _fold(counts: NDArray[np.int64], times: int) -> None:
    """Make the bins `times` as wide."""
    for at in range(1, BINS):
        counts[at // times] += counts[at]
        counts[at] = 0


@njit()
def _count(values: NDArray[np.float32], scale: np.float32, total: NDArray[np.int64]) -> None:
    counts, bins = np.zeros(BINS + _SPARES, np.int64), np.empty(_BLOCK, np.uint32)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        for at in range(block.size):  # a loop of its own, so that it is vectorised
            # Half of a ReLU's output is zero, and each addition to one counter would wait for the last.
            bins[at] = np.int32(abs(block[at]) * scale) or np.int32(BINS + at % _SPARES)
        for at in range(block.size):
            counts[bins[at]] += 1
    for at in range(counts.size):
        total[at if at < BINS else 0] += counts[at]
