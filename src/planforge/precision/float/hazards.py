"""Finding the nodes that FP16 or BF16 would break, from structure, constants and observed magnitudes.

If a tensor does not fit in 16 bits, its producer and its readers stay in FP32. So do the nodes after them
until the values are in range again, since a cast halfway along would only move the overflow.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from planforge.graph.analysis.numerics import EXACT_UP_TO, MEANS, exact_paths
from planforge.graph.nodes import constant, name_of, operand, required, scalar, subgraphs
from planforge.graph.passes.quirks import NO_BF16, has_lengths
from planforge.precision import ops

FP16_MAX = 65504.0
FP16_TINY = 2.0**-14  # the smallest normal FP16 number
_SAFE_MAX = FP16_MAX / 2  # leaves room for data that exceeds what calibration saw
_SMALL_FACTOR = 4.0  # YOLOv5 doubles a Sigmoid before it squares it

_NORMS = {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "LRN"}
_NORMS |= {"MeanVarianceNormalization", "RMSNormalization"}
_SUMS_OF_SQUARES = {"ReduceL2", "ReduceSumSquare"}
_BOUNDED = {"Cos", "Erf", "HardSigmoid", "Log", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"}
_RESCALING = ops.LAYERS | _NORMS | _BOUNDED | {"BatchNormalization"}  # their outputs are in range again
# TensorRT's parser or compiler refuses these in BF16.
_NO_BF16 = {"ConvTranspose", "GlobalLpPool", "GRU", "HardSwish", "LpPool", "Mish", "RoiAlign", "Shrink"}
_NO_BF16 |= NO_BF16
_NORMALISES = "a normalisation accumulates in FP32"


def find_hazards(graph: ir.Graph, precision: str, observed: Mapping[str, float]) -> dict[str, str]:
    """The nodes that must not run in `precision`, "fp16" or "bf16", each with the reason."""
    finder = _HazardFinder(observed, narrow_range=precision == "fp16")
    finder.visit(graph)
    maybe_large = (value for value in graph.inputs if observed.get(name_of(value), math.inf) > EXACT_UP_TO)
    return {name_of(node): why for node, why in exact_paths(graph, maybe_large).items()} | finder.reasons


class _HazardFinder:
    def __init__(self, observed: Mapping[str, float], narrow_range: bool) -> None:
        self.reasons: dict[str, str] = {}
        self._observed = observed
        self._narrow_range = narrow_range
        self._large: dict[ir.Value, str] = {}  # may overflow, as may all that is computed from them
        self._sensitive: dict[ir.Value, str] = {}  # need FP32 until combined with ordinary activations
        self._integral: set[ir.Value] = set()  # floats computed from integers alone, such as positions

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self.visit(body)
                if why := next((self._large[out] for out in body.outputs if out in self._large), None):
                    self._mark(node, why, self._large)
            if node.op_type not in ops.QDQ:
                self._inherit(node)
                self._check_structure(node)
                if self._narrow_range:
                    self._check_constants(node)
                    self._check_range(node)
                elif node.op_type in _NO_BF16:
                    self._pin(node, f"TensorRT has no BF16 {node.op_type}")
                self._check_integers(node)

    def _pin(self, node: ir.Node, why: str) -> None:
        self.reasons.setdefault(name_of(node), why)

    def _mark(self, node: ir.Node, why: str, affected: dict[ir.Value, str]) -> None:
        """Keep a node in FP32, and add its outputs to `affected` unless it brings them back into range."""
        self._pin(node, why)
        if node.op_type not in _RESCALING:
            affected.update(dict.fromkeys(ops.float_outputs(node), why))

    def _inherit(self, node: ir.Node) -> None:
        inputs = ops.activations(node)
        if node.op_type in ops.LAYERS and all(name_of(value) in self._observed for value in inputs):
            return  # a layer is costly in FP32, so its observed magnitudes decide
        if why := next((self._large[value] for value in inputs if value in self._large), None):
            shrinks = node.op_type == "Sqrt" or (node.op_type == "Div" and node.inputs[1] in self._large)
            self._mark(node, why, {} if shrinks else self._large)
        if why := next((self._sensitive[value] for value in inputs if value in self._sensitive), None):
            unmixed = all(value in self._sensitive for value in inputs)
            self._mark(node, why, self._sensitive if unmixed else {})

    def _check_structure(self, node: ir.Node) -> None:
        if node.op_type in _NORMS | _SUMS_OF_SQUARES:
            self._mark(node, _NORMALISES, self._sensitive)
        elif _is_power(node) and any(user.op_type in MEANS for user in node.successors()):
            self._mark(node, _NORMALISES, self._sensitive)
            for centring in _centring(node):
                self._pin(centring, _NORMALISES)
        elif has_lengths(node):
            self._pin(node, "TensorRT's parser builds a recurrent layer with lengths only in FP32")
        elif node.op_type == "CumSum":
            self._pin(node, "a running sum accumulates in FP32")

    def _check_constants(self, node: ir.Node) -> None:
        for index, array in _constants(node):
            peak = max(abs(float(array.min())), abs(float(array.max())))
            if peak > FP16_MAX and node.op_type not in ("Clip", "Max", "Min"):
                # Observed magnitudes cannot clear it: a mask's constant shows only in padded samples.
                self._mark(node, f"the constant {peak:.3g} of {node.name} overflows FP16", self._large)
            elif 0 < peak < FP16_TINY and (array.size == 1 or _multiplies(node, index)):
                self._mark(node, f"the constant {peak:.3g} of {node.name} underflows FP16", self._sensitive)

    def _check_range(self, node: ir.Node) -> None:
        for value in (*ops.activations(node), *ops.float_outputs(node)):
            peak = self._observed.get(name_of(value), 1.0)
            if peak > _SAFE_MAX:
                self._pin(node, f"{value.name} reaches {peak:.3g}, and FP16 ends at {FP16_MAX:.0f}")
            elif 0 < peak < FP16_TINY:
                self._pin(node, f"{value.name} stays below {peak:.3g}, which underflows FP16")
        grows = node.op_type in ("Exp", "ReduceProd") or (_is_power(node) and not _squares_a_sigmoid(node))
        if grows and name_of(node.outputs[0]) not in self._observed and name_of(node) not in self.reasons:
            self._mark(node, f"{node.name} may overflow FP16, and no data shows otherwise", self._large)

    def _check_integers(self, node: ir.Node) -> None:
        inputs = ops.activations(node)
        source = operand(node, 0)
        wide_integers = source is not None and source.dtype in (ir.DataType.INT32, ir.DataType.INT64)
        starts = node.op_type == "Range" or (node.op_type == "Cast" and wide_integers)
        if starts or (inputs and node.op_type not in ops.LAYERS and self._integral.issuperset(inputs)):
            self._pin(node, "it computes on integers, which 16 bits do not hold exactly")
            if node.op_type not in _RESCALING:
                self._integral.update(ops.float_outputs(node))


def _is_power(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        return (scalar(operand(node, 1)) or 0) > 1
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _squares_a_sigmoid(power: ir.Node) -> bool:
    """Whether it squares a small multiple of a Sigmoid's columns, as YOLOv5 does for its boxes' sizes."""
    factor, node = 1.0, required(power).producer()
    while node and node.op_type in ("Mul", "Slice", "Split") and len(sources := ops.activations(node)) == 1:
        factor *= math.prod(float(np.abs(array).max()) for _, array in _constants(node))
        node = sources[0].producer()
    is_square = power.op_type == "Mul" or scalar(power.inputs[1]) == 2
    return bool(node and node.op_type == "Sigmoid" and is_square and factor <= _SMALL_FACTOR)


def _multiplies(node: ir.Node, index: int) -> bool:
    return node.op_type in ("Div", "Mul") or (node.op_type in ops.LAYERS and index < 2)


def _centring(square: ir.Node) -> list[ir.Node]:
    """The `x - mean(x)` before a square. In 16 bits the mean's rounding error can exceed the deviation."""
    for difference in square.predecessors():
        if difference.op_type == "Sub" and ops.made_by(difference.inputs[1]) == "ReduceMean":
            return [difference, *(node for node in difference.predecessors() if node.op_type == "ReduceMean")]
    return []


def _constants(node: ir.Node) -> list[tuple[int, np.ndarray]]:
    if node.op_type == "ConstantOfShape" and "value" in node.attributes and ops.float_outputs(node):
        return [(0, node.attributes["value"].as_tensor().numpy())]
    floats = ((index, value) for index, value in enumerate(node.inputs) if value and ops.is_float(value))
    arrays = ((index, constant(value)) for index, value in floats)
    return [(index, array) for index, array in arrays if array is not None and array.size]
