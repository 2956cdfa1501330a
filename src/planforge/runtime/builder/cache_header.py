"""The version in a calibration cache's first line."""

import re

from planforge.runtime.errors import InputError


def version_number(version: str) -> int:
    """The number that TensorRT `version`, such as 8.5.2.2 or 10.3, writes in a cache and wants to read."""
    match = re.fullmatch(r"v?([0-9]{1,2})\.([0-9]{1,2})(?:\.([0-9]{1,2}))?(?:[.+-].*)?", version.strip())
    if not match:
        raise InputError(f"{version!r} is not a TensorRT version; write it like 8.5.2 or 10.3.0")
    major, minor, patch = (int(part or 0) for part in match.groups())
    return major * (10000 if major >= 10 else 1000) + minor * 100 + patch
