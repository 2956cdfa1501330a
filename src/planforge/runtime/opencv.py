"""OpenCV, which only the code that resizes pictures and masks needs."""

from __future__ import annotations

from typing import Any

from planforge.runtime.errors import PlanforgeError


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise PlanforgeError(
            f"It takes OpenCV to resize pictures, and it cannot be imported ({error}). "
            "Install opencv-python-headless or, on a Jetson, JetPack's own."
        ) from error
    return cv2
