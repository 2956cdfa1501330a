"""The running sums from which cosine and signal-to-noise follow, for each channel of an output."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from planforge.accuracy.verdict import Figures

MAX_DB = 200.0
_SILENCE = 1e-12  # power per element below which a signal counts as zero


def decibels(power: np.ndarray | float, noise: np.ndarray | float) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratio = np.where(np.asarray(noise) > 0, np.divide(power, noise), np.inf)
        return np.asarray(np.clip(np.nan_to_num(10 * np.log10(ratio), nan=-MAX_DB), -MAX_DB, MAX_DB))


def cosine_db(cosine: np.ndarray | float) -> np.ndarray:
    """The SNR that a cosine similarity corresponds to, so that both gates have a margin in decibels."""
    return np.asarray(np.sign(cosine) * decibels(1.0, 1 - np.square(cosine)))


@dataclass
class Energy:
    """Sums of reference squared (`signal`), error squared (`noise`) and their product, per channel."""

    signal: np.ndarray
    noise: np.ndarray
    cross: np.ndarray
    count: np.ndarray
    peak: np.ndarray
    max_error: np.ndarray

    @classmethod
    def of(cls, reference: np.ndarray, error: np.ndarray, axis: int) -> Self:
        shape = (int(np.prod(reference.shape[:axis])), reference.shape[axis], -1)
        reference, error = reference.reshape(shape), error.reshape(shape)
        pairs = (reference, reference), (error, error), (reference, error)
        signal, noise, cross = (np.einsum("ncm,ncm->c", *pair) for pair in pairs)
        peak, max_error = (np.abs(array).max(axis=(0, 2)) for array in (reference, error))
        return cls(signal, noise, cross, np.full(shape[1], reference.size / shape[1]), peak, max_error)

    def __len__(self) -> int:
        return len(self.signal)

    def __add__(self, other: "Energy") -> "Energy":
        return Energy(
            self.signal + other.signal,
            self.noise + other.noise,
            self.cross + other.cross,
            self.count + other.count,
            np.maximum(self.peak, other.peak),
            np.maximum(self.max_error, other.max_error),
        )

    def pooled(self, channels: np.ndarray | slice = slice(None)) -> "Energy":
        """The sums of these channels, merged into a single channel."""
        sums = (
            field[channels].sum(keepdims=True) for field in (self.signal, self.noise, self.cross, self.count)
        )
        peaks = (field[channels].max(keepdims=True) for field in (self.peak, self.max_error))
        return Energy(*sums, *peaks)

    @property
    def candidate(self) -> np.ndarray:
        return np.asarray(np.maximum(self.signal + 2 * self.cross + self.noise, 0))

    def snr_db(self, floor: np.ndarray | float = 0.0) -> np.ndarray:
        """With a `floor`, as if each channel held at least that much signal."""
        return decibels(self.signal + self._lift(floor), self.noise)

    def cosine(self, floor: np.ndarray | float = 0.0) -> np.ndarray:
        lift = self._lift(floor)
        lengths = np.sqrt(self.signal + lift) * np.sqrt(self.candidate + lift)
        cosine = (self.signal + self.cross + lift) / np.maximum(lengths, np.finfo(np.float64).tiny)
        return np.where(self.noise > 0, np.nan_to_num(cosine).clip(-1, 1), 1.0)

    def figures(self) -> Figures:
        whole = self.pooled()
        return Figures(whole.cosine().item(), whole.snr_db().item(), whole.max_error.item())

    def _lift(self, floor: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.maximum(np.maximum(floor, _SILENCE * self.count) - self.signal, 0))
