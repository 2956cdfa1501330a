"""Which layers TensorRT fuses, and where lifting some of them would break a fusion."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Set

import onnx_ir as ir

from planforge.graph.nodes import name_of, static_shape
from planforge.precision import ops
from planforge.precision.search.ranking import Names

_BETWEEN_LAYERS = ops.COMMUTING | ops.EPILOGUE | ops.AVERAGES | {"Resize"}
"""Ops that need not leave the quantized type, if the layers on both sides of them have it."""
_ALWAYS_FUSED = {"Clip", "Relu"}
_TOO_FEW_CHANNELS = 16
"""INT8 kernels pad their input to 32 channels. With this many or fewer, that undoes their gain over FP16."""


class Fusions:
    def __init__(self, graph: ir.Graph, quantized: Collection[str]) -> None:
        self._quantized = set(quantized)
        self._writers: dict[str, set[str]] = {}
        self._readers: dict[str, set[str]] = defaultdict(set)
        layers = [node for node in graph.all_nodes() if node.op_type in ops.LAYERS]
        siblings: dict[Hashable, list[str]] = defaultdict(list)
        written_by = {value: {f"input {value.name}"} for value in graph.inputs if ops.is_float(value)}
        for node in graph.all_nodes():
            name = name_of(node)
            writers = {writer for value in ops.activations(node) for writer in written_by.get(value, ())}
            if node.op_type in ops.LAYERS:
                self._writers[name], written_by[node.outputs[0]] = writers, {name}
                for writer in writers:
                    self._readers[writer].add(name)
                if name in self._quantized:
                    siblings[ops.operands(node)[0], _weight_shape(node)[2:]].append(name)
            elif node.op_type in _BETWEEN_LAYERS:
                written_by.update(dict.fromkeys(node.outputs, writers))
        self.groups: list[Names] = [tuple(names) for names in siblings.values()]
        """The quantized layers that read one tensor through one window. They often share a kernel."""
        self._padded = {name_of(layer) for layer in layers if _is_padded(layer)}
        self._activated = {name_of(layer) for layer in layers if _may_shed_activation(layer)}

    def gains(self, shares: Mapping[str, float]) -> Mapping[str, float]:
        """The shares of the compute that INT8 speeds up.

        In a model that is mostly padded layers they all count, or it would lose the INT8 that was asked for.
        """
        rest = {name: share for name, share in shares.items() if name not in self._padded}
        return rest if sum(rest.values()) > 1 / 2 else shares

    def added_boundaries(self, lifted: Set[str], more: Names) -> int:
        """How many more kernels run between the layers if `more` is lifted too. It may be fewer."""
        touched = {*more, *(writer for name in more for writer in self._writers[name])}
        before = self._quantized - lifted
        after = before.difference(more)
        return sum(self._boundaries(name, after) - self._boundaries(name, before) for name in touched)

    def _boundaries(self, writer: str, quantized: Set[str]) -> int:
        """A layer that is read in floats may need a kernel after it, and floats need a Q kernel."""
        readers = self._readers[writer]
        is_read_in_floats = not readers <= quantized
        is_unfused = is_read_in_floats and (writer in quantized or writer in self._activated)
        needs_q = (is_read_in_floats or writer not in quantized) and not readers.isdisjoint(quantized)
        return is_unfused + needs_q


def _weight_shape(layer: ir.Node) -> tuple[int, ...]:
    return static_shape(ops.operands(layer)[1]) or ()


def _is_padded(layer: ir.Node) -> bool:
    is_dense = layer.op_type == "Conv" and layer.attributes.get_int("group", 1) == 1
    return is_dense and any(channels <= _TOO_FEW_CHANNELS for channels in _weight_shape(layer)[1:2])


def _may_shed_activation(layer: ir.Node) -> bool:
    """In a graph with Q/DQ nodes, TensorRT 8.5 fuses a SiLU only if nothing but Q nodes read it."""
    return any(user.op_type in ops.ACTIVATIONS - _ALWAYS_FUSED for user in layer.successors())
