"""A dataset as a stream of feeds. A feed is one call's worth of arrays, by input name."""

import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from planforge.datasets.batches import Batch, gather, into_rows, least_batch
from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, FeedSamples, Sample
from planforge.datasets.sources import some_of
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Shape
from planforge.runtime.samples import Feed, Normalisation, Pixels, write_samples

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8


class BrokenSample(Exception):
    """One file cannot be read. The rest of its dataset may be fine."""


class Reader(ABC):
    """Turns the files of one sample format into a model's inputs. `formats.py` lists the readers."""

    def __init__(self, inputs: Sequence[Input], first: Sample) -> None:
        self.inputs = inputs
        self.normalisations: dict[str, Normalisation] = {}
        """For each input that `read` gives as raw pixels, how those become the input's values."""
        names = sorted(each.name for each in inputs if each.value is None)
        if ONLY_FILE not in first.files and sorted(first.files) != names:
            raise InputError(
                f"the dataset has folders for {', '.join(first.files)}, but the model's inputs are "
                f"{', '.join(names)}; use the inputs' names as the keys of its `path`"
            )

    @staticmethod
    def shapes(path: str) -> dict[str, Shape]:
        """The shapes of a file's arrays by name, for a format whose files may stack many samples."""
        return {}

    @abstractmethod
    def read(self, sample: Sample) -> Feed:
        """Called on several threads at once. A sample is skipped if this raises `BrokenSample`."""

    def as_read(self, sample: Sample) -> Sample:
        """The sample, with what `read` found out about it that a task needs."""
        return sample

    def warnings(self, total: int) -> Iterable[str]:
        """About the samples that were read so far, out of `total`."""
        return ()


class Loader:
    """Reads `samples` on several threads each time that it is iterated, and yields them in order."""

    def __init__(self, samples: Sequence[Sample], inputs: Sequence[Input]) -> None:
        if not samples:
            raise InputError("there are no samples to read; add pictures or .npz files to the dataset")
        self.samples = tuple(samples)
        self.inputs = tuple(inputs)
        self.rows = 0
        """How many samples the feeds hold. Complete after one pass, as are the next two."""
        self.skipped: dict[str, str] = {}
        """Why each broken sample was left out, by name."""
        self.feed_samples: list[FeedSamples] = []
        self._seen: list[FeedSamples] = []
        self._reader = samples[0].format.reader(self.inputs, samples[0])

    def __len__(self) -> int:
        """The number of feeds: exact after one pass, and until then as if each file were one good sample."""
        batched = all(
            len(each.range.opt) == 4 for each in self.inputs if each.name in self._reader.normalisations
        )
        per_feed = least_batch(self.inputs) if batched else 1
        return len(self.feed_samples) or math.ceil(len(self.samples) / per_feed)

    def __iter__(self) -> Iterator[Feed]:
        return (feed for feed, _ in self.with_samples())

    def with_samples(self) -> Iterator[tuple[Feed, FeedSamples]]:
        return ((batch.arrays, batch.samples) for batch in self._batches(self._read_normalised))

    def pack(self, path: Path) -> int:
        """Write a sample file that reads back as exactly these feeds, and return their count."""
        return write_samples(path, map(self._packed, self._batches(self._read)))

    def pack_in_parts(self, path: Path, feeds: int) -> Iterator[list[FeedSamples]]:
        """Write the next so many feeds to `path`, and yield their samples, until all are done."""
        batches = self._batches(self._read)
        while count := write_samples(path, map(self._packed, islice(batches, feeds))):
            yield self._seen[-count:]

    @property
    def warnings(self) -> tuple[str, ...]:
        total = len(self.samples)
        skipped = [f"skipped {len(self.skipped)} of {total} samples: {self._skipped_in_words()}"]
        return (*(skipped if self.skipped else ()), *self._reader.warnings(total))

    def _packed(self, batch: Batch) -> dict[str, np.ndarray | Pixels]:
        pixels = {
            name: Pixels(batch.arrays[name], each) for name, each in self._reader.normalisations.items()
        }
        return {**batch.arrays, **pixels}

    def _skipped_in_words(self) -> str:
        return some_of((f"{name} ({why})" for name, why in self.skipped.items()), 10)

    def _batches(self, read: Callable[[Sample], list[Batch]]) -> Iterator[Batch]:
        pieces = map_in_order(read, self.samples, min(usable_cores(), _MOST_THREADS))
        found = self._seen = []
        for batch in gather(chain.from_iterable(pieces), self.inputs):
            found.append(batch.samples)
            yield self._with_constants(batch)
        if not found:
            raise InputError(
                f"none of the {len(self.samples)} samples can be read: {self._skipped_in_words()}; "
                "replace them"
            )
        self.feed_samples = found
        self.rows = sum(sample is not None for sample in chain.from_iterable(found))

    def _with_constants(self, batch: Batch) -> Batch:
        """Adds the inputs that have a fixed `value`, repeated for each row if their shape allows that."""
        arrays = dict(batch.arrays)
        for each in self.inputs:
            if each.name not in arrays:
                if not isinstance(each.value, tuple):
                    raise InputError(
                        f"{each} is a picture's size, but the samples are arrays; save it with them"
                    )
                batched = (len(batch.samples), *each.range.opt[1:])
                shape = batched if each.accepts(batched) else each.range.opt
                arrays[each.name] = np.resize(np.array(each.value, each.dtype), shape)
        return replace(batch, arrays=arrays)

    def _read(self, sample: Sample) -> list[Batch]:
        try:
            arrays = self._reader.read(sample)
        except BrokenSample as why:
            self.skipped[sample.name] = str(why)
            return []
        try:
            return into_rows(arrays, self.inputs, self._reader.as_read(sample))
        except InputError as error:
            raise InputError(f"sample {sample.name}: {error}") from None

    def _read_normalised(self, sample: Sample) -> list[Batch]:
        """Normalises on the reading threads, since the one thread that iterates would be the bottleneck."""
        batches = self._read(sample)
        for batch in batches:
            for name, normalisation in self._reader.normalisations.items():
                batch.arrays[name] = normalisation.apply(batch.arrays[name])
        return batches


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Like `Executor.map`, which would read all of `items` at once and keep every result."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="planforge")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
