"""Shape inference and constant folding, in one pass over a graph.

No tensor that depends on the inputs' values is removed or renamed, because calibration caches name tensors
and must fit the original file. onnxslim does not promise that.

Nor can onnxscript's `fold_constants` (0.7.2) do the folding. With it, and with this module still inferring
shapes, two tests of tests/graph fail. It drops an Identity between activations, and so a tensor's name; it
folds sizes that a target may yet change; and it writes `value_ints` into opsets whose Constant lacks that
attribute. Three of ten small models also came out with other bytes. It would save little code, since shape
inference needs the constants computed in any case.
"""

import math
from collections.abc import Iterable
from enum import IntEnum

import onnx_ir as ir
from onnx_ir.passes import common as passes

from planforge.graph import edit
from planforge.graph.nodes import (
    Dimension,
    attribute,
    constant,
    dimensions,
    initializers,
    is_standard,
    opset_of,
    required,
    subgraphs,
)
from planforge.graph.passes.evaluate import Constants
from planforge.graph.passes.infer import OperandTypeError, ShapeError, infer_node

_SHAPE_ARITHMETIC = 4096  # elements; when nothing is folded, only tensors as small as shapes are computed


class Folding(IntEnum):
    NOTHING = 0
    CONSTANTS = 1
    SHAPES = 2
    """Also fold Shape and Size nodes, which bakes the inputs' sizes into the graph."""


def fold(model: ir.Model, folding: Folding) -> None:
    """Infer types and shapes, and fold, in place. Raises ShapeError for a node that rejects its inputs."""
    for value in initializers(model):
        if value.const_value is not None:
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
    declared = [(value.type, dimensions(value)) for value in model.graph.outputs]
    ConstantFolder(model, folding, opset_of(model), edit.Editor(model)).visit(model.graph)
    for value, (kind, shape) in zip(model.graph.outputs, declared, strict=True):
        value.type = kind or value.type
        _keep_declared_shape(value, shape)
    if folding:
        passes.RemoveUnusedNodesPass()(model)


def annotate(model: ir.Model) -> None:
    """Infer types and shapes in place, unless every tensor already has a type."""
    if any(value.name and not value.type for node in model.graph.all_nodes() for value in node.outputs):
        fold(model, Folding.NOTHING)


def _keep_declared_shape(output: ir.Value, declared: list[Dimension] | None) -> None:
    """Keep an output's declared dimensions wherever inference found no number."""
    found = dimensions(output)
    if declared is not None and found is None:
        output.shape = ir.Shape(declared)
    elif declared is not None and found is not None and len(found) == len(declared):
        output.shape = ir.Shape(
            given if size is None or (isinstance(size, str) and isinstance(given, str)) else size
            for size, given in zip(found, declared, strict=True)
        )


class ConstantFolder:
    """Infers and folds nodes of one opset, which it must be given in topological order."""

    def __init__(self, model: ir.Model, folding: Folding, opset: int, editor: edit.Editor) -> None:
        self._main = model.graph
        self._opset = opset
        self._folding = folding
        self._constants = Constants(self._opset, math.inf if folding else _SHAPE_ARITHMETIC)
        self._editor = editor

    def visit(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            self._visit_node(node)

    def _visit_node(self, node: ir.Node) -> None:
        if self._folding and is_standard(node) and self._simplify(node):
            return
        for body in subgraphs(node):
            if node.op_type == "Loop":
                for inner, outer in zip(body.inputs, node.inputs, strict=False):
                    inner.type = inner.type or (outer.type if outer is not None else None)
            self.visit(body)
        self._infer(node)
        results = self._constants.visit(node)
        if results is not None and self._may_fold(node):
            edit.replace_with_constants(node, results)

    def _infer(self, node: ir.Node) -> None:
        try:
            infer_node(node, self._opset, self._constants)
        except ShapeError as error:
            # A subgraph may never run with these shapes, and the types after a custom op are only guesses.
            has_custom_ops = not all(map(is_standard, self._main.all_nodes()))
            if node.graph is self._main and not (has_custom_ops and isinstance(error, OperandTypeError)):
                raise

    def _may_fold(self, node: ir.Node) -> bool:
        if not self._folding or any(value.is_graph_output() for value in node.outputs):
            return False
        return self._folding == Folding.SHAPES or all(v is None or v.is_initializer() for v in node.inputs)

    def _simplify(self, node: ir.Node) -> bool:
        """Rewrite the nodes that stand in the way of folding. Returns whether the node is gone."""
        if node.op_type == "CastLike" and (dtype := required(node, 1).dtype):
            node.op_type = "Cast"
            self._editor.set_inputs(node, node.inputs[0])
            edit.set_attribute(node, "to", int(dtype))
        elif node.op_type == "If" and (condition := constant(node.inputs[0])) is not None:
            branch = attribute(node, "then_branch" if condition.item() else "else_branch")
            with self._editor.recording() as added:
                self._editor.splice(node, branch)
            self.visit(tuple(added))
            return True
        elif node.outputs[0].is_graph_output():
            return False
        elif node.op_type == "Constant" and (array := constant(node.outputs[0])) is not None:
            edit.replace_with_constants(node, [array])
            return True
        elif node.op_type == "Identity" and required(node).is_initializer():
            node.outputs[0].replace_all_uses_with(required(node))  # tied weights stay one tensor
            edit.graph_of(node).remove(node, safe=True)
            return True
        return False
