"""Scoring a detector: its boxes go back to the photo, and are held against the labels or the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from planforge.datasets.inputs import picture_input, sizes_input
from planforge.datasets.labels.boxes import BoxLabels
from planforge.datasets.listing import FeedSamples, Sample
from planforge.datasets.settings import ImageSettings
from planforge.datasets.sources import counted, some_of
from planforge.runtime.decoding.boxes import Detections, Thresholds
from planforge.runtime.decoding.heads import DETECTIONS, Fit, Size
from planforge.runtime.decoding.placement import place
from planforge.runtime.decoding.readers import BoxReader, DetectionsReader, FunctionReader, HeadReader
from planforge.runtime.samples import Feed
from planforge.tasks.detect import coco
from planforge.tasks.detect.coco import MAP_CONFIDENCE, Evaluation, Truth
from planforge.tasks.detect.estimate import BEFORE_NMS, LEAST_SCORE, Moves, estimated_map, layer_distortion
from planforge.tasks.detect.labels import PairedLabels, read_box_labels
from planforge.tasks.detect.reader import reader_for
from planforge.tasks.evaluator import Comparison, Evaluator, TaskSetup
from planforge.tasks.metric import ClassScore, LostBoxes, NamedBox, TaskMetric, WorstPhoto, points
from planforge.tasks.predictions import NEAR_MISS, Prediction

_WORST_PHOTOS = 6
_NOTABLE_DROP = 0.001

_Side = list[list[Detections]]
"""Each picture's boxes after NMS, and then before it."""


@dataclass(frozen=True, eq=False)
class Photo:
    """Boxes are in the photo's pixels."""

    name: str
    size: Size
    truth: Truth | None
    reference: Detections
    candidate: Detections
    moves: Moves
    cut: "Photo | None" = None
    """Under `task.in_engine`, the same with the FP32 model's best `max_boxes` as the candidate."""


class Detection(Evaluator[Photo]):
    def __init__(self, setup: TaskSetup) -> None:
        super().__init__(setup)
        self._picture = picture_input(setup.inputs, "detect")
        # Only mAP on labels reads the thousands of unlikely boxes, whose NMS would slow a search.
        least = MAP_CONFIDENCE if setup.labels else min(LEAST_SCORE, NEAR_MISS * setup.settings.confidence)
        self._thresholds = Thresholds(least, setup.settings.iou, setup.settings.max_boxes)
        self._reader: BoxReader | None = None
        self._fit: Fit | None = None
        self._own_labels = read_box_labels(setup.labels, setup.samples) if setup.labels else None

    def read(self, comparison: Comparison) -> list[Photo]:
        size = self._picture.picture_size(comparison.inputs[self._picture.name].shape)

        def side(reader: BoxReader, outputs: Feed) -> _Side:
            return [
                reader.boxes(comparison.inputs, outputs, size, each)
                for each in (self._thresholds, BEFORE_NMS)
            ]

        reader = self._reader = self._reader or self._first_reader(comparison, size)
        if "boxes" not in comparison.memo:
            exact = replace(reader, is_exact=True) if isinstance(reader, FunctionReader) else reader
            comparison.memo["boxes"] = side(exact, comparison.reference)
        reference, candidate = comparison.memo["boxes"], side(reader, comparison.candidate)
        if not (comparison.fit and comparison.undecoded):
            return self._photos(comparison.samples, size, reference, candidate)
        whole = side(HeadReader(comparison.fit, sizes_input(self.setup.inputs)), comparison.undecoded)
        photos, cuts = (
            self._photos(comparison.samples, size, whole, each) for each in (candidate, reference)
        )
        return [replace(photo, cut=cut) for photo, cut in zip(photos, cuts, strict=True)]

    def label_of(self, sample: Sample) -> np.ndarray | None:
        truth = self._truth(sample)
        return np.column_stack([truth.boxes, truth.classes])[~truth.crowd] if truth else None

    def measured(self, records: Sequence[Photo], explain: bool) -> TaskMetric | None:
        photos = [photo for photo in records if photo.truth]
        truths = [photo.truth for photo in photos if photo.truth]
        if all(truth.crowd.all() for truth in truths):
            return None
        before, after = (Evaluation(truths, side) for side in _sides(photos))
        metric = TaskMetric(self.task.title, before.mean_ap, after.mean_ap, len(photos))
        if not explain:
            return metric
        support = np.bincount(np.concatenate([truth.classes[~truth.crowd] for truth in truths]))
        by_class = tuple(
            ClassScore(self.class_name(key), value, after.by_class[key], int(support[key]))
            for key, value in before.by_class.items()
        )
        interval = coco.drop_interval(before, after)
        return replace(metric, interval=interval, by_class=by_class, worst=self._worst(photos, truths))

    def estimated(self, records: Sequence[Photo], explain: bool) -> TaskMetric | None:
        metric = estimated_map([photo.moves for photo in records], self.task.title, explain)
        if not (metric and explain):
            return metric
        confidence = self.setup.settings.confidence
        truths = [Truth.from_detections(photo.reference, confidence) for photo in records]
        return replace(metric, worst=self._worst(records, truths))

    def distortion(self, records: Sequence[Photo]) -> float:
        return layer_distortion([photo.moves for photo in records])

    def predictions(self, record: Photo) -> list[Prediction]:
        confidence = self.setup.settings.confidence
        found = record.candidate.above(NEAR_MISS * confidence)
        boxes = np.nan_to_num(found.boxes).round().astype(int).tolist()
        rows = zip(found.classes.tolist(), found.scores.tolist(), boxes, strict=True)
        return [Prediction(self.class_name(key), score >= confidence, tuple(box)) for key, score, box in rows]

    def lost_boxes(self, records: Sequence[Photo]) -> LostBoxes:
        return coco.lost_boxes(*_sides(records), self.setup.settings.confidence)

    def notes(self, records: Sequence[Photo]) -> Iterator[str]:
        if self._paired:
            yield from self._paired.notes()
        if self._labels and (bare := [photo.name for photo in records if not photo.truth]):
            yield (
                f"mAP leaves out {len(bare)} of {counted(len(records), 'photos')}, which "
                f"{self._labels.path.name} does not list: {some_of(bare)}"
            )
        if cuts := [photo.cut for photo in records if photo.cut]:
            alone = self.measured(cuts, explain=False) or self.estimated(cuts, explain=False)
            if alone and alone.drop >= _NOTABLE_DROP:
                yield (
                    f"keeping only the best {self.setup.settings.max_boxes} boxes before NMS costs even the "
                    f"FP32 model {points(alone.drop)} points, which count in the drop. Raise "
                    "`task.max_boxes` to win them back"
                )

    def class_name(self, index: int) -> str:
        return (self._labels.names.get(index) if self._labels else None) or super().class_name(index)

    def _first_reader(self, comparison: Comparison, size: Size) -> BoxReader:
        if comparison.fit:
            self._fit, self.outputs = comparison.fit, (DETECTIONS,)
            return DetectionsReader(comparison.fit.head)
        setup, outputs = self.setup, comparison.reference
        reader = reader_for(setup.settings, setup.inputs, self._picture, outputs, size, setup.metadata)
        self._fit = reader.fit if isinstance(reader, HeadReader) else None
        self.outputs = self._fit.outputs if self._fit else tuple(outputs)
        return reader

    def _photos(self, samples: FeedSamples, size: Size, first: _Side, second: _Side) -> list[Photo]:
        image, photos = self._picture.image or ImageSettings(), []
        for sample, *found in zip(samples, first[0], second[0], first[1], second[1], strict=False):
            if sample:
                placed = place(image.resize, own := sample.size or size, size, image.crop_fraction)
                reference, candidate, *before_nms = map(placed.to_photo, found)
                if self._paired:
                    self._paired.require_known(reference)
                moves = Moves.of((reference, candidate), before_nms)
                photos.append(Photo(sample.name, own, self._truth(sample), reference, candidate, moves))
        return photos

    @cached_property
    def _paired(self) -> PairedLabels | None:
        """Only the model's first outputs show how many classes it has."""
        return PairedLabels(self._own_labels, self.setup.settings, self._fit) if self._own_labels else None

    @property
    def _labels(self) -> BoxLabels | None:
        return self._paired.labels if self._paired else None

    def _truth(self, sample: Sample) -> Truth | None:
        if not (self._labels and sample.size and sample.name in self._labels.boxes):
            return None
        return Truth.from_labels(self._labels.in_pixels(sample.name, sample.size))

    def _worst(self, photos: Sequence[Photo], truths: Sequence[Truth]) -> tuple[WorstPhoto, ...]:
        worse = coco.worst_photos(truths, *_sides(photos), self.setup.settings.confidence)
        return tuple(
            WorstPhoto(
                (photo := photos[each.index]).name,
                photo.size,
                each.missed,
                each.false,
                self._named(photo.reference),
                self._named(photo.candidate),
            )
            for each in worse[:_WORST_PHOTOS]
        )

    def _named(self, found: Detections) -> tuple[NamedBox, ...]:
        shown = found.above(self.setup.settings.confidence)
        rows = zip(shown.classes.tolist(), shown.scores.tolist(), shown.boxes.round().tolist(), strict=True)
        return tuple(NamedBox(self.class_name(key), round(score, 3), tuple(box)) for key, score, box in rows)


def _sides(photos: Sequence[Photo]) -> tuple[list[Detections], list[Detections]]:
    return [photo.reference for photo in photos], [photo.candidate for photo in photos]
