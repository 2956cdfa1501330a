"""`planforge.Predictor`: frames in and results out, with a release's own preprocessing and decoding."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable, Generic, Sequence, TypeVar, overload

import numpy as np

from planforge.runtime.decoding.boxes import Thresholds
from planforge.runtime.decoding.heads import Detector, Size, choose_head
from planforge.runtime.decoding.maps import find_map
from planforge.runtime.decoding.masks import channels_last, pick_classes, with_background
from planforge.runtime.decoding.readers import BoxReader, DetectionsReader, FunctionReader, HeadReader
from planforge.runtime.decoding.scores import are_probabilities, class_output, probabilities
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded
from planforge.runtime.inference.engine import MAX_GRAPHS, Engine
from planforge.runtime.inference.frames import FrameFeeder, as_bgr, picture_of
from planforge.runtime.inference.release import Entry, find_model
from planforge.runtime.inference.results import UNSEEN, ClassifyResult, DetectResult, SegmentResult
from planforge.runtime.opencv import opencv
from planforge.runtime.samples import Feed

Result = TypeVar("Result")
Decode = Callable[[Feed, Size], Any]

_TASKS = ("classify", "detect", "segment")


class Predictor(Generic[Result]):
    """A released model on a GPU. Any thread may call it; calls take turns.

        with Predictor("/opt/models/detector/current") as detect:
            found = detect(cv2.imread("street.jpg"))

    `release`, `device`, `model` and `max_graphs` are as for `Engine`. `confidence`, `iou` and `max_boxes`
    replace a detector's own. `decode` is the function that its `task` names, if it names one.
    """

    def __init__(
        self,
        release: str | os.PathLike[str],
        device: int = 0,
        *,
        model: str | None = None,
        confidence: float | None = None,
        iou: float | None = None,
        max_boxes: int | None = None,
        decode: Decode | None = None,
        max_graphs: int = MAX_GRAPHS,
    ) -> None:
        plan, entry = find_model(expanded(release), model)
        given = {"confidence": confidence, "iou": iou, "max_boxes": max_boxes, "decode": decode}
        given = {name: value for name, value in given.items() if value is not None}
        try:
            self._entry = entry = _usable(entry, given)
        except InputError as error:
            raise InputError(f"Predictor cannot use {plan.engine}: {error}.") from None
        task = {**entry["task"], **given}
        self.task: str = task["type"]
        names = entry.get("classes") or (task["classes"] if isinstance(task.get("classes"), list) else ())
        self._class_count = len(names) or task.get("classes")
        has_background = self.task == "segment" and len(names) == 1
        self.class_names: tuple[str, ...] = ("background", *names) if has_background else tuple(names)
        self._thresholds = _thresholds(task) if self.task == "detect" else Thresholds()
        opencv()
        self.engine = Engine(plan, device, max_graphs=max_graphs)
        self._feeder, self._lock = FrameFeeder(self.engine, entry), threading.Lock()
        self._reader: BoxReader | None = None
        if decode:
            self._reader = FunctionReader(decode, "`decode`", self._feeder.picture)
        elif entry.get("decodes"):
            self._reader = DetectionsReader(entry["decodes"])

    @overload
    def __call__(self, frames: np.ndarray) -> Result: ...

    @overload
    def __call__(self, frames: Sequence[np.ndarray]) -> list[Result]: ...

    def __call__(self, frames: Any) -> Any:
        """The result for one BGR frame, or a list of them for a list of frames. Their sizes may differ."""
        if not isinstance(frames, (list, tuple)):
            return self([frames])[0]
        pictures, most = [as_bgr(frame) for frame in frames], self._feeder.most
        results: list[Any] = []
        with self._lock:
            for start in range(0, len(pictures), most):
                batch = pictures[start : start + most]
                feed = self._feeder.feed(batch)
                results += self._read(feed, self.engine.infer(feed, copy=False), batch)
        return results

    def _read(self, inputs: Feed, outputs: Feed, frames: Sequence[np.ndarray]) -> Sequence[Any]:
        if self.task == "detect":
            return self._detect(inputs, outputs, frames)
        return self._classify(outputs, frames) if self.task == "classify" else self._segment(outputs, frames)

    def _detect(self, inputs: Feed, outputs: Feed, frames: Sequence[np.ndarray]) -> list[DetectResult]:
        preprocessor = self._feeder.preprocessor
        self._reader = self._reader or self._head_reader(outputs)
        found = self._reader.boxes(inputs, outputs, preprocessor.size, self._thresholds)
        placed = (
            preprocessor.placement(frame.shape[:2]).to_photo(each) for frame, each in zip(frames, found)
        )
        return [DetectResult(each.boxes, each.scores, each.classes, self.class_names) for each in placed]

    def _head_reader(self, outputs: Feed) -> HeadReader:
        """The first outputs show the shapes that the engine leaves open."""
        entry, shapes = self._entry, {name: array.shape for name, array in outputs.items()}
        detector = Detector(
            shapes, self._feeder.preprocessor.size, self._class_count, entry.get("metadata") or {}
        )
        sizes = next((spec.name for spec in self.engine.inputs if spec.name != self._feeder.picture), None)
        return HeadReader(choose_head(detector, entry["task"].get("head")), sizes)

    def _classify(self, outputs: Feed, frames: Sequence[np.ndarray]) -> list[ClassifyResult]:
        name = class_output(outputs)
        if name is None:
            raise InputError(
                f"No output holds classes or their scores: {', '.join(outputs)}. Correct `task`."
            )
        rows = outputs[name].reshape(len(outputs[name]), -1)[: len(frames)]
        if rows.dtype.kind != "f":
            return [ClassifyResult(int(row[0]), None, self.class_names) for row in rows]
        return [
            ClassifyResult(int(row.argmax()), probabilities(row, are_probabilities(row)), self.class_names)
            for row in rows
        ]

    def _segment(self, outputs: Feed, frames: Sequence[np.ndarray]) -> list[SegmentResult]:
        feeder, size, results = self._feeder, self._feeder.preprocessor.size, []
        types = {name: (array.shape, array.dtype.name) for name, array in outputs.items()}
        found = find_map(types, size, self._class_count, feeder.is_batched, feeder.model_axis)
        maps = outputs[found.output] if feeder.is_batched else outputs[found.output][None]
        for frame, own in zip(frames, channels_last(maps, found)):
            channels = (
                own.astype(np.int32) if found.holds_indices else with_background(own, are_probabilities(own))
            )
            placed, mask = (
                feeder.preprocessor.placement(frame.shape[:2]),
                np.full(frame.shape[:2], UNSEEN, np.int32),
            )
            mask[placed.source] = pick_classes(channels, placed, size, mask[placed.source].shape)
            results.append(SegmentResult(mask, self.class_names))
        return results

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Predictor[Result]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Predictor({str(self.engine.plan.engine)!r}, device={self.engine.device})"


def _usable(entry: Entry | None, given: dict[str, Any]) -> Entry:
    if entry is None:
        raise InputError(
            "only a release tells its preprocessing and task. Name the folder that `planforge deploy` or "
            "`planforge export` wrote, or call it with planforge.Engine"
        )
    task = entry.get("task")
    if not task:
        raise InputError("its release names no task. Give the model a `task`, and release it again")
    if task["type"] not in _TASKS:
        raise InputError(f"its task is {task['type']}, which takes no frames. Call it with planforge.Engine")
    picture_of(entry)
    if given and task["type"] != "detect":
        raise InputError(f"`{next(iter(given))}` applies to detect, not to {task['type']}. Remove it")
    if task.get("decode") and "decode" not in given:
        raise InputError(
            f"its outputs are read by {task['decode']}, and a release holds no Python. Import that function, "
            "and pass it as `decode`"
        )
    return entry


def _thresholds(task: dict[str, Any]) -> Thresholds:
    chosen = Thresholds(task["confidence"], task["iou"], task["max_boxes"])
    if not (0 <= chosen.confidence < 1 and 0 < chosen.iou <= 1 and chosen.max_boxes >= 1):
        raise InputError(
            f"`confidence` and `iou` run from 0 to 1, and `max_boxes` from 1, but they are "
            f"{chosen.confidence}, {chosen.iou} and {chosen.max_boxes}."
        )
    return chosen
