"""Execution contexts, each set to one set of input shapes, and the CUDA graphs recorded from them.

A graph is valid only while its context keeps its shapes, so a shape that is to keep its graph needs a context
to itself. All contexts work on one stream, in turn, and so share one block of scratch memory.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Sequence, Tuple

import numpy as np

from planforge.runtime.cuda.driver import Holdings
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.inference.arrays import choose_profile, show_shapes
from planforge.runtime.inference.buffers import Buffer
from planforge.runtime.inference.loaded_engine import LoadedEngine
from planforge.runtime.messages import Profile, Shape
from planforge.runtime.tensorrt.tensors import show_range, show_shape, within

Shapes = Tuple[Shape, ...]
MOST_ROUTES = 8
RECORD_AGAIN_AT = (2, 64, 1024, 16384)


@dataclass
class _Route:
    """One set of input and output addresses, which a graph fixes too."""

    calls: int = 0
    graph: Any = None


class ExecutionContext:
    def __init__(self, program: LoadedEngine, stream: int, record_at: tuple[int, ...]) -> None:
        self._program, self._gpu, self._stream = program, program.gpu, stream
        self._record_at = record_at
        self._names = [spec.name for spec in program.inputs + program.outputs]
        self._routes: OrderedDict[tuple[int, ...], _Route] = OrderedDict()
        self._addresses: tuple[int, ...] = ()
        self._sized_by_data: dict[str, Any] = {}
        self._values: dict[str, np.ndarray] = {}
        self.context = program.create_context()
        self.profile = -1
        self.output_shapes: list[Shape | None] = []  # None where it depends on the data

    def bind(self, profile: int, shapes: dict[str, Shape], values: dict[str, np.ndarray]) -> None:
        """`values` are those of the shape inputs, which TensorRT reads from the host."""
        context, log = self.context, self._program.trt.log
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
                [self._output_shape(spec.name) for spec in self._program.outputs] if agree else []
            )
        except ValueError:  # the rank of an invalid shape is -1
            agree = False
        if not agree or log.thread.errors != errors:
            given = "".join(f", {name} = {array.tolist()}" for name, array in values.items())
            raise InputError(
                f"The engine cannot take {show_shapes(shapes)}{given}:{log.take_errors()}"
                "Each is in range, so check that the sizes which inputs share are equal."
            )
        for spec, shape in zip(self._program.outputs, self.output_shapes):
            if shape is None and spec.name not in self._sized_by_data:
                self._sized_by_data[spec.name] = allocator = _output_allocator(self._program.trt.api)
                context.set_output_allocator(spec.name, allocator)

    def _output_shape(self, name: str) -> Shape | None:
        if name not in self._sized_by_data:
            shape = tuple(self.context.get_tensor_shape(name))
            if all(size >= 0 for size in shape):
                return shape
        return None

    def run_sized_by_data(self, addresses: tuple[int, ...], buffers: Sequence[Buffer]) -> list[Any]:
        """Run with some outputs' sizes unknown, growing `buffers` as TensorRT asks, and give every shape."""
        allocators = [self._sized_by_data.get(spec.name) for spec in self._program.outputs]
        for allocator, buffer in zip(allocators, buffers):
            if allocator:
                allocator.buffer = buffer
        self.enqueue(addresses)
        return [
            allocator.shape if allocator else shape
            for allocator, shape in zip(allocators, self.output_shapes)
        ]

    def run(self, addresses: tuple[int, ...]) -> None:
        route = self._routes.get(addresses) or self._open_route(addresses)
        route.calls += 1
        if route.calls in self._record_at:
            self.enqueue(addresses)  # TensorRT does work that it has put off, which a graph must not hold
            self._record(route)
        elif route.graph is not None:
            self._gpu.replay(route.graph, self._stream)
        else:
            self.enqueue(addresses)

    def enqueue(self, addresses: tuple[int, ...]) -> None:
        context, bound = self.context, True
        if addresses != self._addresses:
            bound = all(
                context.set_tensor_address(name, address)
                for name, address in zip(self._names, addresses)
                if address and name not in self._values
            )
            self._addresses = addresses if bound else ()
        if not bound or not context.execute_async_v3(self._stream):
            trt = self._program.trt
            raise PlanforgeError(
                f"{trt} failed to run the engine:{trt.log.take_errors()}Check the inputs' values."
            )

    @property
    def has_graph(self) -> bool:
        return any(route.graph is not None for route in self._routes.values())

    def _open_route(self, addresses: tuple[int, ...]) -> _Route:
        if len(self._routes) >= MOST_ROUTES:
            self._drop_graph(self._routes.popitem(last=False)[1])
        return self._routes.setdefault(addresses, _Route())

    def _record(self, route: _Route) -> None:
        """Loops, and plugins that wait for the GPU, cannot be recorded. They are then enqueued each time."""
        trt, context, stream = self._program.trt, self.context, self._stream
        self._drop_graph(route)
        with trt.log.muted():
            if trt.can_capture(context, stream):
                route.graph = self._gpu.capture(stream, lambda: context.execute_async_v3(stream))

    def _drop_graph(self, route: _Route) -> None:
        graph, route.graph = route.graph, None
        if graph is not None:
            self._gpu.destroy_graph(graph)

    def _forget_graphs(self) -> None:
        while self._routes:
            self._drop_graph(self._routes.popitem()[1])

    def stop_recording(self) -> None:
        self._record_at = ()
        self._forget_graphs()

    def close(self) -> None:
        self._forget_graphs()
        self.context = None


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
    """The lanes of the shapes last used. With none to spare, the one longest unused is set anew."""

    def __init__(self, program: LoadedEngine, holdings: Holdings, max_graphs: int) -> None:
        self._program = program
        self.stream = holdings.stream()
        self.scratch_size = program.trt.scratch_size(program.engine)
        self._scratch = holdings.memory(self.scratch_size)
        self._max_graphs = max_graphs if program.gpu.has_graphs else 0
        self._lanes: list[ExecutionContext] = []
        self._bound: OrderedDict[Shapes, ExecutionContext] = OrderedDict()

    def for_shapes(self, shapes: Shapes) -> ExecutionContext:
        """The shape of each input, then the elements of each shape input. Those default to the best."""
        lane = self._bound.get(shapes)
        if lane is not None:
            self._bound.move_to_end(shapes)
            return lane
        named = {spec.name: shape for spec, shape in zip(self._program.inputs, shapes)}
        profile = choose_profile(self._program.profiles, named)
        values = self._shape_inputs(self._program.profiles[profile], named, shapes[len(named) :])
        lane = self._spare(profile) or self._open()
        self._bound = OrderedDict((key, other) for key, other in self._bound.items() if other is not lane)
        lane.bind(profile, named, values)
        self._bound[shapes] = lane
        return lane

    def _shape_inputs(
        self, profile: Profile, shapes: dict[str, Shape], given: Shapes
    ) -> dict[str, np.ndarray]:
        arrays = {}
        for place, spec in enumerate(self._program.shape_inputs.values()):
            allowed = profile[spec.name].values
            assert allowed
            elements = given[place] if given else allowed.opt
            if not within(elements, allowed):
                raise InputError(
                    f"Input {spec.name!r} is {show_shape(elements)}, but the engine takes "
                    f"{show_range(allowed)}."
                )
            arrays[spec.name] = np.array(elements, spec.dtype).reshape(shapes[spec.name])
        return arrays

    def _spare(self, profile: int) -> ExecutionContext | None:
        if not (self._max_graphs and self._program.trt.shares_profiles):
            return next((lane for lane in self._lanes if lane.profile == profile), None)
        unbound = next((lane for lane in self._lanes if lane not in self._bound.values()), None)
        if unbound or len(self._lanes) < self._max_graphs:
            return unbound
        return next(iter(self._bound.values()))

    def _open(self) -> ExecutionContext:
        # A shape seen once may never come again. Kernels compiled in the background need a new recording.
        record_at = RECORD_AGAIN_AT if self._program.specializes_lazily else (2,)
        lane = ExecutionContext(self._program, self.stream, record_at if self._max_graphs else ())
        self._program.trt.lend_scratch(lane.context, self._scratch, self.scratch_size)
        self._lanes.append(lane)
        return lane

    def clear(self) -> None:
        self._bound.clear()
        while self._lanes:
            self._lanes.pop().close()
