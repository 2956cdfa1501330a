"""The arrays that a caller hands to an engine: checking them, and the buffers that they pass through."""

from __future__ import annotations

import math
import os
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Mapping, Sequence, Union

import numpy as np

from planforge.runtime.cuda.driver import Gpu
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Shape, TensorSpec
from planforge.runtime.tensorrt.tensors import show_shape

ALIGNMENT = 256  # what TensorRT asks of every address
LEGACY_STREAM = 1
SHARED_COPY_BYTES = 8 << 20  # below this, the driver stages an array sooner than threads can wake and copy it
_COPIERS = min(4, os.cpu_count() or 1)
MAPPINGS = (dict, abc.Mapping)  # dict comes first because isinstance is much slower for an ABC


@dataclass(frozen=True)
class DeviceArray:
    """What `__cuda_array_interface__` says of an array in GPU memory."""

    pointer: int
    shape: Shape
    dtype: np.dtype
    stream: int | None  # where work on it may still be queued
    owner: object


Array = Union[np.ndarray, DeviceArray]


class IoTensors:
    """The names and types of an engine's inputs or outputs, and the checks on arrays given for them."""

    def __init__(self, kind: str, specs: tuple[TensorSpec, ...]) -> None:
        self.kind = kind
        self.names = tuple(spec.name for spec in specs)
        self._name_set = frozenset(self.names)
        self.dtypes = tuple(map(self._dtype, specs))

    def _dtype(self, spec: TensorSpec) -> np.dtype:
        try:
            return np.dtype(spec.dtype)
        except TypeError:
            raise InputError(
                f"{self.kind} {spec.name!r} is {spec.dtype}, which NumPy lacks. `import ml_dtypes` first, "
                "or build the engine with FP32 or FP16 there."
            ) from None

    def take_inputs(self, given: Any) -> list[Array]:
        """Check and order inputs given as a mapping by name, a list or tuple, or a single array."""
        if not isinstance(given, (tuple, list)):
            given = self._by_name(given) if isinstance(given, MAPPINGS) else (given,)
        if len(given) != len(self.names):
            raise InputError(
                f"The engine's inputs are {', '.join(self.names)}, but it was given {len(given)}."
            )
        return [
            value if type(value) is np.ndarray and value.dtype == dtype else self._convert(name, dtype, value)
            for name, dtype, value in zip(self.names, self.dtypes, given)
        ]

    def cast_floats(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A sample with its floats in the engine's float types. `take_inputs` narrows its integers."""
        return {
            name: array.astype(dtype, copy=False) if array.dtype.kind == dtype.kind == "f" else array
            for name, dtype in zip(self.names, self.dtypes)
            if (array := feed.get(name)) is not None
        }

    def _by_name(self, given: Mapping[str, Any]) -> list[Any]:
        if given.keys() != self._name_set:
            raise InputError(
                f"The engine's inputs are {', '.join(self.names)}, "
                f"but it was given {', '.join(map(str, given)) or 'none'}."
            )
        return [given[name] for name in self.names]

    def _convert(self, name: str, dtype: np.dtype, value: Any) -> Array:
        if hasattr(value, "__cuda_array_interface__"):
            return self._on_device(name, dtype, value)
        array = np.asarray(value)
        if array.dtype.kind in "iu" and dtype.kind in "iu":  # 8.x narrows a model's INT64 inputs to INT32
            limits = np.iinfo(dtype)
            if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
                raise InputError(
                    f"Input {name!r} is {dtype} in this engine, from {limits.min} to {limits.max}, "
                    f"but was given values from {array.min()} to {array.max()}."
                )
            return array.astype(dtype, copy=False)
        self._require_type(name, dtype, array.dtype)
        return array

    def take_outputs(self, given: Mapping[str, Any], shapes: Sequence[Shape | None]) -> list[Array | None]:
        """Check the arrays that the caller gave as `out`. An output without one is None."""
        if not hasattr(given, "keys"):
            raise InputError(f"`out` takes arrays by name, such as {{{self.names[0]!r}: array}}.")
        if unknown := sorted(given.keys() - self._name_set):
            raise InputError(
                f"`out` names {', '.join(unknown)}, but the outputs are {', '.join(self.names)}."
            )
        return [
            self._destination(name, dtype, shape, given[name]) if name in given else None
            for name, dtype, shape in zip(self.names, self.dtypes, shapes)
        ]

    def _destination(self, name: str, dtype: np.dtype, shape: Shape | None, value: Any) -> Array:
        if shape is None:
            raise InputError(f"The size of output {name!r} depends on the data. Leave it out of `out`.")
        array: Array
        if hasattr(value, "__cuda_array_interface__"):
            array = self._on_device(name, dtype, value)
            writable = not value.__cuda_array_interface__["data"][1]
        else:
            array = value
            writable = isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.writeable
        if not writable:
            raise InputError(f"Output {name!r} needs a contiguous array that can be written to.")
        self._require_type(name, dtype, array.dtype)
        if array.shape != shape:
            raise InputError(
                f"Output {name!r} will be {show_shape(shape)}, but `out` has {show_shape(array.shape)}."
            )
        return array

    def _on_device(self, name: str, dtype: np.dtype, value: Any) -> DeviceArray:
        interface = value.__cuda_array_interface__
        pointer, shape = interface["data"][0], tuple(map(int, interface["shape"]))
        self._require_type(name, dtype, np.dtype(interface["typestr"]))
        if pointer % ALIGNMENT or not _is_contiguous(shape, interface.get("strides"), dtype.itemsize):
            raise InputError(
                f"{self.kind} {name!r} must be contiguous on the device, and start at a multiple of "
                f"{ALIGNMENT} bytes. Pass a copy of it."
            )
        # Producers that do not name a stream, PyTorch among them, work on the default one unless told not to.
        return DeviceArray(pointer, shape, dtype, interface.get("stream", LEGACY_STREAM), value)

    def _require_type(self, name: str, dtype: np.dtype, found: np.dtype) -> None:
        if found != dtype:
            raise InputError(f"{self.kind} {name!r} takes {dtype}, but was given {found}. Convert it first.")


def _is_contiguous(shape: Shape, strides: Sequence[int] | None, itemsize: int) -> bool:
    return strides is None or all(
        size <= 1 or stride == itemsize * math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides))
    )


def repeat_to(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Cut or repeat along each axis. That keeps a sample's distribution, where padding would add zeros."""
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def pinned_array(gpu: Gpu, shape: Shape, dtype: np.dtype) -> np.ndarray:
    return gpu.pinned(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class Buffer:
    """The memory behind one input or output: on the device, and pinned on the host. Each only ever grows."""

    def __init__(self, gpu: Gpu, dtype: np.dtype) -> None:
        self._gpu, self._dtype = gpu, dtype
        self.pointer = self.capacity = 0
        self._pinned: np.ndarray | None = None
        self._view: np.ndarray | None = None
        self._copiers = ThreadPoolExecutor(_COPIERS, "planforge-copy")  # its threads start at first use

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

    def send(self, array: np.ndarray, stream: int) -> int:
        """Queue an upload, and return the device pointer.

        The driver stages an array that is not pinned faster than one thread here could, but not several.
        """
        pointer = self.reserve(array.nbytes)
        if array.size:
            threads = _COPIERS if array.nbytes >= SHARED_COPY_BYTES else 1
            is_quicker = threads > 1 and not self._gpu.libcuda.is_pinned(array.ctypes.data)
            if is_quicker or not array.flags.c_contiguous:
                array = self._staged(array, threads)
            self._gpu.upload(pointer, array, stream)
        return pointer

    def _staged(self, array: np.ndarray, threads: int) -> np.ndarray:
        staged = self.on_host(array.shape)
        whole = (staged.reshape(-1), array.reshape(-1)) if array.flags.c_contiguous else (staged, array)
        own, *others = zip(*(np.array_split(each, threads) for each in whole))
        copies = [self._copiers.submit(np.copyto, *part) for part in others]
        np.copyto(*own)
        for copy in copies:
            copy.result()
        return staged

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
        self._copiers.shutdown(wait=False)
        self._free()
