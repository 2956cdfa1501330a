"""The little of CUDA that planforge needs, whichever Python binding serves it.

Device pointers and streams are plain integers, as TensorRT takes them. Events and kernels are
opaque. Everything but the `GpuInfo` needs the context to be current: `with gpu:`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from planforge.runtime.cuda.libcuda import Libcuda
from planforge.runtime.errors import InputError, PlanforgeError

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: other libraries' work on the default stream does not hold ours up
NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING


class NoGpuError(PlanforgeError):
    """There is no GPU, no driver or no binding to reach them with."""


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]
    cuda: int  # the driver's version, as 1000 * major + 10 * minor
    pci_bus: str

    @property
    def compute_capability(self) -> str:
        return "{}.{}".format(*self.capability)


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int


class Gpu(ABC):
    """One device's primary context, the one that TensorRT, PyTorch and CuPy share."""

    binding: str
    info: GpuInfo

    @functools.cached_property
    def libcuda(self) -> Libcuda:
        return Libcuda()

    def _require_device(self, index: int, count: int) -> None:
        if not count:
            raise NoGpuError("the CUDA driver sees no GPU")
        if not 0 <= index < count:
            raise InputError(
                f"There is no GPU {index}: this host has {count}. Choose `device` from 0 to {count - 1}."
            )

    @abstractmethod
    def __enter__(self) -> None:
        """Make the context current in this thread."""

    @abstractmethod
    def __exit__(self, *exception: object) -> None:
        """Pop the context. pycuda aborts at exit if one is still pushed."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, pointer: int) -> None: ...

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that no process has allocated."""

    @abstractmethod
    def _allocate_host(self, size: int) -> int: ...

    @abstractmethod
    def _free_host(self, address: int) -> None: ...

    def pinned(self, size: int) -> np.ndarray:
        """Page-locked bytes, freed with their last view, so that no array can outlive its memory."""
        address = self._allocate_host(max(size, 1))
        raw: Any = (ctypes.c_ubyte * max(size, 1)).from_address(address)
        memory = np.frombuffer(raw, np.uint8)
        weakref.finalize(memory, self._unpin, address).atexit = False
        return memory[:size]

    def _unpin(self, address: int) -> None:
        with self:
            self._free_host(address)

    @abstractmethod
    def upload(self, pointer: int, array: np.ndarray, stream: int) -> None:
        """Queue a copy of a contiguous array. One that is not pinned is read before this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, pointer: int, stream: int) -> None: ...

    @abstractmethod
    def zero(self, pointer: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def create_stream(self) -> int: ...

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def synchronize(self, stream: int) -> None:
        """Wait for a stream, which may be another library's."""

    @abstractmethod
    def create_event(self, timed: bool) -> Any: ...

    @abstractmethod
    def destroy_event(self, event: Any) -> None: ...

    @abstractmethod
    def record(self, event: Any, stream: int) -> None: ...

    @abstractmethod
    def follow(self, event: Any, stream: int) -> None:
        """Make the stream's later work wait for `event`."""

    @abstractmethod
    def wait(self, event: Any) -> None:
        """Block this thread until `event`."""

    @abstractmethod
    def elapsed(self, start: Any, end: Any) -> float:
        """Milliseconds between two timed events."""

    @abstractmethod
    def load_kernel(self, ptx: bytes, name: str) -> Any:
        """Compile PTX for this GPU. The module stays loaded for the life of the process."""

    @abstractmethod
    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[np.generic], stream: int) -> None:
        """Queue a kernel. Arguments are NumPy scalars; a pointer is a `np.uint64`."""


class GpuResources(ExitStack):
    """Device memory, streams and events that are freed together."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    def memory(self, size: int) -> int:
        pointer = self.gpu.allocate(max(size, 1))
        self.callback(self.gpu.free, pointer)
        return pointer

    def stream(self) -> int:
        stream = self.gpu.create_stream()
        self.callback(self.gpu.destroy_stream, stream)
        return stream

    def event(self, timed: bool = False) -> Any:
        event = self.gpu.create_event(timed)
        self.callback(self.gpu.destroy_event, event)
        return event


@functools.lru_cache(maxsize=None)
def open_gpu(index: int) -> Gpu:
    """Open a GPU with whichever binding is installed. Its context is kept for the life of the process."""
    from planforge.runtime.cuda.bindings import BindingsGpu  # both import this module
    from planforge.runtime.cuda.pycuda import PycudaGpu

    bindings = {"cuda-bindings": BindingsGpu, "pycuda": PycudaGpu}
    chosen = os.environ.get("PLANFORGE_CUDA")
    if chosen and chosen not in bindings:
        raise InputError(f"PLANFORGE_CUDA is {chosen!r}. Set it to cuda-bindings or pycuda, or unset it.")
    reasons = []
    for name in [chosen] if chosen else bindings:
        try:
            return bindings[name](index)
        except ImportError as error:
            reasons.append(f"{name}: {error}")
    raise NoGpuError(f"no CUDA binding loads ({'; '.join(reasons)}); `pip install cuda-bindings` or pycuda")
