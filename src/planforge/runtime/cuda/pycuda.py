"""CUDA through pycuda. Its objects free themselves, so they are kept by handle."""

from __future__ import annotations

import importlib
from typing import Any, Sequence

import numpy as np

from planforge.runtime.cuda.driver import NO_TIMING, NON_BLOCKING, Gpu, GpuInfo, Grid, NoGpuError
from planforge.runtime.cuda.libcuda import CudaError


class PycudaGpu(Gpu):
    binding = "pycuda"

    def __init__(self, index: int) -> None:
        try:
            self._cu = cu = importlib.import_module("pycuda.driver")
        except ImportError as error:
            if "libcuda" in str(error):
                raise NoGpuError("no NVIDIA driver is installed (libcuda.so.1 does not load)") from error
            raise
        try:
            cu.init()
        except cu.Error as error:
            raise NoGpuError(f"the CUDA driver does not start ({error})") from error
        self._require_device(index, cu.Device.count())
        device = cu.Device(index)
        self.info = GpuInfo(
            device.name(), device.compute_capability(), cu.get_driver_version(), device.pci_bus_id()
        )
        self._context = device.retain_primary_context()
        self._device_memory: dict[int, Any] = {}
        self._host_memory: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}

    def __enter__(self) -> None:
        self._context.push()

    def __exit__(self, *exception: object) -> None:
        self._cu.Context.pop()

    def _checked(self, call: Any, *arguments: object) -> Any:
        """Turn pycuda's errors into CudaError, for calls that can run out of memory or reveal a fault."""
        try:
            return call(*arguments)
        except self._cu.Error as error:
            raise CudaError(f"The CUDA driver answered: {error}.") from error

    def allocate(self, size: int) -> int:
        memory = self._checked(self._cu.mem_alloc, size)
        self._device_memory[int(memory)] = memory
        return int(memory)

    def free(self, pointer: int) -> None:
        self._device_memory.pop(pointer).free()

    def free_memory(self) -> int:
        return int(self._cu.mem_get_info()[0])

    def _allocate_host(self, size: int) -> int:
        array = self._checked(self._cu.pagelocked_empty, size, np.uint8)
        self._host_memory[array.ctypes.data] = array
        return int(array.ctypes.data)

    def _free_host(self, address: int) -> None:
        del self._host_memory[address]

    def upload(self, pointer: int, array: np.ndarray, stream: int) -> None:
        self._cu.memcpy_htod_async(pointer, array, self._streams[stream])

    def download(self, array: np.ndarray, pointer: int, stream: int) -> None:
        self._cu.memcpy_dtoh_async(array, pointer, self._streams[stream])

    def zero(self, pointer: int, size: int, stream: int) -> None:
        self._cu.memset_d8_async(pointer, 0, size, self._streams[stream])

    def create_stream(self) -> int:
        stream = self._cu.Stream(NON_BLOCKING)
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def destroy_stream(self, stream: int) -> None:
        del self._streams[stream]

    def synchronize(self, stream: int) -> None:
        # pycuda cannot name a stream that it did not make, so for those it waits for the whole context.
        self._checked(self._streams.get(stream, self._cu.Context).synchronize)

    def create_event(self, timed: bool) -> Any:
        return [self._cu.Event(0 if timed else NO_TIMING)]  # boxed, so that it can be dropped on demand

    def destroy_event(self, event: Any) -> None:
        event.clear()

    def record(self, event: Any, stream: int) -> None:
        event[0].record(self._streams[stream])

    def follow(self, event: Any, stream: int) -> None:
        self._streams[stream].wait_for_event(event[0])

    def wait(self, event: Any) -> None:
        self._checked(event[0].synchronize)

    def elapsed(self, start: Any, end: Any) -> float:
        return float(end[0].time_since(start[0]))

    def load_kernel(self, ptx: bytes, name: str) -> Any:
        return self._checked(self._cu.module_from_buffer, ptx + b"\0").get_function(name)

    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[np.generic], stream: int) -> None:
        kernel(*arguments, grid=(grid.blocks, 1), block=(grid.threads, 1, 1), stream=self._streams[stream])
