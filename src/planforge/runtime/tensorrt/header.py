"""The headers of engine files and calibration caches, read with the standard library alone.

NVIDIA does not specify the engine format. The tags and the place of the version were read off real files.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from planforge.runtime.errors import InputError
from planforge.runtime.messages import Fingerprint
from planforge.runtime.tensorrt.compat import TITLES

_RUNTIMES = {b"ptrt": "tensorrt", b"ftrt": "tensorrt", b"vtrt": "rtx"}
_BEFORE_8_6 = b"ptrt"
_HEADER_SIZE = 28
_LONGEST_PREFIX = 16 << 20


@dataclass(frozen=True)
class PlanHeader:
    runtime: str | None = None  # None for an unknown tag, which need not mean a damaged file
    version: str | None = None  # None before 8.6, whose plans do not say
    offset: int = 0  # where the plan starts
    metadata: dict[str, Any] | None = None  # what Ultralytics puts in front of it

    def __str__(self) -> str:
        if self.runtime is None:
            return "no known TensorRT"
        return f"{TITLES[self.runtime]} {self.version or '8.5 or earlier'}"

    def why_incompatible(self, device: Fingerprint, version_compatible: bool = False) -> str | None:
        """Why that device's TensorRT cannot load the plan. None if the header shows no reason.

        A header names neither the GPU nor whether the plan was built `version_compatible`.
        """
        if self.runtime is None or (
            self.runtime == device.runtime and self._loads_in(device, version_compatible)
        ):
            return None
        return f"built by {self}, but the device has {TITLES[device.runtime]} {device.tensorrt}"

    def _loads_in(self, device: Fingerprint, version_compatible: bool) -> bool:
        installed = _numbers(device.tensorrt)
        if self.version is None:
            return installed < (8, 6)
        built = _numbers(self.version)
        if version_compatible:
            majors_ahead = 2 if built[0] == 8 else 1
            return installed >= built[: len(installed)] and installed[0] - built[0] <= majors_ahead
        # Some packages give only three numbers of their version. The header has one byte for each.
        return all(ours % 256 == theirs for ours, theirs in zip(installed, built))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:4] if part.isdigit())


def read_header(path: Path) -> PlanHeader:
    try:
        with path.open("rb") as file:
            metadata = _read_prefix(file)
            offset = file.tell()
            head = file.read(_HEADER_SIZE)
    except OSError as error:
        raise InputError(f"Cannot read the engine {path}: {error.strerror}.") from error
    tag = head[:4]
    if tag not in _RUNTIMES or len(head) < _HEADER_SIZE:
        return PlanHeader(offset=offset, metadata=metadata)
    version = None if tag == _BEFORE_8_6 else ".".join(map(str, head[24:28]))
    return PlanHeader(_RUNTIMES[tag], version, offset, metadata)


def _read_prefix(file: BinaryIO) -> dict[str, Any] | None:
    """Read the JSON metadata, with its length in front, that Ultralytics puts before a plan."""
    length = int.from_bytes(file.read(4), "little")
    if length <= _LONGEST_PREFIX:
        try:
            metadata = json.loads(file.read(length), parse_constant=str)  # NaN is not JSON
        except (ValueError, RecursionError):
            metadata = None
        if isinstance(metadata, dict):
            return metadata
    file.seek(0)
    return None


def prefix(metadata: dict[str, Any]) -> bytes:
    """What Ultralytics puts before a plan: the length of the metadata's JSON, then that JSON."""
    text = json.dumps(metadata).encode()
    return len(text).to_bytes(4, "little") + text


def version_number(version: str) -> int:
    """The number that TensorRT `version`, such as 8.5.2.2 or 10.3, writes in a cache and wants to read."""
    match = re.fullmatch(r"v?([0-9]{1,2})\.([0-9]{1,2})(?:\.([0-9]{1,2}))?(?:[.+-].*)?", version.strip())
    if not match:
        raise InputError(f"{version!r} is not a TensorRT version; write it like 8.5.2 or 10.3.0")
    major, minor, patch = (int(part or 0) for part in match.groups())
    return major * (10000 if major >= 10 else 1000) + minor * 100 + patch
