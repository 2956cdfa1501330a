"""Moving queries through a loaded engine: upload, compute and download, one at a time or overlapped."""

from __future__ import annotations

import itertools
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, TypeVar

import numpy as np

from planforge.runtime.cuda.driver import Gpu, GpuResources
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.inference.arrays import Array, Buffer, DeviceArray, IoTensors
from planforge.runtime.inference.contexts import ContextPool, ExecutionContext
from planforge.runtime.inference.loaded_engine import LoadedEngine
from planforge.runtime.messages import Infer, Plan, Shape
from planforge.runtime.samples import Feed, count_samples, read_samples, write_samples
from planforge.runtime.tensorrt.compat import TensorRT
from planforge.runtime.tensorrt.toolkit import Toolkit

Result = TypeVar("Result")


class QuerySlot:
    """The buffers of one query in flight, and the events that start and end its three stages."""

    def __init__(self, resources: GpuResources, inputs: IoTensors, outputs: IoTensors) -> None:
        self._gpu = gpu = resources.gpu
        self.inputs = [Buffer(gpu, dtype) for dtype in inputs.dtypes]
        self.outputs = [Buffer(gpu, dtype) for dtype in outputs.dtypes]
        for buffer in self.inputs + self.outputs:
            resources.callback(buffer.close)
        self.starts = [resources.event(timed=True) for _ in range(3)]
        self.ends = [resources.event(timed=True) for _ in range(3)]
        self.results: list[np.ndarray] = []

    def upload(self, arrays: Sequence[Array], stream: int) -> list[int]:
        return [
            self._borrow(array, buffer) if isinstance(array, DeviceArray) else buffer.send(array, stream)
            for buffer, array in zip(self.inputs, arrays)
        ]

    def _borrow(self, array: DeviceArray, buffer: Buffer) -> int:
        if array.stream is not None:
            self._gpu.synchronize(array.stream)
        return array.pointer or buffer.reserve(0)

    def compute(
        self, context: ExecutionContext, addresses: list[int], targets: Sequence[Array | None]
    ) -> Sequence[Any]:
        """Queue the engine's work, and give the shapes of its outputs."""
        for buffer, shape, target in zip(self.outputs, context.output_shapes, targets):
            if isinstance(target, DeviceArray):
                addresses.append(self._borrow(target, buffer))
            else:
                addresses.append(0 if shape is None else buffer.on_device(shape))
        if None in context.output_shapes:
            return context.run_sized_by_data(tuple(addresses), self.outputs)
        context.run(tuple(addresses))
        return context.output_shapes

    def download(self, shapes: Sequence[Shape], targets: Sequence[Array | None], stream: int) -> list[Any]:
        return [
            target.owner
            if isinstance(target, DeviceArray)
            else buffer.fetch(buffer.on_host(shape) if target is None else target, stream)
            for buffer, shape, target in zip(self.outputs, shapes, targets)
        ]

    def milliseconds(self) -> list[float]:
        """The times of upload, compute and download. The query must have run with `timed`."""
        return [self._gpu.elapsed(start, end) for start, end in zip(self.starts, self.ends)]


class Executor:
    """Runs queries on one engine. `with executor:` takes its lock and makes the CUDA context current."""

    def __init__(self, trt: TensorRT, gpu: Gpu, plan: Plan, max_graphs: int) -> None:
        self.gpu = gpu
        self._lock = threading.RLock()
        self._closed = False
        self._resources = resources = GpuResources(gpu)
        with gpu, ExitStack() as on_failure:
            on_failure.push(resources)
            self.loaded = loaded = LoadedEngine(trt, gpu, plan)
            resources.callback(loaded.close)
            loaded.require_plain_tensors()
            self.inputs, self.outputs = IoTensors("Input", loaded.inputs), IoTensors("Output", loaded.outputs)
            self.contexts = ContextPool(loaded, resources, max_graphs)
            resources.callback(self.contexts.clear)
            self._streams = (resources.stream(), self.contexts.stream, resources.stream())
            self._slot = QuerySlot(resources, self.inputs, self.outputs)
            on_failure.pop_all()
        self._spare_slots: list[QuerySlot] = []
        self._no_targets = [None] * len(loaded.outputs)

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if self._closed:
                raise PlanforgeError("The engine is closed. Open it again.")
            self.gpu.__enter__()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        self.gpu.__exit__()
        self._lock.release()

    def context_for(self, arrays: Sequence[Array]) -> ExecutionContext:
        shapes = [array.shape for array in arrays]
        for index, spec in self.loaded.shape_inputs.items():
            array = arrays[index]
            if isinstance(array, DeviceArray):
                raise InputError(f"Input {spec.name!r} decides shapes, so it must be an array on the host.")
            shapes.append(tuple(array.ravel().tolist()))
        return self.contexts.for_shapes(tuple(shapes))

    def call(self, given: Any, out: Mapping[str, Any] | None, copy: bool) -> list[Any]:
        """Run one query and wait for it. All stages use one stream, so no events are needed."""
        arrays, slot, stream = self.inputs.take_inputs(given), self._slot, self.contexts.stream
        with self:
            context = self.context_for(arrays)
            targets = (
                self._no_targets if out is None else self.outputs.take_outputs(out, context.output_shapes)
            )
            try:
                shapes = slot.compute(context, slot.upload(arrays, stream), targets)
                results = slot.download(shapes, targets, stream)
            finally:
                self.gpu.synchronize(stream)  # even after an error, the GPU must be done with the arrays
            if copy:
                return [array.copy() if target is None else array for array, target in zip(results, targets)]
            return results

    def overlap(
        self, queries: Iterable[Any], read: Callable[[QuerySlot], Result], timed: bool
    ) -> Iterator[Result]:
        """Keep two queries in flight. A query's arrays have been read by the time the next is asked for."""
        with self:
            slots = [self.take_slot(), self.take_slot()]
        try:
            submitted = self._submit_each(queries, slots, timed)
            current = next(submitted, None)
            while current:
                try:
                    following = next(submitted, None)
                except Exception:
                    yield self._collect(current, read)  # this query succeeded; the next one failed
                    raise
                yield self._collect(current, read)
                current = following
        finally:
            self._give_back(slots)

    def _submit_each(
        self, queries: Iterable[Any], slots: list[QuerySlot], timed: bool
    ) -> Iterator[QuerySlot]:
        for query, slot in zip(queries, itertools.cycle(slots)):
            self._submit(slot, self.inputs.take_inputs(query), timed)
            yield slot

    def take_slot(self) -> QuerySlot:
        if self._spare_slots:
            return self._spare_slots.pop()
        return QuerySlot(self._resources, self.inputs, self.outputs)

    def _submit(self, slot: QuerySlot, arrays: Sequence[Array], timed: bool) -> None:
        """Queue a query's three stages, and wait until its arrays have been read."""

        def begin(stage: int) -> int:
            stream = self._streams[stage]
            if stage:
                self.gpu.record(slot.ends[stage - 1], self._streams[stage - 1])
                self.gpu.follow(slot.ends[stage - 1], stream)
            if timed:
                self.gpu.record(slot.starts[stage], stream)
            return stream

        with self:
            context = self.context_for(arrays)
            addresses = slot.upload(arrays, begin(0))
            begin(1)
            shapes = slot.compute(context, addresses, self._no_targets)
            slot.results = slot.download(shapes, self._no_targets, begin(2))
            self.gpu.record(slot.ends[2], self._streams[2])
            borrowed = any(isinstance(array, DeviceArray) for array in arrays)
            self.gpu.wait(slot.ends[1 if borrowed else 0])

    def _collect(self, slot: QuerySlot, read: Callable[[QuerySlot], Result]) -> Result:
        with self:
            self.gpu.wait(slot.ends[2])
            return read(slot)

    def _give_back(self, slots: list[QuerySlot]) -> None:
        with self._lock:
            if not self._closed:
                with self.gpu:
                    self._drain()
                for slot in slots:
                    slot.results = []
                self._spare_slots += slots

    def _drain(self) -> None:
        for stream in self._streams:
            self.gpu.synchronize(stream)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                with self.gpu, self._resources:
                    self._drain()


def infer(request: Infer, toolkit: Toolkit) -> Path:
    gpu, path = toolkit.require_gpu("run an engine"), toolkit.job.out / "outputs.samples"
    with closing(Executor(toolkit.trt, gpu, request.plan, max_graphs=0)) as executor:

        def outputs() -> Iterator[Feed]:
            total = count_samples(request.samples)
            for done, feed in enumerate(read_samples(request.samples)):
                toolkit.job.reporter.progress("Running the engine", done, total)
                arrays = executor.call(executor.inputs.cast_floats(feed), None, copy=False)
                yield dict(zip(executor.outputs.names, arrays))

        count = write_samples(path, outputs())
    toolkit.job.reporter.progress("Running the engine", count, count)
    return path
