"""TensorRT's calibration cache: a header, then a line of `tensor: scale` for each tensor.

The planner imports this module, so it must import neither NumPy nor ONNX.
"""

import codecs
import math
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from planforge.runtime.errors import InputError
from planforge.runtime.files import LFS_POINTER
from planforge.runtime.progress import Reporter
from planforge.runtime.tensorrt.header import version_number

Method = Literal["entropy", "minmax", "percentile", "mse"]


Ranges = dict[str, float]
"""Each tensor's range (amax): the magnitude at which quantization clips it."""

ENTROPY = "EntropyCalibration2"
MINMAX = "MinMaxCalibration"
DEFAULT_TENSORRT = "10.3.0"

_INT8_MAX = 127
_LARGEST_FILE = 256 << 20
_LEAST_MATCH = 0.9
_HEADER = re.compile(r"TRT-([0-9]{1,9})-([A-Za-z]+Calibration[0-9]*)")
_ENTRY = re.compile(r"(.*):[ \t]*([0-9a-fA-F]{1,8})[ \t]*")
_CUT_SHORT = re.compile(r".*: [1-9a-f][0-9a-f]{0,6}")  # a last line that lacks some of its eight digits
_INTERNAL = re.compile(r"\(Unnamed Layer\* [0-9]+\)|ONNXTRT_")


def assume_version(reporter: Reporter) -> str:
    """The TensorRT version for a cache's header when no target can say, with a warning."""
    reporter.log(
        "warning",
        f"no TensorRT that reads caches is at hand, so this assumes {DEFAULT_TENSORRT} (JetPack 6). "
        "Any other version would ignore the cache: name yours with --tensorrt-version",
    )
    return DEFAULT_TENSORRT


def algorithm_for(method: str) -> str:
    """The calibrator to name in the header of ranges that were chosen by `method`."""
    return MINMAX if method == "minmax" else ENTROPY


def usable(amax: float | None) -> bool:
    """Whether a scale can be made from this range. Real caches hold zeros and infinities."""
    return amax is not None and 0 < amax < math.inf


def is_internal(tensor: str) -> bool:
    """Whether TensorRT's parser added and named the tensor, so that the ONNX graph does not have it."""
    return _INTERNAL.match(tensor) is not None


@dataclass(frozen=True)
class CalibrationCache:
    version: int
    algorithm: str
    ranges: Ranges

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls.from_bytes(file.read(_LARGEST_FILE + 1))
        except OSError as error:
            raise InputError(
                f"cannot read the calibration cache {path}: {error.strerror}; correct its path"
            ) from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        # str.splitlines() would also split at characters that a tensor's name may hold.
        numbered = list(enumerate(re.split(r"\r*\n|\r", _decoded(data)), 1))
        lines = [(number, line) for number, line in numbered if line.strip()]
        first = lines[0][1].strip() if lines else ""
        if first.startswith(LFS_POINTER.decode()):
            raise InputError("it is a Git LFS pointer, not the cache itself; run `git lfs pull`")
        header = _HEADER.fullmatch(first)
        if not header:
            found = f"starts with {first[:60]!r}" if first else "is empty"
            raise InputError(
                f"not a TensorRT calibration cache: it {found}, "
                f"where a header such as TRT-100300-{ENTROPY} belongs. Make one with `planforge calibrate`"
            )
        if _CUT_SHORT.fullmatch(numbered[-1][1]):
            raise InputError(
                f"line {len(numbered)} ends within a scale: the file was cut short; copy it again"
            )
        indent = lines[0][1].partition(first)[0]
        return cls(
            int(header[1]), header[2], _ranges([(n, line.removeprefix(indent)) for n, line in lines[1:]])
        )

    @property
    def header(self) -> str:
        return f"TRT-{self.version}-{self.algorithm}"

    def to_bytes(self) -> bytes:
        if broken := next((name for name in self.ranges if "\n" in name or "\r" in name), None):
            raise InputError(
                f"a calibration cache cannot name tensor {broken!r}; rename it without line breaks"
            )
        entries = (f"{name}: {_scale_digits(amax)}" for name, amax in self.ranges.items())
        return "\n".join([self.header, *entries, ""]).encode()

    def for_tensorrt(self, version: str) -> Self:
        """The same ranges under the header of TensorRT `version`, which ignores a cache with any other."""
        return replace(self, version=version_number(version))

    def usable_ranges(self) -> Ranges:
        return {name: amax for name, amax in self.ranges.items() if usable(amax)}

    def require_match(self, tensor_names: Iterable[str]) -> None:
        """Refuse a cache that was made for a model other than the one with these tensors."""
        known = set(tensor_names)
        named = [name for name in self.ranges if name in known or not is_internal(name)]
        unknown = [name for name in named if name not in known]
        matches = len(named) - len(unknown)
        share = matches / max(len(named), 1)
        if share < _LEAST_MATCH:
            example = f" (it has no {unknown[0]!r})" if unknown else ""
            raise InputError(
                f"the calibration cache is from another model: {matches} of its {len(named)} tensors "
                f"({math.floor(100 * share)}%) are in this one{example}, and {_LEAST_MATCH:.0%} must be. "
                "Use the cache that was made from this ONNX file, or calibrate again"
            )


def _decoded(data: bytes) -> str:
    if len(data) > _LARGEST_FILE:
        raise InputError(f"not a calibration cache, which is text of at most {_LARGEST_FILE >> 20} MiB")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig").rstrip("\0\x1a")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _ranges(lines: list[tuple[int, str]]) -> Ranges:
    ranges: Ranges = {}
    for number, line in lines:
        entry = _ENTRY.fullmatch(line)
        if not entry:
            raise InputError(
                f"line {number} is {line[:80]!r}, where a calibration cache has `tensor: 3c010204`; "
                "restore the file, or calibrate again"
            )
        (scale,) = struct.unpack(">f", int(entry[2], 16).to_bytes(4))
        amax = math.inf if math.isnan(scale) else scale * _INT8_MAX
        if ranges.setdefault(entry[1], amax) != amax:
            raise InputError(f"line {number} gives tensor {entry[1]!r} a second, different scale; keep one")
    if not ranges:
        raise InputError("the calibration cache has a header but no tensors; calibrate again")
    return ranges


def _scale_digits(amax: float) -> str:
    return struct.pack(">f", amax / _INT8_MAX).hex()
