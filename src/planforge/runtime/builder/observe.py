"""Measuring a network's activations on the GPU. Only their histograms leave the device."""

from __future__ import annotations

import math
import pkgutil
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable

import numpy as np

from planforge.runtime.builder.histogram import BINS, Histogram, write_histograms
from planforge.runtime.builder.network import ParsedNetwork, parse
from planforge.runtime.cuda.driver import GpuResources, Grid
from planforge.runtime.inference.arrays import Buffer
from planforge.runtime.inference.engine import Engine
from planforge.runtime.messages import Observe, Plan, Shape
from planforge.runtime.samples import Feed, count_samples, read_samples
from planforge.runtime.tensorrt.tensors import dtype_name
from planforge.runtime.tensorrt.toolkit import Toolkit

_FLOATS = ("float32", "float16")
_KERNELS = ("find_amax", "count_bins")
_THREADS = 256
_ELEMENTS_PER_BLOCK = 1 << 16
_MOST_BLOCKS_PER_TENSOR = 32


@dataclass(frozen=True)
class _OnDevice:
    pointer: int
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.pointer, False)
        return {"version": 3, "data": data, "shape": self.shape, "typestr": self.dtype.str, "stream": None}


def observe(request: Observe, toolkit: Toolkit) -> Path:
    gpu, job = toolkit.require_gpu("measure activations"), toolkit.job
    plan = Plan(job.out / "observer.engine", request.network.plugins)
    build_observer(request, toolkit, plan.engine)
    totals: dict[str, Histogram] = defaultdict(Histogram)
    total = count_samples(request.samples)
    with GpuResources(gpu) as resources, closing(Engine(plan, job.device, max_graphs=0)) as engine:
        observer = _Observer(engine, resources)
        for done, feed in enumerate(read_samples(request.samples)):
            job.reporter.progress("Calibrating", done, total)
            for name, histogram in observer.measure(feed).items():
                totals[name] += histogram
    plan.engine.unlink()
    job.reporter.progress("Calibrating", total, total)
    path = job.out / "statistics"
    write_histograms(path, {name: totals[name] for name in request.tensors if name in totals}, total)
    return path


def build_observer(request: Observe, toolkit: Toolkit, path: Path) -> None:
    """Build an engine that has the request's tensors as further outputs."""
    trt = toolkit.trt
    parsed = parse(toolkit, request.network, request.options, strong=not trt.weak_typing)
    inner = _inner_floats(parsed, request.tensors)
    types = {*(spec.dtype for spec in parsed.inputs + parsed.outputs), *(dtype_name(t.dtype) for t in inner)}
    if trt.weak_typing and "float16" in types:  # a model that was exported in FP16 does not build without
        parsed.config.set_flag(trt.api.BuilderFlag.FP16)
    for tensor in inner:
        parsed.network.mark_output(tensor)
    toolkit.job.reporter.progress("Building", 0, None)
    path.write_bytes(parsed.build())
    toolkit.job.reporter.progress("Building", 1, 1)


def _inner_floats(parsed: ParsedNetwork, names: Iterable[str]) -> list[Any]:
    made = (layer.get_output(index) for layer in parsed.layers for index in range(layer.num_outputs))
    returned = {spec.name for spec in parsed.outputs}
    by_name = {tensor.name: tensor for tensor in made if tensor is not None and tensor.name not in returned}
    return [
        tensor
        for tensor in (by_name[name] for name in names if name in by_name)
        # Floats that only serve to compute a shape never reach the device.
        if dtype_name(tensor.dtype) in _FLOATS and not tensor.is_shape_tensor
    ]


class _Observer:
    def __init__(self, engine: Engine, resources: GpuResources) -> None:
        self._engine, self._gpu, self._stream = engine, resources.gpu, resources.stream()
        specs = (*engine.inputs, *engine.outputs)
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in specs if spec.dtype in _FLOATS}
        self._buffers = {name: Buffer(self._gpu, dtype) for name, dtype in self._dtypes.items()}
        self._table, self._results = (Buffer(self._gpu, np.dtype(dtype)) for dtype in (np.uint64, np.uint32))
        for buffer in (*self._buffers.values(), self._table, self._results):
            resources.callback(buffer.close)
        ptx = pkgutil.get_data("planforge.runtime.builder", "observe.ptx") or b""
        self._kernels = [self._gpu.load_kernel(ptx, name) for name in _KERNELS]

    def measure(self, feed: Feed) -> dict[str, Histogram]:
        tensors = self._run({spec.name: feed[spec.name] for spec in self._engine.inputs})
        histograms = {}
        for (name, tensor), row in zip(tensors.items(), self._reduce(list(tensors.values()))):
            amax, counts = float(row[:1].view(np.float32)[0]), row[1:].astype(np.int64)
            histograms[name] = Histogram(amax, counts, tensor.size - int(counts.sum()))
        return histograms

    def _run(self, feed: Feed) -> dict[str, _OnDevice]:
        shapes = self._engine.output_shapes({name: array.shape for name, array in feed.items()}, feed)
        tensors = {
            name: _OnDevice(self._buffers[name].on_device(shape), shape, self._dtypes[name])
            for name, shape in shapes.items()
            if name in self._dtypes and shape is not None
        }
        # Inputs, and outputs whose size depends on the data, are on the host.
        for name, array in {**feed, **self._engine.infer(feed, out=tensors)}.items():
            if name in self._dtypes and name not in tensors:
                pointer = self._buffers[name].send(array.astype(self._dtypes[name], copy=False), self._stream)
                tensors[name] = _OnDevice(pointer, array.shape, self._dtypes[name])
        return tensors

    def _reduce(self, tensors: list[_OnDevice]) -> np.ndarray:
        """Run the kernels, and return amax and counts for each tensor, laid out as in observe.cu."""
        table = np.array(
            [(tensor.pointer, tensor.size, tensor.dtype.itemsize) for tensor in tensors], np.uint64
        )
        shape = (len(tensors), 1 + BINS)
        results, rows = self._results.on_device(shape), self._results.on_host(shape)
        share = min(
            max(tensor.size for tensor in tensors) // _ELEMENTS_PER_BLOCK + 1, _MOST_BLOCKS_PER_TENSOR
        )
        arguments = (np.uint64(self._table.send(table, self._stream)), np.uint64(results), np.uint32(share))
        self._gpu.zero(results, rows.nbytes, self._stream)
        for kernel in self._kernels:
            self._gpu.launch(kernel, Grid(len(tensors) * share, _THREADS), arguments, self._stream)
        self._results.fetch(rows, self._stream)
        self._gpu.synchronize(self._stream)
        return rows
