"""Graphs that make ONNX Runtime compute what an engine will.

ONNX Runtime runs FP16 nodes in FP32 and drops the casts between them, which hides overflow. So every node
is made FP32 here, and its result is rounded through the narrow type. Run them with optimisations off.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from planforge.calibration.cache import usable
from planforge.graph.edit import Editor
from planforge.graph.nodes import constant, name_of, operand, opset_of
from planforge.precision import ops
from planforge.precision.convert import SourceModel
from planforge.precision.float import casts
from planforge.precision.quantize import qdq
from planforge.runtime.messages import Typing

_EXACT = ops.MOVES | ops.QDQ | {"Abs", "Max", "Min", "Neg", "Relu", "Where"}


def simulation(model: ir.Model, typing: Typing, ranges: Mapping[str, float] | None = None) -> ir.Model:
    """A graph that mimics the engine. A weakly typed builder is assumed to lower every node it may."""
    model = model.clone()
    if ranges and "int8" in typing.flags:
        _apply_cache(model, typing, ranges)
    if half := next((flag for flag in ops.HALVES if flag in typing.flags), None):
        _fold_weights(model)
        free = (node for node in model.graph.all_nodes() if casts.is_retypable(node, opset_of(model)))
        lowered = {name_of(node) for node in free if node.op_type not in ops.QDQ} - set(typing.fp32_nodes)
        casts.retype(model, dict.fromkeys(lowered, ops.DTYPES[half]))
    _round_results(model)
    _fold_weights(model)
    casts.drop_redundant_casts(model)
    return model


def quantization_alone(source: SourceModel) -> ir.Model:
    """The same without the rounding of 16-bit floats. It is quicker to make, and may be optimised."""
    if source.recipe.by_cache:
        converted = source.convert()
        return simulation(converted.model, replace(converted.typing, flags=("int8",)), converted.ranges)
    model = source.model.clone()
    source.write_qdq(model, source.plan(), qdq.FoldingQuantizer)
    return model


def _round_results(model: ir.Model) -> None:
    narrow = casts.widen(model)
    editor = Editor(model)
    for node, dtype in narrow.items():
        for value in ops.float_outputs(node) if node.op_type not in _EXACT else ():
            uses = list(value.uses())
            rounded = editor.cast(editor.cast(value, dtype), ops.FLOAT)
            for user, index in uses:
                user.replace_input_with(index, rounded)


def _fold_weights(model: ir.Model) -> None:
    """Quantize weights once. Without its optimisations ONNX Runtime would do so for every sample."""
    editor = Editor(model)
    for node in model.graph.all_nodes():
        if node.op_type != "QuantizeLinear" or (source := node.inputs[0]) is None:
            continue
        array, scales, zero = (constant(operand(node, index)) for index in range(3))
        dtype, axis = node.outputs[0].dtype, node.attributes.get_int("axis", 1)
        if array is None or scales is None or zero is None or zero.any() or scales.ndim > 1 or not array.ndim:
            continue
        for user in node.successors():
            ours = dtype in ops.QUANTIZED_TYPES
            if dtype and ours and user.op_type == "DequantizeLinear" and user.inputs[1] is node.inputs[1]:
                folded = editor.constant(source, "rounded", qdq.round_trip(array, scales, axis, dtype))
                user.outputs[0].replace_all_uses_with(folded)
    editor.remove_unused()


def _apply_cache(model: ir.Model, typing: Typing, ranges: Mapping[str, float]) -> None:
    """Mimic a calibration cache: quantize unpinned nodes' inputs and outputs, except within a fusion."""
    pinned = {*typing.fp32_nodes, *typing.fp16_nodes}
    nodes = [
        node for node in model.graph if name_of(node) not in pinned and node.op_type not in casts.ANY_TYPE
    ]
    layers = [node for node in nodes if node.op_type in ops.LAYERS and ops.is_constant(ops.operands(node)[1])]
    fused = _fused_values(nodes)
    written = {value: list(value.consumers()) for node in nodes for value in ops.float_outputs(node)}
    read = {
        value: [user for user in value.consumers() if name_of(user) not in pinned]
        for node in nodes
        for value in ops.activations(node)
    }
    quantizer = qdq.Quantizer(model, qdq.Scaling(ir.DataType.INT8))
    ranges = dict(ranges)
    for node in reversed(nodes):
        if node.op_type == "Concat" and (amax := ranges.get(name_of(node.outputs[0]))):
            # TensorRT writes a Concat's inputs straight into its output, at the output's scale.
            ranges.update(dict.fromkeys(map(name_of, ops.activations(node)), amax))
    for value, readers in {**read, **written}.items():
        if readers and value not in fused and usable(ranges.get(name_of(value))):
            quantizer.activation(value, ranges[name_of(value)], readers)
    for layer in layers:
        quantizer.weights(layer)


def _fused_values(nodes: list[ir.Node]) -> set[ir.Value]:
    """Tensors that never leave a kernel: those between a layer and its bias, residual sum and activation."""
    free, fused = set(nodes), set[ir.Value]()
    for node in nodes:
        if node.op_type not in ops.LAYERS | ops.EPILOGUE:
            continue
        result = node.outputs[0]
        users = result.consumers()
        # A sum joins the kernel of one of its inputs only; x * sigmoid(x) is one kernel.
        taken = any(user.op_type == "Add" and not fused.isdisjoint(ops.activations(user)) for user in users)
        alone = len(users) == 1 or all(user.op_type in ("Mul", "Sigmoid", "HardSigmoid") for user in users)
        if alone and not taken and all(user in free and user.op_type in ops.EPILOGUE for user in users):
            fused.add(result)
    return fused
