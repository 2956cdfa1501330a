"""Measuring activations with ONNX Runtime, one sample on each core."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.calibration.binning import HistogramCollector, warm_up
from planforge.calibration.statistics import Statistics
from planforge.datasets.loader import map_in_order, usable_cores
from planforge.graph.nodes import name_of, sources
from planforge.graph.session import Session
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Reporter
from planforge.runtime.samples import Feed

_NODES_PER_STAGE = 8
_NOT_IN_NUMPY = ("BFLOAT", "FLOAT8", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2")
_TASK = "Calibrating"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class _Stage:
    session: Session
    read_later: frozenset[str]

    def advance(self, live: Feed, outputs: Feed) -> Feed:
        return {name: value for name, value in (live | outputs).items() if name in self.read_later}


class StagedModel:
    """A model split into stages of a few nodes, so that every tensor is seen and few are in memory.

    One session with every tensor as an output would hold gigabytes for a large detector. The `example` input
    is run once to find the types of the tensors between stages, which a model need not declare.
    """

    def __init__(self, model: ir.Model, example: Feed) -> None:
        self._model = model.clone()
        self._model.graph.sort()
        self._inputs = [name_of(value) for value in self._model.graph.inputs if not value.is_initializer()]
        self._nodes = list(self._model.graph)
        self._last_reader = {value: at for at, node in enumerate(self._nodes) for value in sources(node)}
        self._stages: list[_Stage] = []
        self.peak_bytes = 0
        """The most memory that the tensors of `example` took at once."""
        self._split(self._only_inputs(example))

    @property
    def threads(self) -> int:
        """How many feeds to run side by side: one on each core, if their tensors fit in memory."""
        return min(usable_cores(), max(_room_for_activations() // max(self.peak_bytes, 1), 1))

    def tensors(self, feed: Feed) -> Iterator[Feed]:
        """The float tensors, inputs and outputs too, a stage at a time. Several threads may call it."""
        live = self._only_inputs(feed)
        yield _floats(live)
        for stage in self._stages:
            outputs = stage.session.run(live)
            yield _floats(outputs)
            live = stage.advance(live, outputs)
            del outputs

    def _only_inputs(self, feed: Feed) -> Feed:
        if lacking := [name for name in self._inputs if name not in feed]:
            raise InputError(
                f"a calibration sample has no {', '.join(lacking)}; it needs every input of the model"
            )
        return {name: feed[name] for name in self._inputs}

    def _split(self, live: Feed) -> None:
        start = 0
        for end in range(_NODES_PER_STAGE, len(self._nodes) + _NODES_PER_STAGE, _NODES_PER_STAGE):
            remaining = self._add_stage(start, end, live)
            if remaining is not None:
                live, start = remaining, end

    def _add_stage(self, start: int, end: int, live: Feed) -> Feed | None:
        """Returns the tensors that later stages need, or None if one of them cannot be a NumPy array."""
        nodes = self._nodes[start:end]
        read_later = frozenset(name_of(value) for value, at in self._last_reader.items() if at >= end)
        stage = _Stage(Session(self._stage_model(nodes, live), threads=1, arena=False), read_later)
        arrays = _arrays(stage.session.run(live))
        if any(name_of(value) not in arrays for value in _writes(nodes) if value.name in read_later):
            return None
        self.peak_bytes = max(self.peak_bytes, sum(array.nbytes for array in (live | arrays).values()))
        self._stages.append(stage)
        return stage.advance(live, arrays)

    def _stage_model(self, nodes: Sequence[ir.Node], live: Feed) -> ir.Model:
        graph = self._model.graph
        reads = dict.fromkeys(value for node in nodes for value in sources(node) if value.graph is graph)
        inputs = [value for value in reads if value.name in live]
        for value in inputs:
            value.dtype, value.shape = ir.DataType.from_numpy(live[name_of(value)].dtype), None
        outputs = [value for value in _writes(nodes) if _fits_numpy(value)]
        weights = [value for value in reads if value.is_initializer()]
        opsets = graph.opset_imports
        view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, opset_imports=opsets)
        view.name = "stage"
        functions = list(self._model.functions.values())
        return ir.Model(view.clone(), ir_version=self._model.ir_version, functions=functions)


class CpuPass:
    """Calibration on the CPU. Creating it measures the first sample, which gives `seconds_per_sample`."""

    def __init__(self, model: ir.Model, first: Feed) -> None:
        self._model = StagedModel(model, first)
        self._collector = HistogramCollector()
        self._threads = self._model.threads
        warm_up()  # compiling must not count as a sample's time
        started = time.perf_counter()
        self._observe(first)
        self.seconds_per_sample = (time.perf_counter() - started) / self._threads

    def finish(self, others: Iterable[Feed], expected: int, reporter: Reporter) -> Statistics:
        done = 1
        for _ in map_in_order(self._observe, others, self._threads):
            reporter.progress(_TASK, done, expected if done < expected else None)
            done += 1
        reporter.progress(_TASK, done, done)
        return Statistics(self._collector.histograms(), done, "the CPU")

    def _observe(self, feed: Feed) -> None:
        for stage in self._model.tensors(feed):
            self._collector.add(stage)
            del stage  # or two stages would be in memory at once


def _writes(nodes: Sequence[ir.Node]) -> Iterator[ir.Value]:
    return (value for node in nodes for value in node.outputs if value.name)


def _fits_numpy(value: ir.Value) -> bool:
    return not (value.dtype and value.dtype.name.startswith(_NOT_IN_NUMPY))


def _arrays(values: Feed) -> Feed:
    """Leave out sequences, which ONNX Runtime returns as lists."""
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _floats(values: Feed) -> Feed:
    return {name: array for name, array in _arrays(values).items() if array.dtype.kind == "f"}


def _room_for_activations() -> int:
    """An eighth of the memory, which leaves room for ONNX Runtime's copies and for other jobs."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory // 8
