"""`planforge.Engine`: calling a TensorRT engine from Python."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from typing import Any, Dict, Iterable, Iterator, Mapping, Sequence

import numpy as np

from planforge.runtime.cuda.driver import NoGpuError, open_gpu
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded
from planforge.runtime.inference.arrays import MAPPINGS, pinned_array
from planforge.runtime.inference.executor import Executor, QuerySlot
from planforge.runtime.inference.release import find_plan
from planforge.runtime.messages import Plan, Plugin, Profile, Shape, TensorSpec
from planforge.runtime.tensorrt import compat
from planforge.runtime.tensorrt.header import read_header
from planforge.runtime.tensorrt.tensors import complete_shapes

MAX_GRAPHS = 8


class Outputs(Dict[str, Any]):
    """An engine's outputs by name. `outputs[0]` gives one by position."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def open_executor(plan: Plan, device: int, max_graphs: int = MAX_GRAPHS) -> Executor:
    """Load an engine with the TensorRT that its header names."""
    trt = compat.load(read_header(plan.engine).runtime or "auto")
    try:
        gpu = open_gpu(device)
    except NoGpuError as error:
        raise NoGpuError(f"It takes a GPU to load {plan.engine}, but {error}.") from error
    return Executor(trt, gpu, plan, max_graphs)


class Engine:
    """An engine loaded on a GPU. Any thread may call it; calls take turns.

        with Engine("detector.engine") as engine:
            boxes = engine(images)["boxes"]

    `path` is an engine file or a release folder; `model` chooses one of a release's several. `plugins` are
    libraries to load first, besides a release's own. `max_graphs` is how many sets of input shapes keep a
    CUDA graph; 0 turns graphs off.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Plan,
        device: int = 0,
        *,
        model: str | None = None,
        plugins: Iterable[str | os.PathLike[str] | Plugin] = (),
        max_graphs: int = MAX_GRAPHS,
    ) -> None:
        if max_graphs < 0:
            raise InputError(f"`max_graphs` is {max_graphs}. Give a count, or 0 for no CUDA graphs.")
        self.plan, self.device = locate(path, model, plugins), device
        self._executor = executor = open_executor(self.plan, device, max_graphs)
        self._close = weakref.finalize(self, executor.close)
        self._output_names = executor.outputs.names
        self.inputs: tuple[TensorSpec, ...] = executor.loaded.inputs
        self.outputs: tuple[TensorSpec, ...] = executor.loaded.outputs
        self.profiles: tuple[Profile, ...] = executor.loaded.profiles
        self.metadata = executor.loaded.header.metadata or {}

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        """`engine(x, y)`, `engine(x, mask=y)` or `engine({"x": x, "mask": y})`."""
        if named:
            names = self._executor.inputs.names
            if len(arrays) > len(names) or named.keys() & set(names[: len(arrays)]):
                raise InputError(f"An input was given twice. The engine's inputs are {', '.join(names)}.")
            return self.infer({**dict(zip(names, arrays)), **named})
        return self.infer(arrays[0] if len(arrays) == 1 and isinstance(arrays[0], MAPPINGS) else arrays)

    def infer(self, inputs: Any, *, out: Mapping[str, Any] | None = None, copy: bool = True) -> Outputs:
        """Run one query, and return when it is done.

        `inputs` is a mapping by name, a list or tuple by position, or one array. An array with
        `__cuda_array_interface__` is read where it lies. `out` names arrays, on the host or the device, to
        write outputs into. With `copy=False` the other outputs are views that the next call overwrites.
        """
        return Outputs(zip(self._output_names, self._executor.call(inputs, out, copy)))

    def stream(self, queries: Iterable[Any], *, copy: bool = True) -> Iterator[Outputs]:
        """Run queries in order, uploading each while the one before it computes.

        A query's arrays may be refilled as soon as the next query is asked for. Its outputs come once the
        next is under way. With `copy=False` they are views, good until the next outputs are asked for.
        """

        def read(slot: QuerySlot) -> Outputs:
            return Outputs(
                zip(self._output_names, [a.copy() for a in slot.results] if copy else slot.results)
            )

        return self._executor.overlap(queries, read, timed=False)

    def pinned_inputs(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, np.ndarray]:
        """New page-locked arrays to fill and pass in, which are uploaded without a copy on the host.

        An input that `shapes` leaves out gets its profile's best shape, but for the sizes that it shares
        with those given. The arrays outlive the engine.
        """
        chosen, executor = complete_shapes(self.profiles, shapes or {}), self._executor
        with executor:
            return {
                name: pinned_array(executor.gpu, chosen[name], dtype)
                for name, dtype in zip(executor.inputs.names, executor.inputs.dtypes)
            }

    def output_shapes(
        self, shapes: Mapping[str, Sequence[int]] | None = None, values: Mapping[str, Any] | None = None
    ) -> dict[str, Shape | None]:
        """The outputs' shapes for inputs of these shapes. None where a size depends on the data.

        `values` has those of every shape tensor. Without it, each gets its profile's best.
        """
        deciding = [spec.name for spec in self._executor.loaded.shape_inputs.values()]
        if values and (lacking := [name for name in deciding if name not in values]):
            raise InputError(f"`values` lacks {', '.join(lacking)}. Give those of every shape tensor.")
        given = [tuple(np.ravel(values[name]).tolist()) for name in deciding] if values else []
        with self._executor:
            chosen = complete_shapes(self.profiles, shapes or {})
            context = self._executor.contexts.for_shapes((*chosen.values(), *given))
            return dict(zip(self._output_names, context.output_shapes))

    def close(self) -> None:
        """Wait for the GPU and free all that the engine holds. Closing again does nothing."""
        self._close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Engine({str(self.plan.engine)!r}, device={self.device})"


def locate(
    path: str | os.PathLike[str] | Plan,
    model: str | None,
    plugins: Iterable[str | os.PathLike[str] | Plugin],
) -> Plan:
    plan = path if isinstance(path, Plan) else find_plan(expanded(path), model)
    listed = [plugins] if isinstance(plugins, (str, os.PathLike)) else plugins
    further = tuple(plugin if isinstance(plugin, Plugin) else Plugin(os.fspath(plugin)) for plugin in listed)
    return replace(plan, plugins=plan.plugins + further)
