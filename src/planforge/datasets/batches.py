"""Fitting samples to the shapes that a model's inputs allow: their length, and how many go in at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planforge.datasets.inputs import Input
from planforge.datasets.listing import FeedSamples, Sample
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed


@dataclass(frozen=True)
class Batch:
    arrays: Feed
    samples: FeedSamples


def least_batch(inputs: Sequence[Input]) -> int:
    sizes = [target.range.min[0] for target in inputs if target.range.min and target.value is None]
    return max([1, *sizes])


def fit_lengths(arrays: Feed, inputs: Sequence[Input]) -> Feed:
    """Cut or pad token sequences into range, as a tokenizer would. Zero padding suits masks too."""
    fitted = dict(arrays)
    for target in _fed(arrays, inputs):
        array = arrays[target.name]
        if _is_sequence(array) and len(target.range.min) == 2:
            length = min(max(array.shape[1], target.range.min[1]), target.range.max[1])
            fitted[target.name] = _of_length(array, length)
    return fitted


def into_rows(arrays: Feed, inputs: Sequence[Input], sample: Sample) -> list[Batch]:
    """The sample itself if the inputs take it whole, else each of its rows, for `gather`."""
    sizes = {array.shape[:1] for array in arrays.values()}
    rows = sizes.pop()[0] if len(sizes) == 1 and () not in sizes else 0
    if _fits(arrays, inputs):
        return [Batch(arrays, (sample,) * max(rows, 1))]
    for target in _fed(arrays, inputs):
        shape = arrays[target.name].shape
        if not target.accepts((least_batch(inputs), *shape[1:]) if rows else shape):
            raise InputError(
                f"its shape {list(shape)} does not fit {target}; widen that range, or resize the sample"
            )
    return [
        Batch({name: array[row : row + 1] for name, array in arrays.items()}, (sample,))
        for row in range(rows)
    ]


def gather(pieces: Iterable[Batch], inputs: Sequence[Input]) -> Iterator[Batch]:
    """Joins single rows into the smallest batch allowed. The last one is filled with repeated rows."""
    size = least_batch(inputs)
    rows: list[Batch] = []
    for piece in pieces:
        if _fits(piece.arrays, inputs):
            yield piece
            continue
        rows.append(piece)
        if len(rows) == size:
            yield _joined(rows)
            rows = []
    if rows:
        filler = [Batch(rows[row % len(rows)].arrays, (None,)) for row in range(size - len(rows))]
        yield _joined(rows + filler)


def _fits(arrays: Feed, inputs: Sequence[Input]) -> bool:
    return all(target.accepts(arrays[target.name].shape) for target in _fed(arrays, inputs))


def _fed(arrays: Feed, inputs: Sequence[Input]) -> list[Input]:
    """The inputs that the sample has arrays for. The loader adds constant inputs after batching."""
    return [target for target in inputs if target.name in arrays]


def _is_sequence(array: NDArray[Any]) -> bool:
    return array.ndim == 2 and array.dtype.kind in "biu"


def _of_length(array: NDArray[Any], length: int) -> NDArray[Any]:
    if array.shape[1] == length:
        return array
    return np.pad(array[:, :length], ((0, 0), (0, max(length - array.shape[1], 0))))


def _joined(rows: Sequence[Batch]) -> Batch:
    arrays = {name: _stacked(name, [row.arrays[name] for row in rows]) for name in rows[0].arrays}
    return Batch(arrays, tuple(row.samples[0] for row in rows))


def _stacked(name: str, rows: list[NDArray[Any]]) -> NDArray[Any]:
    if _is_sequence(rows[0]):
        longest = max(row.shape[1] for row in rows)
        rows = [_of_length(row, longest) for row in rows]
    if len({row.shape for row in rows}) > 1:
        raise InputError(
            f"input {name!r} takes {len(rows)} samples at once, but theirs differ in shape; "
            "let its batch start at 1, or save samples of one shape"
        )
    return np.concatenate(rows)
