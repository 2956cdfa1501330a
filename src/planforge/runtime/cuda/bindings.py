"""CUDA through NVIDIA's cuda-bindings, or the older cuda-python that JetPack users install."""

from __future__ import annotations

import importlib
from typing import Any, Sequence

import numpy as np

from planforge.runtime.cuda.driver import NO_TIMING, NON_BLOCKING, Gpu, GpuInfo, Grid, NoGpuError
from planforge.runtime.cuda.libcuda import CudaError


def _import_driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return importlib.import_module("cuda.cuda")  # before cuda-python 12.6


class BindingsGpu(Gpu):
    binding = "cuda-bindings"

    def __init__(self, index: int) -> None:
        self._cu = cu = _import_driver()
        self._success = cu.CUresult.CUDA_SUCCESS
        try:
            self._check(cu.cuInit(0))
        except CudaError as error:
            raise NoGpuError(f"the CUDA driver does not start ({error})") from error
        except (RuntimeError, OSError) as error:
            raise NoGpuError("no NVIDIA driver is installed (libcuda.so.1 does not load)") from error
        self._require_device(index, self._check(cu.cuDeviceGetCount()))
        device = self._check(cu.cuDeviceGet(index))
        self.info = self._describe(device)
        self._context = self._check(cu.cuDevicePrimaryCtxRetain(device))

    def _check(self, result: tuple[Any, ...]) -> Any:
        """Unpack a driver call's `(status, value)`, and raise if it failed."""
        if result[0] != self._success:
            raise CudaError(f"The CUDA driver answered {result[0].name}.")
        return result[1] if len(result) > 1 else None

    def _describe(self, device: Any) -> GpuInfo:
        cu = self._cu
        major, minor = (
            self._check(cu.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name, bus = (
            self._check(read(256, device)).partition(b"\0")[0].decode()
            for read in (cu.cuDeviceGetName, cu.cuDeviceGetPCIBusId)
        )
        return GpuInfo(name, (major, minor), self._check(cu.cuDriverGetVersion()), bus)

    def __enter__(self) -> None:
        self._check(self._cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        self._cu.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return int(self._check(self._cu.cuMemAlloc(size)))

    def free(self, pointer: int) -> None:
        self._check(self._cu.cuMemFree(pointer))

    def free_memory(self) -> int:
        return int(self._check(self._cu.cuMemGetInfo()))

    def _allocate_host(self, size: int) -> int:
        return int(self._check(self._cu.cuMemHostAlloc(size, 0)))

    def _free_host(self, address: int) -> None:
        self._check(self._cu.cuMemFreeHost(address))

    def upload(self, pointer: int, array: np.ndarray, stream: int) -> None:
        self._check(self._cu.cuMemcpyHtoDAsync(pointer, array.ctypes.data, array.nbytes, stream))

    def download(self, array: np.ndarray, pointer: int, stream: int) -> None:
        self._check(self._cu.cuMemcpyDtoHAsync(array.ctypes.data, pointer, array.nbytes, stream))

    def zero(self, pointer: int, size: int, stream: int) -> None:
        self._check(self._cu.cuMemsetD8Async(pointer, 0, size, stream))

    def create_stream(self) -> int:
        return int(self._check(self._cu.cuStreamCreate(NON_BLOCKING)))

    def destroy_stream(self, stream: int) -> None:
        self._check(self._cu.cuStreamDestroy(stream))

    def synchronize(self, stream: int) -> None:
        self._check(self._cu.cuStreamSynchronize(stream))

    def create_event(self, timed: bool) -> Any:
        return self._check(self._cu.cuEventCreate(0 if timed else NO_TIMING))

    def destroy_event(self, event: Any) -> None:
        self._check(self._cu.cuEventDestroy(event))

    def record(self, event: Any, stream: int) -> None:
        self._check(self._cu.cuEventRecord(event, stream))

    def follow(self, event: Any, stream: int) -> None:
        self._check(self._cu.cuStreamWaitEvent(stream, event, 0))

    def wait(self, event: Any) -> None:
        self._check(self._cu.cuEventSynchronize(event))

    def elapsed(self, start: Any, end: Any) -> float:
        try:
            return float(self._check(self._cu.cuEventElapsedTime(start, end)))
        except RuntimeError:  # cuda-bindings 13 calls only cuEventElapsedTime_v2, which needs a 12.8 driver
            return self.libcuda.elapsed(int(start), int(end))

    def load_kernel(self, ptx: bytes, name: str) -> Any:
        text = np.frombuffer(ptx + b"\0", np.uint8)
        module = self._check(self._cu.cuModuleLoadData(text.ctypes.data))
        return self._check(self._cu.cuModuleGetFunction(module, name.encode()))

    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[np.generic], stream: int) -> None:
        values = [np.array(argument) for argument in arguments]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        sizes = (grid.blocks, 1, 1, grid.threads, 1, 1)
        self._check(self._cu.cuLaunchKernel(kernel, *sizes, 0, stream, addresses.ctypes.data, 0))
