"""Semantic segmentation: a photo's label is a mask, and the metric is the mean IoU over the classes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from planforge.datasets.formats import PICTURES
from planforge.datasets.inputs import picture_input
from planforge.datasets.labels.masks import IGNORED, Masks
from planforge.datasets.listing import Sample
from planforge.datasets.settings import ImageSettings
from planforge.datasets.sources import counted, some_of
from planforge.runtime.decoding.heads import Size
from planforge.runtime.decoding.maps import ClassMap
from planforge.runtime.decoding.masks import channels_last, pick_classes, with_background
from planforge.runtime.decoding.placement import Window, place
from planforge.runtime.decoding.scores import are_probabilities, probabilities
from planforge.runtime.errors import InputError
from planforge.tasks.counts import CountingEvaluator, Counts
from planforge.tasks.evaluator import Comparison, TaskSetup
from planforge.tasks.maps import choose_map
from planforge.tasks.metric import TaskMetric
from planforge.tasks.predictions import NEAR_MISS, Prediction

_LEAST_SHARE = 0.01  # of a photo, for a class to count as found in it


class Segmentation(CountingEvaluator):
    def __init__(self, setup: TaskSetup) -> None:
        super().__init__(setup)
        self._picture = picture_input(setup.inputs, "segment")
        self._image = self._picture.image or ImageSettings()
        self._map: ClassMap | None = None
        self._masks: Masks | None = None
        if setup.labels and (found := setup.samples[0].format) is not PICTURES:
            raise InputError(
                f"{setup.labels.path} labels pictures, but the dataset has {found.title}; "
                "give it the pictures, or remove `labels`"
            )

    def read(self, comparison: Comparison) -> list[Counts]:
        size = self._picture.picture_size(comparison.inputs[self._picture.name].shape)
        found = self._map or self._begin(comparison, size)
        sides = comparison.reference[found.output], comparison.candidate[found.output]
        if sides[0].shape != sides[1].shape:
            return []
        if len(self._picture.range.opt) == 3:
            sides = sides[0][None], sides[1][None]
        rows = zip(comparison.samples, *sides, strict=False)
        return [self._counts(sample, found, size, np.stack(pair)) for sample, *pair in rows if sample]

    def label_of(self, sample: Sample) -> np.ndarray | None:
        if self._masks and sample.size and sample.name in self._masks.files:
            return self._masks.read(sample.name, sample.size)
        return None

    def by_class(self, right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        return np.asarray(right / (predicted + true - right))

    def overall(self, right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        """Over the classes that occur, or one stray pixel would add a class to only one side's mean."""
        each = np.where(true > 0, self.by_class(right, predicted, true), 0)
        return np.asarray(each.sum(axis=-1) / (true > 0).sum(axis=-1))

    def estimated(self, records: Sequence[Counts], explain: bool) -> TaskMetric | None:
        return super().estimated(_of_found_classes(records), explain)

    def distortion(self, records: Sequence[Counts]) -> float:
        return super().distortion(_of_found_classes(records))

    def predictions(self, record: Counts) -> list[Prediction]:
        pixels = record.expected[1, 1]
        least = _LEAST_SHARE * pixels.sum()
        found = np.flatnonzero(pixels > NEAR_MISS * least).tolist()
        return [Prediction(self.class_name(index), bool(pixels[index] > least)) for index in found]

    def notes(self, records: Sequence[Counts]) -> Iterator[str]:
        if self._masks:
            yield from self._masks.notes()
            names = [sample.name for sample in self.setup.samples]
            if bare := [name for name in names if name not in self._masks.files]:
                yield (
                    f"mIoU leaves out {len(bare)} of {counted(len(names), 'photos')}, for want of a mask: "
                    f"{some_of(bare)}"
                )
            if self._image.resize == "crop":
                yield "mIoU counts only the part of each photo that `resize: crop` keeps"
        elif self._map and self._map.holds_indices:
            yield (
                f"{self._map.output} holds class indices and no scores, so the estimate counts every changed "
                "pixel as wrong, and is too high. Give the dataset masks as its `labels`"
            )

    def class_name(self, index: int) -> str:
        names = self.setup.settings.class_names
        return ("background", *names)[index] if len(names) == 1 else super().class_name(index)

    def _begin(self, comparison: Comparison, size: Size) -> ClassMap:
        outputs = {name: (array.shape, array.dtype.name) for name, array in comparison.reference.items()}
        self._map = choose_map(outputs, self._picture, size, self.setup.settings.class_count)
        self.outputs = (self._map.output,)
        if self.setup.labels:
            self._masks = Masks(self.setup.labels.by_sample, self._map.classes)
        return self._map

    def _counts(self, sample: Sample, found: ClassMap, size: Size, sides: np.ndarray) -> Counts:
        sides = channels_last(sides, found)
        is_normalised = are_probabilities(sides[0])
        sides = _indices(sides, found) if found.holds_indices else with_background(sides, is_normalised)
        photo = sample.size or size
        resize = self._image.resize if sample.size else "stretch"
        placed = place(resize, photo, size, self._image.crop_fraction)

        on_labels = None
        if (mask := self.label_of(sample)) is not None:
            mask = mask[_scaled(placed.source, photo, mask.shape)]
            picks = (pick_classes(side, placed, size, mask.shape) for side in sides)
            on_labels = np.array([_tally(each, mask, found.classes) for each in picks], np.int32)

        seen = sides[(slice(None), *_scaled(placed.target, size, sides.shape[1:3]))]
        seen = seen.reshape(2, -1, seen.shape[-1])
        if found.holds_indices:
            expected, moved = _expected_of_indices(seen[..., 0], found.classes)
        else:
            expected, moved = _expected_of_scores(seen, is_normalised)
        rows, columns = placed.source  # on labels, a photo weighs as much as it has pixels
        weight = (rows.stop - rows.start) * (columns.stop - columns.start) / seen.shape[1]
        return Counts(on_labels, (expected * weight).astype(np.float32), (moved * weight).astype(np.float32))


def _indices(sides: np.ndarray, found: ClassMap) -> np.ndarray:
    """What the candidate gives that is no class becomes the index after the last."""
    is_class = np.isin(sides, np.arange(found.classes))
    if not is_class[0].all():
        raise InputError(
            f"output {found.output!r} has one value for each pixel, and {sides[0][~is_class[0]][0]:g} is "
            f"not the index of one of the task's {found.classes} `classes`; correct them"
        )
    return np.where(is_class, sides, found.classes).astype(np.int32)


def _scaled(window: Window, size: Sequence[int], to: Sequence[int]) -> Window:
    """A window on a picture of `size`, on a copy of another size. It keeps at least a pixel."""
    spans = []
    for span, old, new in zip(window, size, to, strict=True):
        start = min(round(span.start * new / old), new - 1)
        spans.append(slice(start, max(round(span.stop * new / old), start + 1)))
    return spans[0], spans[1]


def _tally(picks: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    counted = truth != IGNORED
    picks, truth = picks[counted], truth[counted]
    rows = (picks[picks == truth], picks, truth)
    return np.array([np.bincount(row, minlength=classes)[:classes] for row in rows])


def _expected_of_indices(sides: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    expected = np.array([_tally(side, sides[0], classes) for side in sides])
    right, predicted, true = expected[1]
    return expected, predicted + true - 2 * right


def _expected_of_scores(sides: np.ndarray, is_normalised: bool) -> tuple[np.ndarray, np.ndarray]:
    """From [2, pixels, classes]."""
    before, after = (probabilities(side, is_normalised) for side in sides)
    pixels, classes = before.shape
    true = before.sum(axis=0, dtype=float)
    expected = [
        [
            np.bincount(picks, before[np.arange(pixels), picks], classes),
            np.bincount(picks, None, classes),
            true,
        ]
        for picks in sides.argmax(axis=-1)
    ]
    return np.array(expected), np.square(before - after).sum(axis=0, dtype=float)


def _of_found_classes(records: Sequence[Counts]) -> list[Counts]:
    """A softmax gives every class some probability. Those that the reference never picks are not there."""
    found = sum(each.expected[0, 1] for each in records) > 0
    return [replace(each, expected=each.expected * found, moved=each.moved * found) for each in records]
