"""Refusing a graph that breaks ONNX's rules, while allowing what TensorRT's users rely on.

onnx.checker.check_model would refuse plugins in the default domain, outputs without a shape, and any
model above 2 GB.
"""

import onnx
import onnx_ir as ir

from planforge.graph.nodes import all_nodes, describe, is_standard, opset_of, schema, subgraphs
from planforge.runtime.errors import InputError

OLDEST_OPSET = 7


def sort_and_check_wiring(model: ir.Model) -> None:
    """Put the nodes in topological order, in place, or say why they have none."""
    for node in all_nodes(model):
        for value in node.inputs:
            if value is not None and not _is_defined(value):
                raise _invalid(f"{describe(node)} reads {value.name!r}, which nothing produces")
    for value in model.graph.outputs:
        if not _is_defined(value):
            raise _invalid(f"nothing produces its output {value.name!r}")
    try:
        model.graph.sort()
    except ValueError:
        raise _invalid("its nodes form a cycle") from None


def check_nodes(model: ir.Model) -> None:
    opset, newest = opset_of(model), onnx.defs.onnx_opset_version()
    for node in filter(is_standard, model.graph.all_nodes()):
        if not OLDEST_OPSET <= opset <= newest:
            raise InputError(
                f"The model uses opset {opset}; expected {OLDEST_OPSET} to {newest}. Export it with opset 17."
            )
        if node.op_type != "Constant" and not subgraphs(node):
            _check_node(node, opset)


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _check_node(node: ir.Node, opset: int) -> None:
    # TensorRT takes an op from a later opset than the model's, as in LayerNormalization under 13.
    while schema(node.op_type, opset) is None:
        opset += 1
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(ir.serde.serialize_node(node), context)
    except onnx.checker.ValidationError as error:
        raise _invalid(f"{describe(node)}: {str(error).splitlines()[0].strip(' .')}") from None


def _invalid(reason: str) -> InputError:
    return InputError(f"The model is not valid: {reason}. Export it again.")
