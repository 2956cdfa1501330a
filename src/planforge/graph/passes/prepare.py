"""From an ONNX file to a graph that TensorRT can build: `prepare` once, then `specialise` per target."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from planforge.graph.edit import Editor, replace, set_attribute
from planforge.graph.io.check import check_nodes
from planforge.graph.nodes import attribute, constant, is_standard, operand, opset_of, schema, static_shape
from planforge.graph.opset.convert import LOWEST_OPSET, to_opset
from planforge.graph.passes.fold import Folding, fold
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


def fuse_into_convolutions(model: ir.Model) -> None:
    """Fold per-channel scales and shifts, such as BatchNormalization, into the convolution before them.

    TensorRT would fuse them too, but quantization scales must be computed from the fused weights. This works
    in place, and a convolution's output takes the name of the last tensor that it absorbed.
    """
    editor = Editor(model)
    for node in filter(_is_convolution, model.graph.all_nodes()):
        while _absorb_reader(node, editor):
            pass


def state_kernel_shapes(model: ir.Model) -> None:
    """Set `kernel_shape` in place: TensorRT 8.5 cannot infer it from weights that pass through Q/DQ."""
    for node in filter(_is_convolution, model.graph.all_nodes()):
        if (shape := static_shape(node.inputs[1])) is not None:
            set_attribute(node, "kernel_shape", list(shape[2:]))


def _is_convolution(node: ir.Node) -> bool:
    return is_standard(node) and node.op_type in ("Conv", "ConvTranspose")


def _absorb_reader(conv: ir.Node, editor: Editor) -> bool:
    output, weights = conv.outputs[0], constant(conv.inputs[1])
    bias = np.zeros(1) if operand(conv, 2) is None else constant(conv.inputs[2])
    if weights is None or bias is None or weights.dtype != np.float32:
        return False
    if output.is_graph_output() or len(output.uses()) != 1 or output.consumers()[0].graph is not conv.graph:
        return False
    reader = output.consumers()[0]
    axis = 0 if conv.op_type == "Conv" else 1
    affine = _affine(reader, output, weights.shape[axis], weights.ndim)
    if affine is None or (axis == 1 and attribute(conv, "group", 1) != 1):
        return False
    scale, shift = affine
    scaled = weights * np.expand_dims(scale, [other for other in range(weights.ndim) if other != axis])
    shifted = bias * scale + shift
    editor.set_inputs(conv, conv.inputs[0], scaled.astype(np.float32), shifted.astype(np.float32))
    replace(reader, [output])
    return True


def _affine(node: ir.Node, x: ir.Value, channels: int, rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and shift that a node applies to each channel of `x`, if that is all it does."""
    others = [constant(value) for value in node.inputs if value is not x]
    terms = [array.astype(np.float64) for array in others if array is not None]
    if not is_standard(node) or len(terms) != len(others) or len(node.outputs) != 1:
        return None
    if node.op_type == "BatchNormalization" and not attribute(node, "training_mode"):
        gain, bias, mean, variance = terms
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return (scale, bias - mean * scale) if scale.shape == (channels,) else None
    if node.op_type not in ("Add", "Mul") or terms[0].ndim > rank:
        return None
    shape = (1,) * (rank - terms[0].ndim) + terms[0].shape
    if terms[0].size != shape[1] or shape[1] not in (1, channels):
        return None
    term = np.broadcast_to(terms[0].ravel(), channels)
    return (term, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), term)
