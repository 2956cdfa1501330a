"""Writing a run of new nodes at the start or the end of a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from planforge.graph.edit import Editor, Operand
from planforge.graph.nodes import opset_of
from planforge.graph.passes.fold import ConstantFolder, Folding

FLOAT = ir.DataType.FLOAT


class NodeWriter:
    """Its nodes are named `prefix/OpType`, and go before `before` or else at the end."""

    def __init__(self, model: ir.Model, prefix: str, before: ir.Node | None = None) -> None:
        self.editor, self.opset = Editor(model), opset_of(model)
        self.nodes: list[ir.Node] = []
        self._graph, self._prefix, self._before = model.graph, prefix, before
        self._inference = ConstantFolder(model, Folding.NOTHING, self.opset, self.editor)

    def node(self, op_type: str, *operands: Operand, outputs: int = 1, **attributes: Any) -> ir.Node:
        name = self.editor.name(f"{self._prefix}/{op_type}")
        node = ir.node(op_type, [], attributes, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.editor.name(f"{name}_output")
        if self._before:
            self._before.prepend(node)
        else:
            self._graph.append(node)
        self.editor.set_inputs(node, *operands)
        self._inference.visit([node])
        self.nodes.append(node)
        return node

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.node(op_type, *operands, **attributes).outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType = FLOAT) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))


def floats(values: ArrayLike, *shape: int) -> np.ndarray:
    """A constant. Give it its partner's rank, or TensorRT puts a layer between them that no pin reaches."""
    return np.array(values, np.float32).reshape(shape)
