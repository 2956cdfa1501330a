"""Writing Q/DQ pairs: symmetric, per tensor for activations and per output channel for weights."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph.edit import Editor
from planforge.graph.nodes import name_of, operand, required, static_shape
from planforge.graph.passes.fold import annotate
from planforge.graph.passes.quirks import dequantized
from planforge.precision import ops
from planforge.precision.float.hazards import FP16_MAX

HALF_SCALES_OPSET = 19
"""The first opset in which Q/DQ nodes take 16-bit floats."""


@dataclass(frozen=True)
class Scaling:
    """How ranges become the scales of a quantized type."""

    dtype: ir.DataType
    fp16_scales: bool = False
    """Whether scales must survive being stored in FP16."""

    def scales(self, amax: np.ndarray | float) -> np.ndarray:
        scales = np.asarray(amax, np.float32) / np.float32(self.dtype.max)
        if not self.fp16_scales:
            return np.asarray(np.maximum(scales, np.float32(1e-20)))  # a scale must be positive
        nearest = np.clip(scales, 2.0**-24, FP16_MAX).astype(np.float16)
        # FP16's smallest numbers are far apart, and rounding one down would clip much of the range.
        coarse = np.where(nearest < scales * 0.999, np.nextafter(nearest, np.float16(FP16_MAX)), nearest)
        return np.asarray(coarse, np.float32)

    def weight_scales(self, weights: np.ndarray, axis: int) -> np.ndarray:
        return self.scales(np.abs(weights).max(axis=tuple(set(range(weights.ndim)) - {axis})))


def round_trip(array: np.ndarray, scales: np.ndarray, axis: int, dtype: ir.DataType) -> np.ndarray:
    """A constant after quantizing and dequantizing it."""
    scales = np.expand_dims(scales.ravel(), tuple(set(range(array.ndim)) - {axis % array.ndim}))
    steps = np.clip(array / scales, float(dtype.min), float(dtype.max))
    steps = np.rint(steps) if dtype.is_integer() else steps.astype(dtype.numpy())
    result: np.ndarray = steps.astype(np.float32) * scales
    return result


def store_weights_as_floats(model: ir.Model) -> None:
    """Replace INT8 weights, which TensorRT 8 refuses, with floats and a Q node that gives the same values."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        stored, weights = operand(node, 0), dequantized(node) if node.op_type == "DequantizeLinear" else None
        if stored is not None and weights is not None and stored.dtype == ir.DataType.INT8:
            scale = required(node, 1)
            zero = operand(node, 2) or np.zeros(static_shape(scale) or (), np.int8)
            quantized = editor.op(node, "QuantizeLinear", weights, scale, zero, **node.attributes)
            editor.set_inputs(node, quantized, scale, zero)
    editor.remove_unused()
    annotate(model)


class Quantizer:
    """Adds Q/DQ pairs to a model in place."""

    def __init__(self, model: ir.Model, scaling: Scaling) -> None:
        self._editor = Editor(model)
        self._scaling = scaling
        self.added: list[str] = []
        """The names of the new nodes."""

    def activation(self, value: ir.Value, amax: float, readers: Iterable[ir.Node]) -> None:
        """Quantize a tensor. Its `readers` share one pair, so that its producer writes at a single scale."""
        restored = self._pair(value, self._scaling.scales(amax))
        for reader in readers:
            for index in [index for index, read in enumerate(reader.inputs) if read is value]:
                reader.replace_input_with(index, restored)

    def weights(self, layer: ir.Node, rounded: np.ndarray | None = None) -> None:
        """Quantize a layer's weights, or `rounded` instead. They stay floats, as TensorRT 8 needs."""
        axis = ops.channel_axis(layer)
        scales = self._scaling.weight_scales(ops.weights_of(layer), axis)
        if rounded is not None:
            self._editor.replace_constant(layer, 1, rounded)
        layer.replace_input_with(1, self._pair(ops.operands(layer)[1], scales, axis=axis))

    def remove_unused(self) -> None:
        self._editor.remove_unused()

    def _pair(self, value: ir.Value, scales: np.ndarray, **axis: int) -> ir.Value:
        editor, dtype = self._editor, self._scaling.dtype
        scale = editor.constant(value, "scale", scales)
        zero = editor.constant(value, "zero", np.zeros(scales.shape, dtype.numpy()))
        stored = editor.apply("QuantizeLinear", [value, scale, zero], dtype, "q", **axis)
        restored = editor.apply("DequantizeLinear", [stored, scale, zero], ops.FLOAT, "dq", **axis)
        self.added += [name_of(node) for node in (stored.producer(), restored.producer()) if node]
        return restored


class FoldingQuantizer(Quantizer):
    """Writes weights as the values that their Q/DQ pair would give, for a graph that is only simulated."""

    def weights(self, layer: ir.Node, rounded: np.ndarray | None = None) -> None:
        own, axis = ops.weights_of(layer), ops.channel_axis(layer)
        scales = self._scaling.weight_scales(own, axis)
        folded = round_trip(own, scales, axis, self._scaling.dtype) if rounded is None else rounded
        self._editor.replace_constant(layer, 1, folded)
