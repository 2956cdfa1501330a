"""From a decoded picture to the pixels of one model input, for datasets and for `Predictor` alike."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from planforge.runtime.decoding.heads import Size
from planforge.runtime.decoding.placement import Placement, Resize, place
from planforge.runtime.messages import Shape
from planforge.runtime.opencv import opencv
from planforge.runtime.samples import Normalisation

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Picture = NDArray[Any]

_INTERPOLATIONS = {
    "linear": "INTER_LINEAR",
    "area": "INTER_AREA",
    "cubic": "INTER_CUBIC",
    "nearest": "INTER_NEAREST_EXACT",
}


@dataclass(frozen=True)
class Preprocessor:
    """Makes pictures fit one input. They come as [height, width, 3], in BGR."""

    shape: Shape
    """The input's, for one picture."""
    normalisation: Normalisation
    color: str
    resize: Resize
    interpolation: str
    pad: int
    crop_fraction: float
    scale: float

    @classmethod
    def of(cls, image: Mapping[str, Any], shape: Shape, dtype: str, axis: int) -> Preprocessor:
        """`image` is an input's whole `image` section. `axis` is the channels', counted from the end."""
        normalisation = Normalisation(dtype, axis)
        if np.dtype(dtype).kind == "f":
            mean, std = (
                tuple(values if len(values) == shape[axis] else values[:1])
                for values in (image["mean"], image["std"])
            )
            normalisation = replace(normalisation, scale=image["scale"], mean=mean, std=std)
        settings = ("color", "resize", "interpolation", "pad", "crop_fraction", "scale")
        one = (1, *shape[1:]) if len(shape) == 4 else shape
        return cls(one, normalisation, **{name: image[name] for name in settings})

    @property
    def size(self) -> Size:
        height, width = self.shape[-2:] if self.normalisation.axis == -3 else self.shape[-3:-1]
        return height, width

    @property
    def channels(self) -> int:
        return self.shape[self.normalisation.axis]

    def placement(self, photo: Size) -> Placement:
        return place(self.resize, photo, self.size, self.crop_fraction)

    def fitted(self, picture: Picture) -> Picture:
        """Brings a picture to the input's size, colours and layout, without normalising it."""
        picture = self._coloured(self.resized(picture))
        if self.normalisation.axis == -3:
            picture = picture.transpose(2, 0, 1)
        return np.ascontiguousarray(picture).reshape(self.shape)

    def resized(self, picture: Picture, out: Picture | None = None) -> Picture:
        """At the input's size, and still in BGR. `out` must be contiguous, and of the result's type."""
        picture = self._in_8_bit_range(picture)
        placed = self.placement(picture.shape[:2])
        canvas = np.empty((*self.size, 3), picture.dtype) if out is None else out
        rows, columns = placed.target
        canvas[: rows.start] = canvas[rows.stop :] = self.pad
        canvas[rows, : columns.start] = canvas[rows, columns.stop :] = self.pad
        cv2, window = opencv(), canvas[placed.target]
        interpolation = getattr(cv2, _INTERPOLATIONS[self.interpolation])
        result = cv2.resize(picture[placed.source], window.shape[1::-1], window, interpolation=interpolation)
        if result is not window:  # OpenCV makes an array of its own where it cannot write into a view
            window[...] = result
        return canvas

    def _in_8_bit_range(self, picture: Picture) -> Picture:
        """At the default `scale` of 255, maps 16-bit pixels to 0-255, as floats if the low bits matter."""
        dtype = np.dtype(self.normalisation.dtype)
        if picture.dtype == np.uint16 and (self.scale == 255 or dtype == np.uint8):
            high = (picture >> 8).astype(np.uint8)
            low = picture.astype(np.uint8)
            if dtype.kind != "f" or not low.any() or np.array_equal(low, high):
                return high
            return picture.astype(np.float32) / np.float32(257)
        return picture if picture.dtype == np.uint8 else picture.astype(np.float32)

    def _coloured(self, bgr: Picture) -> Picture:
        cv2 = opencv()
        if self.channels == 1 or self.color == "gray":
            return np.repeat(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)[..., None], self.channels, axis=2)
        return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)) if self.color == "rgb" else bgr
