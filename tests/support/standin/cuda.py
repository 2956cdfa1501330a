"""The modules of cuda-bindings and pycuda, and the driver's library, over the stand-in device."""

import ctypes
import enum
import types
import weakref
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ulonglong, c_void_p

import numpy as np

Result = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2})


def bindings(device):
    """Calls return a status, then their value if they have one."""

    def answer(function):
        def call(*arguments):
            try:
                value = function(*arguments)
            except MemoryError:
                return Result.CUDA_ERROR_OUT_OF_MEMORY, None
            return (Result.CUDA_SUCCESS,) if value is None else (Result.CUDA_SUCCESS, value)

        return call

    functions = {
        "cuInit": lambda flags: None,
        "cuDriverGetVersion": lambda: device.cuda,
        "cuDeviceGetCount": lambda: device.count,
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetName": lambda size, index: device.name.encode() + b"\0junk",
        "cuDeviceGetPCIBusId": lambda size, index: b"0000:00:00.0\0",
        "cuDeviceGetAttribute": lambda attribute, index: device.capability[attribute],
        "cuDevicePrimaryCtxRetain": lambda index: index,
        "cuCtxPushCurrent": lambda context: device.contexts.append(context),
        "cuCtxPopCurrent": lambda: device.contexts.pop(),
        "cuMemAlloc": lambda size: device.allocate(size, device.memory),
        "cuMemGetInfo": lambda: device.free_memory,
        "cuMemFree": lambda pointer: device.free(pointer, device.memory),
        "cuMemHostAlloc": lambda size, flags: device.allocate(size, device.pinned),
        "cuMemFreeHost": lambda address: device.free(address, device.pinned),
        "cuMemcpyHtoDAsync": device.upload,
        "cuMemcpyDtoHAsync": device.download,
        "cuStreamCreate": lambda flags: device.create_stream(),
        "cuStreamDestroy": lambda stream: device.free(stream, device.streams),
        "cuStreamSynchronize": device.synchronize,
        "cuStreamWaitEvent": lambda stream, event, flags: device.follow(event, stream),
        "cuEventCreate": lambda flags: device.create_event(not flags & 2),
        "cuEventDestroy": device.events.remove,
        "cuEventRecord": device.record,
        "cuEventSynchronize": device.wait,
        "cuEventElapsedTime": device.elapsed,
    }
    return types.SimpleNamespace(
        **{name: answer(function) for name, function in functions.items()},
        CUresult=Result,
        CUdevice_attribute=types.SimpleNamespace(
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1
        ),
    )


def libcuda(device):
    """C functions with the prototypes of cuda.h, which a caller must declare or lose half of each handle."""

    def exported(function, *prototype):
        def call(*arguments):
            try:
                function(*arguments)
            except (AssertionError, KeyError):
                return 400
            return 0

        return ctypes.cast(ctypes.CFUNCTYPE(c_int, *prototype)(call), ctypes.CFUNCTYPE(c_int))

    def name_error(status, name):
        name[0] = b"CUDA_ERROR_INVALID_HANDLE"

    def begin_capture(stream, mode):
        device.streams[stream].recording = []

    def end_capture(stream, graph):
        recording, device.streams[stream].recording = device.streams[stream].recording, None
        graph[0] = device.add_graph(recording)

    def instantiate(graph, recording, *options):
        graph[0] = device.add_graph(device.graphs[recording])

    def host_flags(flags, address):
        assert any(start <= address < start + len(block) for start, block in device.pinned.items())

    out, destroy = POINTER(c_void_p), lambda graph: device.free(graph, device.graphs)
    library = types.SimpleNamespace(
        cuGetErrorName=exported(name_error, c_int, POINTER(c_char_p)),
        cuMemHostGetFlags=exported(host_flags, POINTER(ctypes.c_uint), c_void_p),
        cuStreamBeginCapture_v2=exported(begin_capture, c_void_p, c_int),
        cuStreamEndCapture=exported(end_capture, c_void_p, out),
        cuGraphInstantiate_v2=exported(instantiate, out, c_void_p, c_void_p, c_void_p, c_size_t),
        cuGraphLaunch=exported(device.replay, c_void_p, c_void_p),
        cuGraphDestroy=exported(destroy, c_void_p),
        cuGraphExecDestroy=exported(destroy, c_void_p),
    )
    if device.cuda >= 11040:
        library.cuGraphInstantiateWithFlags = exported(instantiate, out, c_void_p, c_ulonglong)
    return library


class PycudaError(Exception):
    pass


class _Stream:
    def __init__(self, device):
        self._device, self.handle = device, device.create_stream()
        weakref.finalize(self, device.streams.pop, self.handle)

    def synchronize(self):
        self._device.synchronize(self.handle)

    def wait_for_event(self, event):
        self._device.follow(event.inner, self.handle)


class _Event:
    def __init__(self, device, flags):
        self._device, self.inner = device, device.create_event(not flags & 2)
        weakref.finalize(self, device.events.remove, self.inner)

    def record(self, stream):
        self._device.record(self.inner, stream.handle)

    def synchronize(self):
        self._device.wait(self.inner)

    def time_since(self, start):
        return self._device.elapsed(start.inner, self.inner)


class _Allocation:
    def __init__(self, device, size):
        if size > device.limit:
            raise PycudaError("cuMemAlloc failed: out of memory")
        self._pointer = device.allocate(size, device.memory)
        self.free = weakref.finalize(self, device.free, self._pointer, device.memory)
        self.free.atexit = False

    def __int__(self):
        return self._pointer


def pycuda(device):
    """Its objects free what they hold when they are dropped."""

    def card(index):
        context = types.SimpleNamespace(push=lambda: device.contexts.append(index))
        return types.SimpleNamespace(
            name=lambda: device.name,
            compute_capability=lambda: device.capability,
            pci_bus_id=lambda: "0000:00:00.0",
            retain_primary_context=lambda: context,
        )

    def pagelocked_empty(size, dtype):
        address = device.allocate(size * np.dtype(dtype).itemsize, device.pinned)
        array = device.pinned[address].view(dtype)
        weakref.finalize(array, device.free, address, device.pinned).atexit = False
        return array

    card.count = lambda: device.count
    return types.SimpleNamespace(
        Error=PycudaError,
        init=lambda: None,
        get_driver_version=lambda: device.cuda,
        Device=card,
        Context=types.SimpleNamespace(pop=lambda: device.contexts.pop(), synchronize=device.synchronize),
        Stream=lambda flags: _Stream(device),
        Event=lambda flags: _Event(device, flags),
        mem_alloc=lambda size: _Allocation(device, size),
        mem_get_info=lambda: (device.free_memory, device.free_memory),
        pagelocked_empty=pagelocked_empty,
        memcpy_htod_async=lambda pointer, a, stream: device.upload(
            pointer, a.ctypes.data, a.nbytes, stream.handle
        ),
        memcpy_dtoh_async=lambda a, pointer, stream: device.download(
            a.ctypes.data, pointer, a.nbytes, stream.handle
        ),
    )
