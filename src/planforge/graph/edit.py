"""Adding, replacing and removing nodes. A tensor that survives an edit keeps its name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import numpy as np
import onnx_ir as ir

from planforge.graph.nodes import initializers, required

Operand = ir.Value | np.ndarray | Sequence[int] | None
"""A node's input. Anything but a value becomes an initializer; a list of ints becomes INT64."""


class Editor:
    """Edits one model in place. What it adds gets names that the model does not use yet."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._added: list[ir.Node] = []
        self._taken = {value.name for value in initializers(model)}
        self._taken.update(value.name for graph in model.graphs() for value in graph.inputs)
        for node in model.graph.all_nodes():
            self._taken.update((node.name, *(value.name for value in node.outputs)))

    @contextmanager
    def recording(self) -> Iterator[list[ir.Node]]:
        """Collect the nodes that are inserted within the block."""
        outer, self._added = self._added, []
        yield self._added
        outer += self._added
        self._added = outer

    def name(self, wanted: str) -> str:
        """Reserve `wanted`, with a number appended if it is taken."""
        name, number = wanted, 0
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name

    def value(self, near: ir.Node, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        return _initializer(graph_of(near), self.name(f"{near.name}/constant"), array)

    def set_inputs(self, node: ir.Node, *operands: Operand) -> None:
        values = [self.value(node, operand) for operand in operands]
        while values and values[-1] is None:
            values.pop()
        node.resize_inputs(len(values))
        for index, value in enumerate(values):
            node.replace_input_with(index, value)

    def op(self, before: ir.Node, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Insert a node with one output just before `before`, and name it after that node."""
        inputs = [self.value(before, operand) for operand in operands]
        node = ir.node(op_type, inputs, attributes, name=self.name(f"{before.name}/{op_type}"))
        node.outputs[0].name = self.name(f"{node.name}_output")
        before.prepend(node)
        self._added.append(node)
        return node.outputs[0]

    def splice(self, node: ir.Node, body: ir.Graph) -> None:
        """Replace a node with the nodes of `body`. If `body` has inputs, the node's inputs feed them."""
        results = list(body.outputs)
        body.outputs.clear()
        for formal, actual in zip(body.inputs, chain(node.inputs, repeat(None)), strict=False):
            for user, index in tuple(formal.uses()):
                user.replace_input_with(index, actual)
        for key in list(body.initializers):
            value = body.initializers.pop(key)
            value.name = self.name(f"{node.name}/{key}")
            graph_of(node).register_initializer(value)
        for inner in list(body):
            body.remove(inner)
            inner.name = self.name(f"{node.name}/{inner.op_type}")
            for value in inner.outputs:
                value.name = value.name and self.name(f"{inner.name}_output")
            node.prepend(inner)
            self._added.append(inner)
        replace(node, [self.op(node, "Identity", result) for result in results])

    def constant(self, like: ir.Value, suffix: str, array: np.ndarray) -> ir.Value:
        """A new initializer, in the graph of `like` and named after it."""
        return _initializer(graph_of(like), self.name(f"{like.name}_{suffix}"), np.asarray(array, order="C"))

    def replace_constant(self, node: ir.Node, index: int, array: np.ndarray) -> None:
        """Give one node a new constant. Others that read the old one keep it."""
        node.replace_input_with(index, self.constant(required(node, index), "tuned", array))

    def apply(
        self, op_type: str, inputs: Sequence[ir.Value], dtype: ir.DataType, suffix: str, **attributes: Any
    ) -> ir.Value:
        """Insert a shape-preserving node right after its first input's producer, for all readers to use."""
        source = inputs[0]
        name = self.name(f"{source.name}_{suffix}")
        result = ir.Value(name=name, type=ir.TensorType(dtype), shape=source.shape)
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=self.name(f"{name}/{op_type}"))
        graph = graph_of(source)
        if (producer := source.producer()) is not None:
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.apply("Cast", [value], dtype, dtype.short_name(), to=int(dtype))

    def remove_unused(self) -> None:
        """Remove the nodes and initializers that nothing reads any more."""
        for graph in reversed(list(self._model.graphs())):
            for node in reversed(graph):
                if all(map(_is_unused, node.outputs)):
                    graph.remove(node, safe=True)
            for name in [name for name, value in graph.initializers.items() if _is_unused(value)]:
                del graph.initializers[name]


def replace(node: ir.Node, values: Sequence[ir.Value]) -> None:
    """Remove a node. `values` take over the names, types and uses of the outputs that it has."""
    for old, new in zip((value for value in node.outputs if value.name), values, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph_of(node).remove(node, safe=True)


def replace_with_constants(node: ir.Node, arrays: Sequence[np.ndarray]) -> None:
    for old, array in zip(node.outputs, arrays, strict=True):
        if old.name:
            old.replace_all_uses_with(_initializer(graph_of(node), old.name, array))
    graph_of(node).remove(node, safe=True)


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def graph_of(item: ir.Node | ir.Value) -> ir.Graph:
    assert isinstance(item.graph, ir.Graph)
    return item.graph


def _initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def _is_unused(value: ir.Value) -> bool:
    return not value.uses() and not value.is_graph_output()
