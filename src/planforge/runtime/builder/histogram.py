"""The distribution of one tensor's magnitudes, and the file that holds many. CPU and GPU both fill it.

The bins span zero to the next power of two above the largest finite magnitude. Scaling by a power of two is
exact, and so is folding pairs of bins when the span doubles, so counts do not depend on the samples' order.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Mapping

import numpy as np

from planforge.runtime.samples import Feed, read_samples, write_samples

if TYPE_CHECKING:
    from numpy.typing import NDArray

BINS = 4096
"""The largest magnitude always falls in the upper half of the bins."""

_SMALLEST_AMAX = 2.0**-100  # keeps one over a bin's width within float32


def bin_width(amax: float) -> float:
    return math.ldexp(1 / BINS, math.frexp(max(amax, _SMALLEST_AMAX))[1])


@dataclass(frozen=True, eq=False)
class Histogram:
    amax: float = 0.0
    """The largest finite magnitude."""
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(BINS, np.int64))
    non_finite: int = 0
    """The count of infinities and NaNs, which are in no bin. An attention mask may rightly hold them."""

    @property
    def width(self) -> float:
        return bin_width(self.amax)

    def __add__(self, other: Histogram) -> Histogram:
        narrow, wide = (self, other) if self.amax <= other.amax else (other, self)
        fold = int(min(wide.width / narrow.width, BINS))
        counts = narrow.counts
        if fold > 1:
            counts = np.pad(counts.reshape(-1, fold).sum(axis=1), (0, BINS - BINS // fold))
        return Histogram(wide.amax, wide.counts + counts, self.non_finite + other.non_finite)


def write_histograms(path: Path, histograms: Mapping[str, Histogram], samples: int) -> None:
    found = histograms.values()
    table: Feed = {
        "names": np.frombuffer(json.dumps(list(histograms)).encode(), np.uint8),
        "samples": np.array(samples, np.int64),
        "amax": np.array([histogram.amax for histogram in found], np.float64),
        "counts": np.array([histogram.counts for histogram in found], np.int64),
        "non_finite": np.array([histogram.non_finite for histogram in found], np.int64),
    }
    write_samples(path, [table])


def read_histograms(path: Path) -> tuple[dict[str, Histogram], int]:
    (table,) = read_samples(path)
    histograms = map(Histogram, table["amax"].tolist(), table["counts"], table["non_finite"].tolist())
    return dict(zip(json.loads(table["names"].tobytes()), histograms)), int(table["samples"])
