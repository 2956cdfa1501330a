"""The memory behind one input or output: on the device, and pinned on the host. Each only ever grows."""

from __future__ import annotations

import math

import numpy as np

from planforge.runtime.cuda.driver import Gpu
from planforge.runtime.messages import Shape


def pinned_array(gpu: Gpu, shape: Shape, dtype: np.dtype) -> np.ndarray:
    return gpu.pinned(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class Buffer:
    def __init__(self, gpu: Gpu, dtype: np.dtype) -> None:
        self._gpu, self._dtype = gpu, dtype
        self.pointer = self.capacity = 0
        self._pinned: np.ndarray | None = None
        self._view: np.ndarray | None = None

    def reserve(self, size: int) -> int:
        """Device memory for `size` bytes. TensorRT wants an address even for an empty tensor."""
        if size > self.capacity or not self.pointer:
            capacity = max(size, self.capacity * 3 // 2, 1)
            self._free()
            self.pointer, self.capacity = self._gpu.allocate(capacity), capacity
        return self.pointer

    def on_device(self, shape: Shape) -> int:
        return self.reserve(math.prod(shape) * self._dtype.itemsize)

    def on_host(self, shape: Shape) -> np.ndarray:
        if self._view is None or self._view.shape != shape:
            count = math.prod(shape)
            if self._pinned is None or count > self._pinned.size:
                room = max(count, self.capacity // self._dtype.itemsize)
                self._pinned = pinned_array(self._gpu, (room,), self._dtype)
            self._view = self._pinned[:count].reshape(shape)
        return self._view

    def send(self, array: np.ndarray, stream: int, overlapped: bool = True) -> int:
        """Queue an upload, and return the device pointer.

        An `overlapped` upload is staged in pinned memory. Otherwise the driver's own staging is faster.
        """
        pointer = self.reserve(array.nbytes)
        if array.size:
            if not (self._gpu.is_pinned(array) if overlapped else array.flags.c_contiguous):
                staged = self.on_host(array.shape)
                staged[...] = array
                array = staged
            self._gpu.upload(pointer, array, stream)
        return pointer

    def fetch(self, array: np.ndarray, stream: int) -> np.ndarray:
        if array.size:
            self._gpu.download(array, self.pointer, stream)
        return array

    def _free(self) -> None:
        pointer, self.pointer, self.capacity = self.pointer, 0, 0
        if pointer:
            self._gpu.free(pointer)

    def close(self) -> None:
        self._pinned = self._view = None
        self._free()
