"""The driver's own library, through ctypes, for the calls that a Python binding lacks.

pycuda has no CUDA graphs. Handles are the driver's, so they mix freely with those of either binding.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any, Callable

from planforge.runtime.errors import PlanforgeError

RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED: other threads may allocate while this one records

# cuda.h maps plain names to these symbols. A plain name in the library is the oldest form of its call.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "cuMemHostGetFlags": (POINTER(c_uint), c_void_p),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuGraphInstantiate_v2": (POINTER(c_void_p), c_void_p, c_void_p, c_char_p, c_size_t),
    "cuGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_ulonglong),  # from CUDA 11.4
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
}


class CudaError(PlanforgeError):
    """A driver call failed."""


def load() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Libcuda:
    """Every call needs the context to be current."""

    def __init__(self) -> None:
        self._cu = load()
        for name, arguments in _PROTOTYPES.items():
            if hasattr(self._cu, name):
                getattr(self._cu, name).argtypes = arguments  # or ctypes would cut handles to 32 bits

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        """Record what `enqueue` queues as a CUDA graph, without running it. None if that cannot be done."""
        recording = c_void_p()
        self._check(self._cu.cuStreamBeginCapture_v2(stream, RELAXED))
        try:
            try:
                queued = enqueue()
            finally:
                failed = self._cu.cuStreamEndCapture(stream, byref(recording))
            return self._instantiate(recording) if queued and not failed else None
        finally:
            if recording:
                self._cu.cuGraphDestroy(recording)

    def _instantiate(self, recording: c_void_p) -> int | None:
        graph = c_void_p()
        if hasattr(self._cu, "cuGraphInstantiateWithFlags"):
            failed = self._cu.cuGraphInstantiateWithFlags(byref(graph), recording, 0)
        else:
            failed = self._cu.cuGraphInstantiate_v2(byref(graph), recording, None, None, 0)
        return None if failed else graph.value

    def replay(self, graph: int, stream: int) -> None:
        self._check(self._cu.cuGraphLaunch(graph, stream))

    def destroy_graph(self, graph: int) -> None:
        self._check(self._cu.cuGraphExecDestroy(graph))

    def is_pinned(self, address: int) -> bool:
        """Whether host memory is page-locked, by whichever library."""
        return not self._cu.cuMemHostGetFlags(byref(c_uint()), address)

    def elapsed(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self._check(self._cu.cuEventElapsedTime(byref(milliseconds), start, end))
        return milliseconds.value

    def _check(self, status: int) -> None:
        if status:
            name = c_char_p()
            self._cu.cuGetErrorName(status, byref(name))
            raise CudaError(f"The CUDA driver answered {name.value.decode() if name.value else status}.")
