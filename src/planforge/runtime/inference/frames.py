"""Filling a released engine's inputs from frames."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from planforge.runtime.errors import InputError
from planforge.runtime.inference.engine import Engine
from planforge.runtime.inference.release import Entry
from planforge.runtime.opencv import opencv
from planforge.runtime.preprocessing import Preprocessor
from planforge.runtime.samples import Feed

_TO_BGR = {1: "COLOR_GRAY2BGR", 4: "COLOR_BGRA2BGR"}


def as_bgr(frame: Any) -> np.ndarray:
    if not isinstance(frame, np.ndarray):
        found = (
            "None, which is what OpenCV gives when it cannot read" if frame is None else type(frame).__name__
        )
        raise InputError(f"A frame must be a NumPy array, as cv2.imread gives, but this is {found}.")
    channels = frame.shape[2] if frame.ndim == 3 else 1 if frame.ndim == 2 else None
    if frame.dtype not in (np.uint8, np.uint16) or channels not in (1, 3, 4) or not frame.size:
        raise InputError(
            "A frame must be uint8 or uint16 [height, width, 3] in BGR, or else gray or BGRA, but this is "
            f"{frame.dtype} {list(frame.shape)}."
        )
    return frame if channels == 3 else opencv().cvtColor(frame, getattr(opencv(), _TO_BGR[channels]))


def picture_of(entry: Entry) -> str:
    """The input that takes the frames. The release must say how, and give every other input's value."""
    pictures, values = list(entry["preprocessing"]), entry.get("values", {})
    if not pictures:
        raise InputError(
            "its release does not say how a frame becomes an input. Give the input an `image` section, and "
            "release it again"
        )
    if len(pictures) > 1:
        raise InputError(f"it takes a picture as each of {', '.join(pictures)}. Use planforge.Engine")
    if unfilled := [each["name"] for each in entry["inputs"] if each["name"] not in (*pictures, *values)]:
        raise InputError(
            f"it has no value for the input {unfilled[0]!r}. Give that input a `value`, and release it again"
        )
    return str(pictures[0])


class FrameFeeder:
    """Frames are resized to the size that the engine is tuned for, into pinned memory that is used again."""

    def __init__(self, engine: Engine, entry: Entry) -> None:
        self.picture = name = picture_of(entry)
        self._engine, self._values, image = engine, entry.get("values", {}), entry["preprocessing"][name]
        self._dtypes = {spec.name: spec.dtype for spec in engine.inputs}
        self._shape = shape = engine.profiles[0][name].opt
        self.model_axis = -3 if image["channels"] == "first" else -1
        """Where the model has its channels, whatever the engine takes."""
        self.is_batched = len(shape) == 4
        if image.get("in_engine"):
            self.preprocessor = Preprocessor.of({**image, "color": "bgr"}, shape, "uint8", -1)
        else:
            self.preprocessor = Preprocessor.of(image, shape, self._dtypes[name], self.model_axis)
        wanted = self.preprocessor.color, self.preprocessor.channels, self.preprocessor.normalisation.axis
        self._takes_bytes = self._dtypes[name] == "uint8"
        self._takes_frames = self._takes_bytes and wanted == ("bgr", 3, -1)
        self._batches = [
            (sizes.min[0], sizes.max[0]) if self.is_batched else (1, 1)
            for sizes in (profile[name] for profile in engine.profiles)
            if all(low <= size <= high for low, size, high in zip(sizes.min[-3:], shape[-3:], sizes.max[-3:]))
        ]
        self.most = max(most for _, most in self._batches)
        """How many frames fit in one call."""
        self._pinned: np.ndarray = np.empty(0)

    def feed(self, frames: Sequence[np.ndarray]) -> Feed:
        """Good until the next. Where the engine takes no batch so small, the last rows are stale."""
        rows = min(max(least, len(frames)) for least, most in self._batches if len(frames) <= most)
        if len(self._pinned) < rows:
            self._pinned = self._allocate(rows)
        for frame, row in zip(frames, self._pinned):
            self._fill(row, frame)
        feed = {name: self._value(name, frames, rows) for name in self._values}
        feed[self.picture] = self._pinned[:rows] if self.is_batched else self._pinned[0]
        return feed

    def _allocate(self, rows: int) -> np.ndarray:
        shape = (rows, *self._shape[1:]) if self.is_batched else self._shape
        pinned = self._engine.pinned_inputs({self.picture: shape})[self.picture]
        pinned[...] = 0
        return pinned.reshape(rows, *shape[-3:])

    def _fill(self, row: np.ndarray, frame: np.ndarray) -> None:
        preprocessor = self.preprocessor
        if self._takes_frames:
            preprocessor.resized(frame, out=row)
        else:
            pixels = preprocessor.fitted(frame).reshape(row.shape)
            row[...] = pixels if self._takes_bytes else preprocessor.normalisation.apply(pixels)

    def _value(self, name: str, frames: Sequence[np.ndarray], rows: int) -> np.ndarray:
        """Repeated for each row, if the input's shape allows that."""
        value, ranges = self._values[name], [profile[name] for profile in self._engine.profiles]
        if isinstance(value, str):
            value = [frame.shape[1::-1] if value == "image_size" else frame.shape[:2] for frame in frames]
        best = ranges[0].opt
        has_rows = best and any(each.min[0] <= rows <= each.max[0] for each in ranges)
        return np.resize(np.array(value, self._dtypes[name]), (rows, *best[1:]) if has_rows else best)
