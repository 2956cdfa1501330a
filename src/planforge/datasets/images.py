"""From a picture file to the pixels of one model input."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import (
    BmpImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from planforge.datasets.inputs import Input
from planforge.datasets.listing import ONLY_FILE, Sample
from planforge.datasets.loader import BrokenSample, Reader
from planforge.datasets.settings import ImageSettings
from planforge.datasets.sources import some_of
from planforge.runtime.decoding.placement import place
from planforge.runtime.errors import InputError
from planforge.runtime.files import LFS_POINTER
from planforge.runtime.samples import Feed, Normalisation

MAX_PIXELS = 250_000_000

_DAMAGED = "the picture is truncated or damaged"
_END_OF_JPEG = b"\xff\xd9"
_INTERPOLATIONS = {
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "cubic": cv2.INTER_CUBIC,
    "nearest": cv2.INTER_NEAREST_EXACT,
}
# Opened directly, because `Image.open` applies a lower, process-wide pixel limit of its own.
_HEADER_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"\x89P": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
    **dict.fromkeys((b"P2", b"P3", b"P5", b"P6"), PpmImagePlugin.PpmImageFile),
}

Picture = NDArray[Any]


class PictureReader(Reader):
    """Decodes and resizes pictures. Their pixels are normalised later, since they travel best as bytes."""

    def __init__(self, inputs: Sequence[Input], first: Sample) -> None:
        super().__init__(inputs, first)
        names = sorted(each.name for each in inputs if each.value is None)
        if ONLY_FILE in first.files and len(names) != 1:
            raise InputError(
                f"the model has {len(names)} inputs ({', '.join(names)}), but a sample is one picture; "
                "give the others a `value`, give the dataset's `path` a folder per input, or use .npz files"
            )
        self._preprocessors = {
            each.name: Preprocessor.for_input(each) for each in inputs if each.name in names
        }
        self.normalisations = {name: each.normalisation for name, each in self._preprocessors.items()}
        self._deep: dict[str, str] = {}
        self._sizes: dict[str, tuple[int, int]] = {}

    def read(self, sample: Sample) -> Feed:
        only, arrays = sample.files.get(ONLY_FILE), {}
        for name, preprocessor in self._preprocessors.items():
            try:
                picture = decode(only or sample.files[name])
            except BrokenSample as why:
                raise BrokenSample(why if only else f"for {name}, {why}") from None
            arrays[name] = preprocessor.fitted(picture)
            self._sizes.setdefault(sample.name, picture.shape[:2])
            is_rescaled = picture.dtype == np.uint16 and preprocessor.settings.scale == 255
            if picture.dtype != np.uint8 and not is_rescaled:
                self._deep[sample.name] = f"{picture.min():g} to {picture.max():g}"
        for each in (each for each in self.inputs if isinstance(each.value, str)):
            size = picture.shape[1::-1] if each.value == "image_size" else picture.shape[:2]
            arrays[each.name] = np.array(size, each.dtype, ndmin=len(each.range.opt))
        return arrays

    def as_read(self, sample: Sample) -> Sample:
        return replace(sample, size=self._sizes[sample.name])

    def warnings(self, total: int) -> Iterator[str]:
        if self._deep:
            yield (
                f"{len(self._deep)} of {total} pictures have more than 8 bits, and `scale` divides their own "
                f"values: {some_of(f'{name} ({values})' for name, values in self._deep.items())}"
            )


@dataclass(frozen=True)
class Preprocessor:
    """Makes pictures fit one input."""

    settings: ImageSettings
    shape: tuple[int, ...]
    """The shape of one picture: the input's opt shape, with a batch size of one."""
    normalisation: Normalisation

    @classmethod
    def for_input(cls, target: Input) -> Self:
        axis, best = target.channel_axis, target.range.opt
        if axis is None or np.dtype(target.dtype) in (np.bool_, np.int8):
            raise InputError(
                f"{target} cannot take pictures, which need numbers as NCHW or NHWC with 1 or 3 channels; "
                "give it a dataset of .npz files"
            )
        settings = target.image or ImageSettings()
        shape = (1, *best[1:]) if len(best) == 4 else best
        return cls(settings, shape, _normalisation(target, axis, settings))

    def fitted(self, picture: Picture) -> Picture:
        """Brings a decoded picture to the input's size, colours and layout, without normalising it."""
        axis = self.normalisation.axis
        height, width = self.shape[-2:] if axis == -3 else self.shape[-3:-1]
        picture = self._coloured(self._resized(self._in_8_bit_range(picture), width, height))
        if axis == -3:
            picture = picture.transpose(2, 0, 1)
        return np.ascontiguousarray(picture).reshape(self.shape)

    def _in_8_bit_range(self, picture: Picture) -> Picture:
        """At the default `scale` of 255, maps 16-bit pixels to 0-255, as floats if the low bits matter."""
        dtype = np.dtype(self.normalisation.dtype)
        if picture.dtype == np.uint16 and (self.settings.scale == 255 or dtype == np.uint8):
            high = (picture >> 8).astype(np.uint8)
            low = picture.astype(np.uint8)
            if dtype.kind != "f" or not low.any() or np.array_equal(low, high):
                return high
            return picture.astype(np.float32) / np.float32(257)
        return picture if picture.dtype == np.uint8 else picture.astype(np.float32)

    def _coloured(self, bgr: Picture) -> Picture:
        channels = self.shape[self.normalisation.axis]
        if channels == 1 or self.settings.color == "gray":
            return cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)[..., None].repeat(channels, axis=2)
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if self.settings.color == "rgb" else bgr

    def _resized(self, picture: Picture, width: int, height: int) -> Picture:
        placed = place(self.settings.resize, picture.shape[:2], (height, width), self.settings.crop_fraction)
        if not self.settings.resize.startswith("letterbox"):
            return self._stretched(picture[placed.source], width, height)
        canvas = np.full((height, width, 3), self.settings.pad, picture.dtype)
        window = canvas[placed.target]
        window[:] = self._stretched(picture, window.shape[1], window.shape[0])
        return canvas

    def _stretched(self, picture: Picture, width: int, height: int) -> Picture:
        interpolation = _INTERPOLATIONS[self.settings.interpolation]
        return cv2.resize(picture, (width, height), interpolation=interpolation)


def decode(path: str) -> Picture:
    """The picture as upright BGR at its own depth, whatever its format and channels."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise BrokenSample(error.strerror) from None
    header = _header(data)
    width, height = header.size if header else (0, 0)
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{path} has {width} x {height} pixels, above the limit of {MAX_PIXELS:,}; "
            "scale it down or remove it"
        )
    try:
        picture = _pixels(data, header)
    except (cv2.error, OSError, ValueError, Image.DecompressionBombError):
        picture = None
    if picture is None:
        raise BrokenSample(_DAMAGED)
    return picture


def is_deep(path: str) -> bool:
    try:
        return bool(decode(path).dtype != np.uint8)
    except (BrokenSample, InputError):  # the step that reads it will say what is wrong
        return False


def _pixels(data: bytes, header: Image.Image | None) -> Picture | None:
    is_plain_tiff = isinstance(header, TiffImagePlugin.TiffImageFile) and header.tag_v2.get(258, (8,))[0] <= 8
    if header and is_plain_tiff and header.mode in ("RGBA", "LA"):  # OpenCV would darken it by its alpha
        return cv2.cvtColor(np.asarray(header.convert("RGB")), cv2.COLOR_RGB2BGR)
    picture = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    return picture if picture is None or picture.ndim == 3 else np.repeat(picture[..., None], 3, axis=2)


def _header(data: bytes) -> Image.Image | None:
    """Pillow's view of the file, which gives the size before decoding. None for a TIFF only OpenCV reads."""
    if data.startswith(LFS_POINTER):
        raise BrokenSample("it is a Git LFS pointer; run `git lfs pull`")
    reader = _HEADER_READERS.get(data[:2])
    if reader is None:
        raise BrokenSample("it is not a JPEG, PNG, BMP, WebP, TIFF or PPM picture" if data else "it is empty")
    try:
        header = reader(file := io.BytesIO(data))
    except (OSError, SyntaxError, ValueError) as error:
        if str(error) == "unknown pixel mode":
            return None
        raise BrokenSample(_DAMAGED) from None
    # Some releases of OpenCV make up the rest of a JPEG that has no end.
    if header.format == "JPEG" and data.rfind(_END_OF_JPEG) < file.tell():
        raise BrokenSample(_DAMAGED)
    return header


def _normalisation(target: Input, axis: int, settings: ImageSettings) -> Normalisation:
    channels = target.range.opt[axis]
    for key, values in (("mean", settings.mean), ("std", settings.std)):
        if len(set(values)) > 1 and len(values) != channels:
            raise InputError(
                f"{target} has {channels} channel(s), but its `{key}` has {len(values)} values; "
                "give one value, or one per channel"
            )
    if np.dtype(target.dtype).kind == "f":
        mean, std = (
            values if len(values) == channels else values[:1] for values in (settings.mean, settings.std)
        )
        return Normalisation(target.dtype, axis, settings.scale, mean, std)
    if settings.scale not in (1, 255) or set(settings.mean) != {0} or set(settings.std) != {1}:
        raise InputError(
            f"{target} takes pixels as they are; remove `scale`, `mean` and `std` from its `image`"
        )
    return Normalisation(target.dtype, axis)
