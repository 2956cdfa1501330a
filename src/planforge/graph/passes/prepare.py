"""From an ONNX file to a graph that TensorRT can build: `prepare` once, then `specialise` per target."""

from collections.abc import Collection, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from planforge.graph.edit import Editor
from planforge.graph.io.check import check_nodes
from planforge.graph.nodes import is_standard, opset_of, schema
from planforge.graph.opset.convert import LOWEST_OPSET, to_opset
from planforge.graph.passes.fold import Folding, fold
from planforge.graph.passes.fuse import fuse_into_convolutions, state_kernel_shapes
from planforge.graph.passes.quirks import fix_quirks
from planforge.graph.passes.shapes import fix_shapes
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile


def prepare(model: ir.Model) -> ir.Model:
    """Check, inline functions, name every node and fold constants.

    Tensors keep their names. Shapes are not folded, since a target may yet ask for other input sizes.
    """
    model = model.clone()
    if model.functions:
        passes.InlinePass()(model)
    check_nodes(model)
    for value in filter(ir.Value.is_graph_output, model.graph.inputs):
        raise InputError(
            f"the input {value.name!r} is also an output, which TensorRT would rename. Remove that output, "
            "or pass it through an Identity node under another name"
        )
    model.graph.name = model.graph.name or "main"
    for node in model.graph.all_nodes():
        model.opset_imports.setdefault(node.domain, 1 if node.domain else LOWEST_OPSET)
    _name_nodes(model)
    opset = opset_of(model)
    if any(is_standard(node) and not schema(node.op_type, opset) for node in model.graph.all_nodes()):
        model = to_opset(model, max(opset, LOWEST_OPSET))
    fold(model, Folding.CONSTANTS)
    return model


def specialise(
    model: ir.Model, profiles: Sequence[Profile], max_opset: int | None, operators: Collection[str] = ()
) -> ir.Model:
    """Fit a prepared model to one target: its input shapes, an opset that it parses, and the ops it has.

    Tensors that survive keep their names and meaning, so ranges measured before this step still hold.
    """
    model = fix_shapes(model, profiles)
    opset = max(min(opset_of(model), max_opset or opset_of(model)), LOWEST_OPSET)
    model = to_opset(model, opset, operators)
    fold(model, Folding.SHAPES)
    if fix_quirks(model):
        fold(model, Folding.SHAPES)
    passes.IdentityEliminationPass()(model)
    fuse_into_convolutions(model)
    state_kernel_shapes(model)
    passes.RemoveUnusedNodesPass()(model)
    return model


def _name_nodes(model: ir.Model) -> None:
    editor, seen = Editor(model), set()
    for index, node in enumerate(model.graph.all_nodes()):
        if not node.name or node.name in seen:
            node.name = editor.name(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)
