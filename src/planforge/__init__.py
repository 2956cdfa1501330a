"""ONNX models in, current and traceable TensorRT engines out.

Names are imported when first used, so that this file and `runtime/` alone can run an engine on Python 3.8.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planforge.api.project import Project
    from planforge.assets.component import PlanforgeComponent
    from planforge.oneshot.library import build_engine
    from planforge.runtime.errors import InputError, PlanforgeError
    from planforge.runtime.inference.benchmark import benchmark
    from planforge.runtime.inference.engine import Engine
    from planforge.runtime.inference.predictor import Predictor
    from planforge.runtime.inference.results import ClassifyResult, DetectResult, SegmentResult
    from planforge.runtime.tensorrt.compat import tensorrt_available

# Or importing ONNX Runtime makes a device ID and an event queue in the user's cache folder.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = [
    "ClassifyResult",
    "DetectResult",
    "Engine",
    "InputError",
    "PlanforgeComponent",
    "PlanforgeError",
    "Predictor",
    "Project",
    "SegmentResult",
    "benchmark",
    "build_engine",
    "tensorrt_available",
]

NEEDS_LINUX = "planforge does not run on Windows itself. Install it in WSL 2, where it can use the GPU."

_HOMES = {
    "ClassifyResult": "runtime.inference.results",
    "DetectResult": "runtime.inference.results",
    "Engine": "runtime.inference.engine",
    "InputError": "runtime.errors",
    "PlanforgeComponent": "assets.component",
    "PlanforgeError": "runtime.errors",
    "Predictor": "runtime.inference.predictor",
    "Project": "api.project",
    "SegmentResult": "runtime.inference.results",
    "benchmark": "runtime.inference.benchmark",
    "build_engine": "oneshot.library",
    "tensorrt_available": "runtime.tensorrt.compat",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if sys.platform == "win32" and not _HOMES[name].startswith("runtime."):
        raise __getattr__("PlanforgeError")(NEEDS_LINUX)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
