"""Which layers TensorRT fuses, and where lifting some of them would break a fusion."""

from collections import defaultdict
from collections.abc import Collection, Set

import onnx_ir as ir

from planforge.graph.nodes import name_of
from planforge.precision import ops
from planforge.precision.search.ranking import Names

_BETWEEN_LAYERS = ops.COMMUTING | ops.EPILOGUE | ops.AVERAGES | {"Resize"}
"""Ops that need not leave the quantized type, if the layers on both sides of them have it."""


class Fusions:
    def __init__(self, graph: ir.Graph, quantized: Collection[str]) -> None:
        self._quantized = set(quantized)
        self._writers: dict[str, set[str]] = {}
        self._readers: dict[str, set[str]] = defaultdict(set)
        siblings: dict[ir.Value, list[str]] = defaultdict(list)
        written_by = {value: {f"input {value.name}"} for value in graph.inputs if ops.is_float(value)}
        for node in graph.all_nodes():
            name = name_of(node)
            writers = {writer for value in ops.activations(node) for writer in written_by.get(value, ())}
            if node.op_type in ops.LAYERS:
                self._writers[name], written_by[node.outputs[0]] = writers, {name}
                for writer in writers:
                    self._readers[writer].add(name)
                if name in self._quantized:
                    siblings[ops.operands(node)[0]].append(name)
            elif node.op_type in _BETWEEN_LAYERS:
                written_by.update(dict.fromkeys(node.outputs, writers))
        self.groups: list[Names] = [tuple(names) for names in siblings.values()]
        """The quantized layers that read one tensor. They share its Q node, and often one kernel."""

    def added_boundaries(self, lifted: Set[str], more: Names) -> int:
        """How many more kernels convert between precisions if `more` is lifted too. It may be fewer."""
        touched = {*more, *(writer for name in more for writer in self._writers[name])}
        before = self._quantized - lifted
        after = before.difference(more)
        return sum(self._boundaries(name, after) - self._boundaries(name, before) for name in touched)

    def _boundaries(self, writer: str, quantized: Set[str]) -> int:
        """A quantized layer that must write floats sheds its activation, and floats need a Q kernel."""
        readers = self._readers[writer]
        writes_floats = writer not in quantized or not readers <= quantized
        return (writes_floats and writer in quantized) + (writes_floats and not readers.isdisjoint(quantized))
