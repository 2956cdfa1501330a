"""A dataset as a stream of feeds, the same for calibration, validation and the wire."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from planforge.datasets.archives import as_inputs, read_inputs
from planforge.datasets.batches import Batch, Label, fit_lengths, gather, into_rows, least_batch
from planforge.datasets.images import BrokenSample, Preprocessor, decode
from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, Sample
from planforge.datasets.parallel import map_in_order, usable_cores
from planforge.datasets.sources import is_archive, some_of
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed, Pixels, write_samples

__all__ = ["Label", "Loader"]

_MOST_THREADS = 8


class Loader:
    """Reads `samples` on several threads each time that it is iterated, and yields them in order."""

    def __init__(self, samples: Sequence[Sample], inputs: Sequence[Input]) -> None:
        if not samples:
            raise InputError("there are no samples to read; add pictures or .npz files to the dataset")
        self.samples = tuple(samples)
        self.inputs = tuple(inputs)
        self.rows = 0
        """How many samples the feeds hold. Complete after one pass."""
        self.skipped: dict[str, str] = {}
        """Why each broken sample was left out, by name. Complete after one pass."""
        self.labels: list[Label] = []
        """One for each feed. Complete after one pass."""
        self._refitted: set[str] = set()
        self._deep: dict[str, str] = {}
        self._preprocessors = _preprocessors(self.samples[0], [each for each in inputs if each.value is None])
        self._opening = threading.Lock()
        self._stack: tuple[dict[str, str], Feed] = ({}, {})

    def __len__(self) -> int:
        """The number of feeds: exact after one pass, and until then as if each file were one good sample."""
        batched = all(len(preprocessor.shape) == 4 for preprocessor in self._preprocessors.values())
        return len(self.labels) or math.ceil(len(self.samples) / (least_batch(self.inputs) if batched else 1))

    def __iter__(self) -> Iterator[Feed]:
        return (feed for feed, _ in self.labelled())

    def labelled(self) -> Iterator[tuple[Feed, Label]]:
        return ((batch.arrays, batch.label) for batch in self._batches(self._read_normalised))

    def pack(self, path: Path) -> int:
        """Write a sample file that reads back as exactly these feeds, and return their count."""
        batches = self._batches(self._read)
        return write_samples(path, ({**batch.arrays, **self._pixels(batch)} for batch in batches))

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a user should hear about the passes so far."""
        total, found = len(self.samples), []
        if self.skipped:
            found.append(f"skipped {len(self.skipped)} of {total} samples: {self._skipped_in_words()}")
        if self._refitted:
            found.append(
                f"cut or padded {len(self._refitted)} of {total} samples to a length that the inputs "
                f"allow: {some_of(self._refitted)}"
            )
        if self._deep:
            found.append(
                f"{len(self._deep)} of {total} pictures have more than 8 bits, and `scale` divides their own "
                f"values: {some_of(f'{name} ({values})' for name, values in self._deep.items())}"
            )
        return tuple(found)

    def _pixels(self, batch: Batch) -> dict[str, Pixels]:
        return {name: Pixels(batch.arrays[name], p.normalisation) for name, p in self._preprocessors.items()}

    def _skipped_in_words(self) -> str:
        return some_of((f"{name} ({why})" for name, why in self.skipped.items()), 10)

    def _batches(self, reader: Callable[[Sample], list[Batch]]) -> Iterator[Batch]:
        read = map_in_order(reader, self.samples, min(usable_cores(), _MOST_THREADS))
        labels, rows = [], []

        def pieces() -> Iterator[Batch]:
            for piece in chain.from_iterable(read):
                rows.append(len(piece.labels))
                yield piece

        for batch in gather(pieces(), self.inputs):
            labels.append(batch.label)
            yield self._completed(batch)
        if not labels:
            raise InputError(
                f"none of the {len(self.samples)} samples can be read: {self._skipped_in_words()}; "
                "replace them"
            )
        self.labels, self.rows = labels, sum(rows)

    def _completed(self, batch: Batch) -> Batch:
        """With the inputs that are constants, at the batch's size where they can have it."""
        arrays = dict(batch.arrays)
        for each in self.inputs:
            if each.name not in arrays:
                if not isinstance(each.value, tuple):
                    raise InputError(
                        f"{each} is a picture's size, but the samples are arrays; save it with them"
                    )
                batched = (len(batch.labels), *each.range.opt[1:])
                shape = batched if each.accepts(batched) else each.range.opt
                arrays[each.name] = np.resize(np.array(each.value, each.dtype), shape)
        return replace(batch, arrays=arrays)

    def _read(self, sample: Sample) -> list[Batch]:
        try:
            arrays = self._pictures(sample) if self._preprocessors else self._arrays(sample)
        except BrokenSample as why:
            self.skipped[sample.name] = str(why)
            return []
        try:
            return into_rows(arrays, self.inputs, sample.class_index)
        except InputError as error:
            raise InputError(f"sample {sample.name}: {error}") from None

    def _read_normalised(self, sample: Sample) -> list[Batch]:
        """Left to the thread that iterates, this would set the pace on many cores."""
        return list(map(self._normalised, self._read(sample)))

    def _normalised(self, batch: Batch) -> Batch:
        arrays = {name: p.normalisation.apply(p.data) for name, p in self._pixels(batch).items()}
        return replace(batch, arrays=batch.arrays | arrays)

    def _pictures(self, sample: Sample) -> Feed:
        only, arrays = sample.files.get(ONLY_FILE), {}
        for name, preprocessor in self._preprocessors.items():
            try:
                picture = decode(only or sample.files[name])
            except BrokenSample as why:
                raise BrokenSample(why if only else f"for {name}, {why}") from None
            arrays[name] = preprocessor.fitted(picture)
            if picture.dtype != np.uint8 and (
                picture.dtype != np.uint16 or preprocessor.settings.scale != 255
            ):
                self._deep[sample.name] = f"{picture.min():g} to {picture.max():g}"
        for each in (each for each in self.inputs if isinstance(each.value, str)):
            size = picture.shape[1::-1] if each.value == "image_size" else picture.shape[:2]
            arrays[each.name] = np.array(size, each.dtype, ndmin=len(each.range.opt))
        return arrays

    def _arrays(self, sample: Sample) -> Feed:
        stored = read_inputs(sample.files, self.inputs) if sample.row is None else self._stacked(sample)
        try:
            arrays = as_inputs(stored, self.inputs, sample.row)
        except InputError as error:
            raise InputError(f"{', '.join(sample.files.values())}: {error}") from None
        fitted = fit_lengths(arrays, self.inputs)
        if any(fitted[name].shape != array.shape for name, array in arrays.items()):
            self._refitted.add(sample.name)
        return fitted

    def _stacked(self, sample: Sample) -> Feed:
        """A file's rows follow one another, so it is unpacked once or little more."""
        with self._opening:
            if self._stack[0] != sample.files:
                self._stack = sample.files, read_inputs(sample.files, self.inputs)
            return self._stack[1]


def _preprocessors(sample: Sample, inputs: Sequence[Input]) -> dict[str, Preprocessor]:
    """One per input if the dataset is pictures, else none."""
    names = sorted(target.name for target in inputs)
    only = sample.files.get(ONLY_FILE)
    arrays = all(map(is_archive, sample.files.values()))
    if only and not arrays and len(names) != 1:
        raise InputError(
            f"the model has {len(names)} inputs ({', '.join(names)}), but a sample is one picture; "
            "give the others a `value`, give the dataset's `path` a folder per input, or use .npz files"
        )
    if not only and sorted(sample.files) != names:
        raise InputError(
            f"the dataset has folders for {', '.join(sample.files)}, but the model's inputs are "
            f"{', '.join(names)}; use the inputs' names as the keys of its `path`"
        )
    return {} if arrays else {target.name: Preprocessor.for_input(target) for target in inputs}
