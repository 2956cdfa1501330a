"""Running a graph a few nodes at a time, so that every tensor is seen and few are in memory at once.

One session with every tensor as an output would hold all activations: gigabytes, for a large detector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph.nodes import name_of, sources
from planforge.graph.session import Session
from planforge.runtime.errors import InputError
from planforge.runtime.samples import Feed

_NODES_PER_STAGE = 8
_NOT_IN_NUMPY = ("BFLOAT", "FLOAT8", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2")


@dataclass(frozen=True)
class _Stage:
    session: Session
    read_later: frozenset[str]

    def advance(self, live: Feed, outputs: Feed) -> Feed:
        return {name: value for name, value in (live | outputs).items() if name in self.read_later}


class StagedModel:
    """`example` gives the types of the tensors between stages, which a model need not declare."""

    def __init__(self, model: ir.Model, example: Feed) -> None:
        self._model = model.clone()
        self._model.graph.sort()
        self._inputs = [name_of(value) for value in self._model.graph.inputs if not value.is_initializer()]
        self._nodes = list(self._model.graph)
        self._last_reader = {value: at for at, node in enumerate(self._nodes) for value in sources(node)}
        self._stages: list[_Stage] = []
        self.peak_bytes = 0
        """The most that `example` had in memory at once."""
        self._split(self._only_inputs(example))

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
            handed_on = self._add_stage(start, end, live)
            if handed_on is not None:
                live, start = handed_on, end

    def _add_stage(self, start: int, end: int, live: Feed) -> Feed | None:
        """None if later nodes read what cannot be handed on: a sequence, or a type that NumPy lacks."""
        nodes = self._nodes[start:end]
        read_later = frozenset(name_of(value) for value, at in self._last_reader.items() if at >= end)
        stage = _Stage(Session(self._part(nodes, live), threads=1, arena=False), read_later)
        arrays = {
            name: value for name, value in stage.session.run(live).items() if isinstance(value, np.ndarray)
        }
        if any(name_of(value) not in arrays for value in _writes(nodes) if value.name in read_later):
            return None
        self.peak_bytes = max(self.peak_bytes, sum(array.nbytes for array in (live | arrays).values()))
        self._stages.append(stage)
        return stage.advance(live, arrays)

    def _part(self, nodes: Sequence[ir.Node], live: Feed) -> ir.Model:
        graph = self._model.graph
        reads = dict.fromkeys(value for node in nodes for value in sources(node) if value.graph is graph)
        inputs = [value for value in reads if value.name in live]
        for value in inputs:
            value.dtype, value.shape = ir.DataType.from_numpy(live[name_of(value)].dtype), None
        outputs = [
            value
            for value in _writes(nodes)
            if not (value.dtype and value.dtype.name.startswith(_NOT_IN_NUMPY))
        ]
        weights = [value for value in reads if value.is_initializer()]
        view = ir.GraphView(
            inputs,
            outputs,
            nodes=nodes,
            initializers=weights,
            opset_imports=graph.opset_imports,
            name="stage",
        )
        functions = list(self._model.functions.values())
        return ir.Model(view.clone(), ir_version=self._model.ir_version, functions=functions)


def _writes(nodes: Sequence[ir.Node]) -> Iterator[ir.Value]:
    return (value for node in nodes for value in node.outputs if value.name)


def _floats(values: Feed) -> Feed:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
