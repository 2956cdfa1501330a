"""The file that carries samples to a worker, and outputs back.

After a first line that names the format, each sample is a line of JSON that describes its arrays, then their
bytes. A last line marks the end, so that a file cut short cannot pass for a smaller dataset.
"""

from __future__ import annotations

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Callable, Dict, Iterable, Iterator, Mapping

import numpy as np

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import replacing

if TYPE_CHECKING:
    from numpy.typing import NDArray

Feed = Dict[str, "NDArray[Any]"]
"""One sample: an array, with its batch dimension, for each input or output."""

_FIRST_LINE = b"planforge samples 1\n"
_LAST_LINE = b"end\n"
_LONGEST_LINE = 1 << 24
_NUMBER_KINDS = "biuf"


@dataclass(frozen=True)
class Normalisation:
    """`(pixel / scale - mean) / std`, with the channels along `axis`, which counts from the end."""

    dtype: str
    axis: int
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        # Each step is one correctly rounded float32 operation, so every machine gets the same bits.
        per_channel = (-1,) + (1,) * (-self.axis - 1)
        values = pixels.astype(np.float32, order="C")
        values /= np.float32(self.scale)
        values -= np.array(self.mean, np.float32).reshape(per_channel)
        values /= np.array(self.std, np.float32).reshape(per_channel)
        return values.astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Pixels:
    """An image input before normalisation. As uint8 it is a quarter of its size as floats."""

    data: NDArray[Any]
    normalisation: Normalisation


def write_samples(path: Path, feeds: Iterable[Mapping[str, NDArray[Any] | Pixels]]) -> int:
    """Write `feeds` as they come and return their count. If they raise, no file is left."""
    count = 0
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(_FIRST_LINE)
        for feed in feeds:
            entries = [_entry(name, feed[name]) for name in sorted(feed)]
            file.write(json.dumps([header for header, _ in entries], separators=(",", ":")).encode() + b"\n")
            for _, array in entries:
                file.write(array.tobytes())
            count += 1
        file.write(_LAST_LINE)
    return count


def read_samples(path: Path) -> Iterator[Feed]:
    """Yield each sample of a sample file. No two samples share memory."""
    return _scan(path, _read_array)


def count_samples(path: Path) -> int:
    """How many samples a sample file holds, without reading their arrays. Damage is left for the reader."""
    count = 0
    with suppress(PlanforgeError):
        for _ in _scan(path, _skip_array):
            count += 1
    return count


def _scan(path: Path, read: Callable[[BinaryIO, dict[str, Any]], Any]) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        try:
            if file.readline(len(_FIRST_LINE)) != _FIRST_LINE:
                raise ValueError("it does not start like one")
            while (line := file.readline(_LONGEST_LINE)) != _LAST_LINE:
                if not line.endswith(b"\n"):
                    raise ValueError("it ends early")
                yield {header["name"]: read(file, header) for header in json.loads(line)}
        except (ValueError, TypeError, KeyError, MemoryError) as error:
            raise PlanforgeError(
                f"{path} is not a whole sample file ({error}); run the step again"
            ) from error


def _entry(name: str, value: NDArray[Any] | Pixels) -> tuple[dict[str, Any], NDArray[Any]]:
    array = np.asarray(value.data if isinstance(value, Pixels) else value)
    if array.dtype.kind not in _NUMBER_KINDS:
        raise PlanforgeError(f"{name!r} is of type {array.dtype}, but samples hold only numbers and booleans")
    header: dict[str, Any] = {"name": name, "dtype": array.dtype.str, "shape": array.shape}
    if isinstance(value, Pixels):
        header["normalisation"] = asdict(value.normalisation)
    return header, array


def _skip_array(file: BinaryIO, header: dict[str, Any]) -> None:
    file.seek(math.prod(header["shape"]) * np.dtype(header["dtype"]).itemsize, os.SEEK_CUR)


def _read_array(file: BinaryIO, header: dict[str, Any]) -> NDArray[Any]:
    dtype = np.dtype(header["dtype"])
    if dtype.kind not in _NUMBER_KINDS:
        raise ValueError(f"it claims to hold {dtype}")
    count = math.prod(header["shape"])
    array = np.fromfile(file, dtype, count)
    if array.size != count:
        raise ValueError("it ends early")
    array = array.reshape(header["shape"])
    return Normalisation(**header["normalisation"]).apply(array) if "normalisation" in header else array
