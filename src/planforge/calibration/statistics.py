"""What one pass over the calibration data keeps. Every method chooses its ranges from this alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from planforge.runtime.builder.histogram import Histogram, read_histograms, write_histograms


@dataclass(frozen=True)
class Statistics:
    histograms: dict[str, Histogram]
    """For the float inputs and every float tensor that a node computes, in the order of the graph."""
    samples: int
    ran_on: str | None = None
    """Such as "the CPU". It is not saved."""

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
