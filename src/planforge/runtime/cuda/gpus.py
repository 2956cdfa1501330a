"""Opening a GPU with whichever CUDA binding is installed."""

from __future__ import annotations

import functools
import os

from planforge.runtime.cuda.bindings import BindingsGpu
from planforge.runtime.cuda.driver import Gpu, NoGpuError
from planforge.runtime.cuda.pycuda import PycudaGpu
from planforge.runtime.errors import InputError

BINDINGS = {"cuda-bindings": BindingsGpu, "pycuda": PycudaGpu}


@functools.lru_cache(maxsize=None)
def open_gpu(index: int) -> Gpu:
    """The device's context is kept for the life of the process, as the CUDA runtime keeps it."""
    chosen = os.environ.get("PLANFORGE_CUDA")
    if chosen and chosen not in BINDINGS:
        raise InputError(f"PLANFORGE_CUDA is {chosen!r}. Set it to cuda-bindings or pycuda, or unset it.")
    reasons = []
    for name in [chosen] if chosen else BINDINGS:
        try:
            return BINDINGS[name](index)
        except ImportError as error:
            reasons.append(f"{name}: {error}")
    raise NoGpuError(f"no CUDA binding loads ({'; '.join(reasons)}); `pip install cuda-bindings` or pycuda")
