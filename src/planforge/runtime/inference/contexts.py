"""Execution contexts, each set to one set of input shapes, and the CUDA graphs recorded from them.

A graph is valid only while its context keeps its shapes, so a shape that is to keep its graph needs a context
to itself. All contexts work on one stream, in turn, and so share one block of scratch memory.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Sequence, Tuple

import numpy as np

from planforge.runtime.cuda.driver import GpuResources
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.inference.arrays import Buffer
from planforge.runtime.inference.loaded_engine import LoadedEngine
from planforge.runtime.messages import Profile, Shape
from planforge.runtime.tensorrt.tensors import choose_profile, show_range, show_shape, show_shapes, within

Shapes = Tuple[Shape, ...]
MOST_BINDINGS = 8
RECORD_AGAIN_AT = (2, 64, 1024, 16384)


@dataclass
class _Binding:
    """One set of input and output addresses. A CUDA graph is valid only for those it captured."""

    calls: int = 0
    graph: int | None = None


class ExecutionContext:
    def __init__(self, loaded: LoadedEngine, stream: int, record_at: tuple[int, ...]) -> None:
        self._loaded, self._gpu, self._stream = loaded, loaded.gpu, stream
        self._record_at = record_at
        self._names = [spec.name for spec in loaded.inputs + loaded.outputs]
        self._bindings: OrderedDict[tuple[int, ...], _Binding] = OrderedDict()
        self._addresses: tuple[int, ...] = ()
        self._sized_by_data: dict[str, Any] = {}
        self._values: dict[str, np.ndarray] = {}
        self.native = loaded.create_context()
        self.profile = -1
        self.output_shapes: list[Shape | None] = []  # None where it depends on the data

    def bind(self, profile: int, shapes: dict[str, Shape], values: dict[str, np.ndarray]) -> None:
        """Set the profile and input shapes. `values` has the shape tensors, which stay on the host."""
        context, log = self.native, self._loaded.trt.log
        self._gpu.synchronize(self._stream)
        self._forget_graphs()
        if context.active_optimization_profile != profile:
            self._addresses = ()
            if not context.set_optimization_profile_async(profile, self._stream):
                raise PlanforgeError(f"TensorRT cannot switch to profile {profile}:{log.take_errors()}")
        self.profile, self._values = profile, values
        for name, array in values.items():
            context.set_tensor_address(name, array.ctypes.data)
        # Not `infer_shapes`: where shapes disagree, 8.5 raises from it without the GIL, and crashes.
        errors = log.thread.errors
        try:
            agree = all(context.set_input_shape(*entry) for entry in shapes.items())
            self.output_shapes = (
                [self._output_shape(spec.name) for spec in self._loaded.outputs] if agree else []
            )
        except ValueError:  # the rank of an invalid shape is -1
            agree = False
        if not agree or log.thread.errors != errors:
            given = "".join(f", {name} = {array.tolist()}" for name, array in values.items())
            raise InputError(
                f"The engine cannot take {show_shapes(shapes)}{given}:{log.take_errors()}"
                "Each shape is in range, so check that the sizes which inputs share are equal"
                f"{', and that the values are in range' if values else ''}."
            )
        for spec, shape in zip(self._loaded.outputs, self.output_shapes):
            if shape is None and spec.name not in self._sized_by_data:
                self._sized_by_data[spec.name] = allocator = _output_allocator(self._loaded.trt.api)
                context.set_output_allocator(spec.name, allocator)

    def _output_shape(self, name: str) -> Shape | None:
        if name not in self._sized_by_data:
            shape = tuple(self.native.get_tensor_shape(name))
            if all(size >= 0 for size in shape):
                return shape
        return None

    def run_sized_by_data(self, addresses: tuple[int, ...], buffers: Sequence[Buffer]) -> list[Any]:
        """Run with some outputs' sizes unknown, growing `buffers` as TensorRT asks, and give every shape."""
        allocators = [self._sized_by_data.get(spec.name) for spec in self._loaded.outputs]
        for allocator, buffer in zip(allocators, buffers):
            if allocator:
                allocator.buffer = buffer
        self.enqueue(addresses)
        return [
            allocator.shape if allocator else shape
            for allocator, shape in zip(allocators, self.output_shapes)
        ]

    def run(self, addresses: tuple[int, ...]) -> None:
        binding = self._bindings.get(addresses) or self._add_binding(addresses)
        binding.calls += 1
        if binding.calls in self._record_at:
            self.enqueue(addresses)  # lets TensorRT finish deferred work, which must not be captured
            self._record(binding)
        elif binding.graph is not None:
            self._gpu.libcuda.replay(binding.graph, self._stream)
        else:
            self.enqueue(addresses)

    def enqueue(self, addresses: tuple[int, ...]) -> None:
        context, bound = self.native, True
        if addresses != self._addresses:
            bound = all(
                context.set_tensor_address(name, address)
                for name, address in zip(self._names, addresses)
                if address and name not in self._values
            )
            self._addresses = addresses if bound else ()
        if not bound or not context.execute_async_v3(self._stream):
            trt = self._loaded.trt
            raise PlanforgeError(
                f"{trt} failed to run the engine:{trt.log.take_errors()}Check the inputs' values."
            )

    @property
    def has_graph(self) -> bool:
        return any(binding.graph is not None for binding in self._bindings.values())

    def _add_binding(self, addresses: tuple[int, ...]) -> _Binding:
        if len(self._bindings) >= MOST_BINDINGS:
            self._drop_graph(self._bindings.popitem(last=False)[1])
        return self._bindings.setdefault(addresses, _Binding())

    def _record(self, binding: _Binding) -> None:
        """Capture a CUDA graph. If loops or plugins that synchronise prevent it, calls are enqueued."""
        trt, context, stream = self._loaded.trt, self.native, self._stream
        self._drop_graph(binding)
        with trt.log.muted():
            if trt.can_capture(context, stream):
                binding.graph = self._gpu.libcuda.capture(stream, lambda: context.execute_async_v3(stream))

    def _drop_graph(self, binding: _Binding) -> None:
        graph, binding.graph = binding.graph, None
        if graph is not None:
            self._gpu.libcuda.destroy_graph(graph)

    def _forget_graphs(self) -> None:
        while self._bindings:
            self._drop_graph(self._bindings.popitem()[1])

    def stop_recording(self) -> None:
        self._record_at = ()
        self._forget_graphs()

    def close(self) -> None:
        self._forget_graphs()
        self.native = None


def _output_allocator(api: Any) -> Any:
    class Allocator(api.IOutputAllocator):  # type: ignore[misc]
        buffer: Buffer
        shape: Shape = ()

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return self.buffer.reserve(size)

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.buffer.reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


class ContextPool:
    """One context for each recently used set of shapes. When full, the least recently used is rebound."""

    def __init__(self, loaded: LoadedEngine, resources: GpuResources, max_graphs: int) -> None:
        self._loaded = loaded
        self.stream = resources.stream()
        self.scratch_size = loaded.trt.scratch_size(loaded.engine)
        self._scratch = resources.memory(self.scratch_size)
        self._max_graphs = max_graphs
        self._contexts: list[ExecutionContext] = []
        self._bound: OrderedDict[Shapes, ExecutionContext] = OrderedDict()

    def for_shapes(self, shapes: Shapes) -> ExecutionContext:
        """The context for these input shapes, which the shape tensors' values may follow (default: opt)."""
        context = self._bound.get(shapes)
        if context is not None:
            self._bound.move_to_end(shapes)
            return context
        named = {spec.name: shape for spec, shape in zip(self._loaded.inputs, shapes)}
        profile = choose_profile(self._loaded.profiles, named)
        given = shapes[len(named) :] or tuple(self._loaded.opt_values(profile).values())
        values = self._shape_inputs(self._loaded.profiles[profile], named, given)
        context = self._spare(profile) or self._open()
        self._bound = OrderedDict((key, other) for key, other in self._bound.items() if other is not context)
        context.bind(profile, named, values)
        self._bound[shapes] = context
        return context

    def _shape_inputs(
        self, profile: Profile, shapes: dict[str, Shape], given: Shapes
    ) -> dict[str, np.ndarray]:
        arrays = {}
        for spec, elements in zip(self._loaded.shape_inputs.values(), given):
            allowed = profile[spec.name].values
            if allowed and not within(elements, allowed):
                raise InputError(
                    f"Input {spec.name!r} is {show_shape(elements)}, but the engine takes "
                    f"{show_range(allowed)}."
                )
            arrays[spec.name] = np.array(elements, spec.dtype).reshape(shapes[spec.name])
        return arrays

    def _spare(self, profile: int) -> ExecutionContext | None:
        if not (self._max_graphs and self._loaded.trt.shares_profiles):
            return next((context for context in self._contexts if context.profile == profile), None)
        unbound = next((context for context in self._contexts if context not in self._bound.values()), None)
        if unbound or len(self._contexts) < self._max_graphs:
            return unbound
        return next(iter(self._bound.values()))

    def _open(self) -> ExecutionContext:
        # Capture on the second call, and again once TensorRT-RTX may have compiled faster kernels.
        record_at = RECORD_AGAIN_AT if self._loaded.specializes_lazily else (2,)
        context = ExecutionContext(self._loaded, self.stream, record_at if self._max_graphs else ())
        self._loaded.trt.lend_scratch(context.native, self._scratch, self.scratch_size)
        self._contexts.append(context)
        return context

    def clear(self) -> None:
        self._bound.clear()
        while self._contexts:
            self._contexts.pop().close()
