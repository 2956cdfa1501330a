"""Computing the tensors that depend only on constants and shapes, with ONNX Runtime."""

import math

import numpy as np
import onnx_ir as ir

from planforge.graph.nodes import (
    RANDOM_OPS,
    Dimension,
    attribute,
    constant,
    dimensions,
    is_standard,
    static_shape,
    subgraphs,
)
from planforge.graph.session import Session, SessionError

_QUANTIZING_OPS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}  # TensorRT needs these kept
_MOVING_OPS = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MAX_GROWTH = 1 << 18  # elements; a node that enlarges its inputs by more, such as an Expand, is not folded
_LONGEST_SHAPE = 16
_UNKNOWN = -(1 << 30)


class Constants:
    """The tensors known ahead of time, computed node by node in topological order.

    A shape with dynamic dimensions is only partly known. Each such dimension is stored as a marker, a large
    negative number, so that ops which only rearrange elements (Gather, Concat, Slice) can still be evaluated.
    """

    def __init__(self, opset: int, largest: float = math.inf) -> None:
        self._opset = opset
        self._largest = largest
        self._known: dict[ir.Value, np.ndarray] = {}
        self._partial: dict[ir.Value, np.ndarray] = {}
        self._names: list[str | None] = [None]
        self._sessions: dict[bytes, Session] = {}

    def value_of(self, value: ir.Value | None) -> np.ndarray | None:
        return self._known[value] if value in self._known else constant(value)

    def sizes(self, value: ir.Value | None) -> list[Dimension] | None:
        """The elements of a tensor that holds a shape, as far as they are known."""
        array = self._partial_value(value)
        if array is None:
            return None
        return [
            self._names[_UNKNOWN - size] if self._is_marker(size) else size for size in array.ravel().tolist()
        ]

    def visit(self, node: ir.Node) -> list[np.ndarray] | None:
        """Evaluate a node as far as possible. Returns its outputs only if they are fully known."""
        if not is_standard(node) or node.op_type in RANDOM_OPS | _QUANTIZING_OPS or subgraphs(node):
            return None
        arrays = [self.value_of(value) for value in node.inputs if value is not None]
        if node.op_type in ("Shape", "Size"):
            results = self._shape_or_size(node)
        elif all(array is not None for array in arrays):
            return self._remember(node, self._compute(node, [array for array in arrays if array is not None]))
        else:
            results = self._rearrange(node)
        if results and any(map(self._is_marker, results[0].ravel().tolist())):
            self._partial[node.outputs[0]] = results[0]
            return None
        return self._remember(node, results)

    def _remember(self, node: ir.Node, results: list[np.ndarray] | None) -> list[np.ndarray] | None:
        self._known.update(zip(node.outputs, results or (), strict=False))
        return results

    def _is_marker(self, size: int) -> bool:
        return 0 <= _UNKNOWN - size < len(self._names)

    def _marker_for(self, size: Dimension) -> int:
        if isinstance(size, int):
            return size
        if size not in self._names:
            self._names.append(size)
        return _UNKNOWN - self._names.index(size)

    def _partial_value(self, value: ir.Value | None) -> np.ndarray | None:
        shape = static_shape(value)
        if value is None or shape is None or value.dtype not in _INDEX_TYPES:
            return None
        if math.prod(shape) > _LONGEST_SHAPE:
            return None
        known = self._partial.get(value, self.value_of(value))
        return np.full(shape, _UNKNOWN, value.dtype.numpy()) if known is None else known

    def _shape_or_size(self, node: ir.Node) -> list[np.ndarray] | None:
        if node.op_type == "Size":
            static = static_shape(node.inputs[0])
            return None if static is None else [np.array(math.prod(static), np.int64)]
        shape = dimensions(node.inputs[0])
        if shape is None:
            return None
        wanted = shape[attribute(node, "start") : attribute(node, "end")]
        return [np.array([self._marker_for(size) for size in wanted], np.int64)]

    def _rearrange(self, node: ir.Node) -> list[np.ndarray] | None:
        if node.op_type not in _MOVING_OPS or node.outputs[0].dtype not in _INDEX_TYPES:
            return None
        arrays = [
            self._partial_value(value) if index == 0 or node.op_type == "Concat" else self.value_of(value)
            for index, value in enumerate(node.inputs)
            if value is not None
        ]
        known = [array for array in arrays if array is not None]
        return self._compute(node, known) if len(known) == len(arrays) else None

    def _compute(self, node: ir.Node, arrays: list[np.ndarray]) -> list[np.ndarray] | None:
        if not all(isinstance(value.type, ir.TensorType) and value.name for value in node.outputs):
            return None
        given = sum(array.size for array in arrays)
        expected = sum(math.prod(static_shape(value) or ()) for value in node.outputs)
        if given > self._largest or expected > given + _MAX_GROWTH:
            return None
        try:
            session = self._session(node)
            return list(session.run(dict(zip(session.inputs, arrays, strict=True))).values())
        except SessionError:
            return None  # ONNX Runtime has no kernel for this type; TensorRT will fold the node

    def _session(self, node: ir.Node) -> Session:
        inputs = [
            None if value is None else ir.Value(name=f"in{index}", type=value.type)
            for index, value in enumerate(node.inputs)
        ]
        outputs = [ir.Value(name=f"out{index}", type=value.type) for index, value in enumerate(node.outputs)]
        alone = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs, name="node")
        given = [value for value in inputs if value is not None]
        graph = ir.Graph(given, outputs, nodes=[alone], opset_imports={"": self._opset}, name="node")
        key = ir.serde.serialize_graph(graph).SerializeToString()
        if key not in self._sessions:
            self._sessions[key] = Session(ir.Model(graph, ir_version=10), optimise=False, threads=1)
        return self._sessions[key]
