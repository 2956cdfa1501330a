"""Where an engine loses its task's metric: by class, and on which photos."""

from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from planforge.datasets.formats import PICTURES, format_of
from planforge.datasets.images import decode
from planforge.datasets.loader import BrokenSample
from planforge.planning.planner import Planner
from planforge.reports.overlay import DrawnBox, overlays
from planforge.reports.text import by_drop
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import sha256
from planforge.steps.accuracy import AccuracyFacts, TaskFacts, verdict_of
from planforge.store.manifest import Manifest
from planforge.tasks.metric import ClassScore, WorstPhoto

_SIDE = 400
"""Of the square that a drawing fits in, in the page's pixels."""
_JPEG_QUALITY = 70


@dataclass(frozen=True)
class Picture:
    """The page holds each one once, however many engines do badly on it."""

    id: str
    width: int
    height: int
    uri: str


@dataclass(frozen=True)
class Drawing:
    photo: WorstPhoto
    width: int
    height: int
    picture: Picture | None
    reference: list[DrawnBox]
    candidate: list[DrawnBox]


@dataclass(frozen=True)
class Losses:
    name: str
    task: TaskFacts
    notes: tuple[str, ...]
    classes: list[ClassScore]
    """Largest drop first."""
    drawings: list[Drawing]


class LossReader:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.pictures: dict[str, Picture] = {}
        """Those that the drawings so far use, by their files' digests."""

    def read(self, model: str, name: str, check: Manifest) -> Losses | None:
        """None for a model with no task. Raises DamagedRecordError."""
        facts = AccuracyFacts.of(check)
        if not (facts.task and (metric := verdict_of(self._planner.store, check).task)):
            return None
        digests = self._digests(check) if metric.worst else {}
        drawings = [self._drawing(model, photo, digests.get(photo.sample)) for photo in metric.worst]
        return Losses(name, facts.task, facts.notes, by_drop(metric.by_class), drawings)

    def _digests(self, check: Manifest) -> dict[str, str]:
        """Of the photos that were judged, by name. A sample with a file for each input has no one photo."""
        samples = self._planner.store.records.get(check.datasets["validation"])["samples"]
        return {
            sample["name"]: digest
            for sample in samples
            for digest in sample["files"].values()
            if len(sample["files"]) == 1
        }

    def _drawing(self, model: str, photo: WorstPhoto, digest: str | None) -> Drawing:
        scale = _SIDE / max(photo.size)
        height, width = (max(round(side * scale), 1) for side in photo.size)
        if digest and digest not in self.pictures and (path := self._find(model, digest)):
            with suppress(BrokenSample, PlanforgeError):
                self.pictures[digest] = Picture(
                    f"photo-{digest[:16]}", width, height, _uri(path, width, height)
                )
        reference, candidate = overlays(photo, scale)
        return Drawing(photo, width, height, self.pictures.get(digest or ""), reference, candidate)

    def _find(self, model: str, digest: str) -> str | None:
        """By content, since it may have been renamed. A remembered digest could be out of date."""
        with suppress(PlanforgeError, OSError):
            samples = self._planner.model(model).validation_data()[1]
            for path, file in samples.files.items() if samples else ():
                if file.sha256 == digest and format_of(path) is PICTURES and sha256(Path(path)) == digest:
                    return path
        return None


def _uri(path: str, width: int, height: int) -> str:
    picture = decode(path)
    if picture.dtype != np.uint8:
        picture = cv2.convertScaleAbs(picture.astype(np.float32), alpha=255 / (float(picture.max()) or 1))
    small = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    return f"data:image/jpeg;base64,{b64encode(jpeg.tobytes()).decode()}"
