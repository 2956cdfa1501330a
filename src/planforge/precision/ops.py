"""Classes of ONNX ops that matter for precision, and queries on their operands."""

import numpy as np
import onnx_ir as ir

from planforge.graph.nodes import attribute, constant, required
from planforge.precision.formats import FORMATS, WITH_QDQ

FLOAT = ir.DataType.FLOAT
DTYPES = {name: ir.DataType[each.onnx_type] for name, each in FORMATS.items()}
HALVES = {name: dtype for name, dtype in DTYPES.items() if name not in WITH_QDQ and dtype != FLOAT}
"""The types narrower than FP32 that tensors are cast to."""
QUANTIZED_TYPES = {DTYPES[name]: name for name in WITH_QDQ}
_FLOATS = {FLOAT, *HALVES.values()}

LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
"""The ops called "layers" in this package. They do nearly all of the compute, and get quantized."""
QDQ = {"QuantizeLinear", "DequantizeLinear"}
_RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
COMMUTING = _RESHAPES | {"Concat", "MaxPool", "Slice", "Split"}
"""TensorRT moves a Q node up through these, so they run on quantized values."""
MOVES = COMMUTING | {"DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "SpaceToDepth", "Tile"}
"""These select values and compute none, so they add no rounding error."""
AVERAGES = {"AveragePool", "GlobalAveragePool"}
ACTIVATIONS = {"Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Sigmoid"}
ACTIVATIONS |= {"Softplus", "Tanh"}
EPILOGUE = ACTIVATIONS | {"Add", "BatchNormalization", "Mul"}
"""TensorRT can fuse these into the layer before them."""


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in _FLOATS


def is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None


def made_by(value: ir.Value | None) -> str | None:
    """The op type of a value's producer."""
    producer = None if value is None else value.producer()
    return None if producer is None else producer.op_type


def float_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and is_float(value)]


def float_outputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if is_float(value)]


def activations(node: ir.Node) -> list[ir.Value]:
    """A node's floating-point inputs that are not constants."""
    return [value for value in float_inputs(node) if not is_constant(value)]


def operands(layer: ir.Node) -> tuple[ir.Value, ir.Value]:
    """A layer's data and weights."""
    return required(layer, 0), required(layer, 1)


def weights_of(layer: ir.Node) -> np.ndarray:
    """The weights of a layer that is known to have constant ones."""
    weights = constant(layer.inputs[1])
    assert weights is not None
    return weights


def channel_axis(layer: ir.Node) -> int:
    """The axis of a layer's weights that runs over its output channels."""
    return 0 if layer.op_type == "Conv" or attribute(layer, "transB") else 1
