"""Rounding a layer's weights so that their errors cancel on real inputs.

Weights are rounded one after another, and each is first adjusted for the errors so far, in proportion to how
their inputs correlate. This is OPTQ (Frantar et al., 2023), applied in blocks to bound its cost.
"""

import math

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from planforge.precision import ops
from planforge.precision.quantize.qdq import Scaling

_BLOCK = 144  # correlations are measured among this many inputs: 16 channels of a 3x3 kernel
_ROWS_PER_SAMPLE = 128
_DAMPING = 0.02  # added to the diagonal, against overfitting to few samples


def is_roundable(layer: ir.Node) -> bool:
    return layer.op_type != "ConvTranspose" and not layer.attributes.get_int("transA", 0)


class WeightRounder:
    """Gathers the second moments of one layer's inputs, then rounds its weights."""

    def __init__(self, layer: ir.Node) -> None:
        self._layer = layer
        weights = ops.weights_of(layer)
        self._weights = weights.T if ops.channel_axis(layer) else weights
        self._groups = layer.attributes.get_int("group", 1)
        width = math.prod(self._weights.shape[1:])
        self._block = max(size for size in range(1, _BLOCK + 1) if width % size == 0)
        self._moments = np.zeros((self._groups, width // self._block, self._block, self._block), np.float32)

    def sampled(self, data: np.ndarray, seed: int) -> np.ndarray:
        """Some of the rows that the weights multiply in one input, for `add`. Any thread may call it."""
        rows = self._patches(data, seed) if self._layer.op_type == "Conv" else _rows(data, seed)
        return np.ascontiguousarray(np.moveaxis(rows.reshape(len(rows), *self._moments.shape[:3]), 0, 2))

    def add(self, blocks: np.ndarray) -> None:
        self._moments += blocks.swapaxes(2, 3) @ blocks

    def _patches(self, data: np.ndarray, seed: int) -> np.ndarray:
        kernel = self._weights.shape[2:]
        dilations = self._layer.attributes.get_ints("dilations", [1] * len(kernel))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        padded = np.pad(data, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
        dense = sliding_window_view(padded, spans, tuple(range(2, data.ndim)))
        taps = (slice(None),) * data.ndim + tuple(slice(None, None, step) for step in dilations)
        windows = np.moveaxis(dense[taps], 1, data.ndim - 1)
        places = windows.shape[: data.ndim - 1]
        patches: np.ndarray = windows[np.unravel_index(_random_rows(math.prod(places), seed), places)]
        return patches

    def rounded(self, scaling: Scaling) -> np.ndarray:
        """Float weights that quantize without error, at the scales of the original weights."""
        groups, blocks, block, _ = self._moments.shape
        scales = scaling.weight_scales(self._weights, 0)[:, None]
        steps = self._weights.reshape(len(scales), -1) / scales
        steps = np.ascontiguousarray(steps.reshape(groups, -1, blocks, block).transpose(0, 2, 3, 1))
        feedback, errors = self._error_feedback(), np.zeros_like(steps)
        most = scaling.dtype.max
        for at in range(block):
            passed_on = (feedback[:, :, at : at + 1, :at] @ errors[:, :, :at])[:, :, 0]
            chosen = np.clip(np.rint(steps[:, :, at] + passed_on), -most, most)
            errors[:, :, at], steps[:, :, at] = steps[:, :, at] - chosen, chosen
        result: np.ndarray = steps.transpose(0, 3, 1, 2).reshape(len(scales), -1) * scales
        result = result.reshape(self._weights.shape)
        return result.T if ops.channel_axis(self._layer) else result

    def _error_feedback(self) -> np.ndarray:
        """How much of each earlier error goes to each weight: L of the moments' factors L.T @ D @ L."""
        moments = np.nan_to_num(self._moments, posinf=0, neginf=0).astype(np.float64)
        power = np.trace(moments, axis1=2, axis2=3)[..., None, None] / self._block
        damped = moments + np.eye(self._block) * (_DAMPING * power + 1e-30)
        factor = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1].swapaxes(2, 3)
        return np.ascontiguousarray(factor / np.diagonal(factor, axis1=2, axis2=3)[..., None], np.float32)


def _rows(data: np.ndarray, seed: int) -> np.ndarray:
    rows = data.reshape(-1, data.shape[-1])
    return rows.take(_random_rows(len(rows), seed), axis=0)


def _random_rows(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(count, min(count, _ROWS_PER_SAMPLE), replace=False)
