"""Folding per-channel scales and shifts, such as BatchNormalization, into the convolution before them.

TensorRT would fuse them too, but quantization scales must be computed from the fused weights.
"""

import numpy as np
import onnx_ir as ir

from planforge.graph import edit
from planforge.graph.nodes import attribute, constant, is_standard, operand, static_shape


def fuse_into_convolutions(model: ir.Model) -> None:
    """Fuse in place. A convolution's output takes the name of the last tensor that it absorbed."""
    editor = edit.Editor(model)
    for node in filter(_is_convolution, model.graph.all_nodes()):
        while _absorb_reader(node, editor):
            pass


def state_kernel_shapes(model: ir.Model) -> None:
    """Set `kernel_shape` in place: TensorRT 8.5 cannot infer it from weights that pass through Q/DQ."""
    for node in filter(_is_convolution, model.graph.all_nodes()):
        if (shape := static_shape(node.inputs[1])) is not None:
            edit.set_attribute(node, "kernel_shape", list(shape[2:]))


def _is_convolution(node: ir.Node) -> bool:
    return is_standard(node) and node.op_type in ("Conv", "ConvTranspose")


def _absorb_reader(conv: ir.Node, editor: edit.Editor) -> bool:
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
    edit.replace(reader, [output])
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
