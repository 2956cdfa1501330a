"""From a picture file to the pixels of one model input."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from planforge.runtime.errors import InputError
from planforge.runtime.files import LFS_POINTER
from planforge.runtime.preprocessing import Preprocessor
from planforge.runtime.samples import Feed

MAX_PIXELS = 250_000_000

_DAMAGED = "the picture is truncated or damaged"
_END_OF_JPEG = b"\xff\xd9"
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
        self._preprocessors = {each.name: preprocessor_for(each) for each in inputs if each.name in names}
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
            is_rescaled = picture.dtype == np.uint16 and preprocessor.scale == 255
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


def preprocessor_for(target: Input) -> Preprocessor:
    axis, settings = target.channel_axis, target.image or ImageSettings()
    if axis is None or np.dtype(target.dtype) in (np.bool_, np.int8):
        raise InputError(
            f"{target} cannot take pictures, which need numbers as NCHW or NHWC with 1 or 3 channels; "
            "give it a dataset of .npz files"
        )
    target.require_fitting_image()
    return Preprocessor.of(dict(settings), target.range.opt, target.dtype, axis)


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
