"""Segmentation labels: for each photo, a picture whose pixels are class indices."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from PIL import Image, ImageOps

from planforge.datasets.images import decode
from planforge.datasets.loader import BrokenSample
from planforge.datasets.sources import counted, some_of
from planforge.runtime.errors import InputError

IGNORED = -1

_WHITE, _DEEP_WHITE = 255, 65535
_REMEDY = "save it as a grey or palette PNG whose pixels are class indices"


class Masks:
    """Reads a mask each time that it is asked for, so that none is kept."""

    def __init__(self, files: Mapping[str, str], classes: int) -> None:
        self.files = files
        self._classes = classes
        self._only_black_and_white: set[str] = set()

    def read(self, name: str, photo: tuple[int, int]) -> np.ndarray:
        """The class of each pixel, or `IGNORED`. The mask may be a scaled copy of the photo's size."""
        file = self.files[name]
        pixels = read_mask(file)
        _require_same_shape(file, pixels.shape[:2], photo)
        white = self._white(pixels)
        if (strays := pixels[~white & ((pixels < 0) | (pixels >= self._classes))]).size:
            raise InputError(self._beyond(file, np.unique(strays).tolist()))
        mask = pixels.astype(np.int32)
        if white.any():
            mask[white] = 1 if self._white_is_object else IGNORED
            if mask.max() <= 0:
                self._only_black_and_white.add(name)
        return mask

    def notes(self) -> Iterator[str]:
        names = self._only_black_and_white
        if names and (self._classes == 2 or len(names) > len(self.files) / 2):
            yield (
                f"{counted(len(names), 'masks')} {'holds' if len(names) == 1 else 'hold'} nothing but 0 and "
                f"255, and 255 counts as 'ignore': "
                f"{some_of(names)}. If it marks the object there, write the object's class index instead"
            )

    def _white(self, pixels: np.ndarray) -> np.ndarray:
        return np.isin(pixels, [each for each in (_WHITE, _DEEP_WHITE) if each >= self._classes])

    @cached_property
    def _white_is_object(self) -> bool:
        """One mask cannot tell: a photo without the object may still have pixels to ignore."""
        masks = map(read_mask, self.files.values())
        return self._classes == 2 and not any(mask.dtype != bool and (mask == 1).any() for mask in masks)

    def _beyond(self, file: str, values: list[int]) -> str:
        found = ", ".join(map(str, values[:5])) + (f", ... {values[-1]}" if len(values) > 5 else "")
        remedy = "number the classes as the model does, with 255 for pixels to ignore"
        if values == [self._classes]:
            remedy = f"if the masks count from 1, {remedy}"
        elif self._classes == 2 and len(values) > 16:
            remedy = "if its edges are soft, threshold it, and resize masks only by nearest neighbour"
        return (
            f"the mask {file} holds {found}, but the model's classes are 0 to {self._classes - 1}; {remedy}"
        )


def read_mask(file: str) -> np.ndarray:
    """Upright, and with the file's own values. A palette's colours play no part."""
    try:
        pixels = decode(file)
        with Image.open(file) as picture:
            if picture.format in ("JPEG", "MPO"):
                raise InputError(
                    f"the mask {file} is a JPEG, whose compression changes class indices; export it again, "
                    f"and {_REMEDY}"
                )
            if picture.mode in ("P", "1"):
                return np.asarray(ImageOps.exif_transpose(picture))
            if picture.mode in ("RGBA", "LA") and _is_cut_out(pixels, picture):
                raise InputError(f"the mask {file} has its shapes only in its transparency; {_REMEDY}")
    except (BrokenSample, OSError, ValueError, SyntaxError, Image.DecompressionBombError) as why:
        raise InputError(f"the mask {file} cannot be read: {why}; replace or remove it") from None
    grey = np.ascontiguousarray(pixels[..., 0])
    if (pixels[..., 1] != grey).any() or (pixels[..., 2] != grey).any():
        raise InputError(f"the mask {file} is in colour, which does not say what the classes are; {_REMEDY}")
    if grey.dtype.kind == "f" and (grey != grey.round()).any():
        raise InputError(f"the mask {file} holds fractions; {_REMEDY}")
    return grey


def _is_cut_out(pixels: np.ndarray, picture: Image.Image) -> bool:
    least, most = picture.getchannel("A").getextrema()
    return bool(least != most and pixels.min() == pixels.max())


def _require_same_shape(file: str, mask: tuple[int, ...], photo: tuple[int, int]) -> None:
    """But for the pixel that scaling rounds off."""
    if abs(mask[0] * photo[1] - mask[1] * photo[0]) >= max(*mask, *photo):
        remedy = "make it for this photo, at its size or a scaled copy of that"
        if mask == photo[::-1]:
            remedy = "the photo is turned upright by its EXIF tag, if it has one, so turn the mask to match"
        raise InputError(
            f"the mask {file} is {mask[1]} x {mask[0]}, but its photo is {photo[1]} x {photo[0]}; {remedy}"
        )
