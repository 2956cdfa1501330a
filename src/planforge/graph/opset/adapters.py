"""Rewrites for the ops whose form or meaning changed from one opset to the next.

Most changes only add types, or attributes with a harmless default; those need no entry here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from planforge.graph.edit import Editor, replace, set_attribute
from planforge.graph.nodes import attribute, constant, dimensions, operand, required, static_shape

Rewrite = Callable[[ir.Node, Editor], None]
_MAPPING = "coordinate_transformation_mode"


class Unconvertible(Exception):
    """The node has no equivalent in the other opset. The message completes "because ..."."""


def _nothing(node: ir.Node, editor: Editor) -> None:
    pass


@dataclass(frozen=True)
class Change:
    """How to rewrite these ops when raising a model to `opset` (`up`), or lowering it below (`down`)."""

    opset: int
    op_types: tuple[str, ...]
    up: Rewrite = _nothing
    down: Rewrite = _nothing


def rank_of(node: ir.Node) -> int:
    shape = dimensions(node.inputs[0])
    if shape is None:
        raise Unconvertible("the rank of its input is unknown")
    return len(shape)


def _take(node: ir.Node, name: str, default: object = None) -> object:
    return node.attributes.pop(name).value if name in node.attributes else default


def _fixed(node: ir.Node, index: int, name: str) -> np.ndarray | None:
    value = operand(node, index)
    array = constant(value)
    if value is not None and array is None:
        raise Unconvertible(f"its `{name}` is computed rather than constant")
    return array


def _as_inputs(*names: str, dtype: type | None = np.int64) -> Rewrite:
    """Turn attributes into inputs. A `dtype` of None stands for the type of the node's first input."""

    def rewrite(node: ir.Node, editor: Editor) -> None:
        kind = dtype or (required(node).dtype or ir.DataType.FLOAT).numpy()
        values = [_take(node, name) for name in names]
        editor.set_inputs(node, *node.inputs, *(None if v is None else np.array(v, kind) for v in values))

    return rewrite


def _as_attribute(name: str) -> Rewrite:
    def rewrite(node: ir.Node, editor: Editor) -> None:
        array = _fixed(node, 1, name)
        editor.set_inputs(node, node.inputs[0])
        if array is not None and array.size:
            set_attribute(node, name, array.ravel().tolist())

    return rewrite


def _reduce_down(node: ir.Node, editor: Editor) -> None:
    _as_attribute("axes")(node, editor)
    if "axes" in node.attributes:
        _take(node, "noop_with_empty_axes")
    elif node.op_type in _PLAIN_REDUCTIONS and _take(node, "noop_with_empty_axes"):
        node.op_type = "Identity"
        node.attributes.clear()


def _boolean_reduce_down(node: ir.Node, editor: Editor) -> None:
    if required(node).dtype == ir.DataType.BOOL:
        numbers = editor.op(node, "Cast", node.inputs[0], to=ir.DataType.INT32.value)
        reduced = editor.op(node, node.op_type, numbers, *node.inputs[1:], **node.attributes)
        # A Cast would be wrong for an empty input, whose maximum is the lowest integer and must give False.
        replace(node, [editor.op(node, "Greater", reduced, np.array(0, np.int32))])


def _top_k_up(node: ir.Node, editor: Editor) -> None:
    editor.set_inputs(node, node.inputs[0], np.array([_take(node, "k")], np.int64))


def _pad_up(node: ir.Node, editor: Editor) -> None:
    _as_inputs("pads")(node, editor)
    _as_inputs("value", dtype=None)(node, editor)


def _pad_down(node: ir.Node, editor: Editor) -> None:
    if (axes := _fixed(node, 3, "axes")) is not None:
        rank = rank_of(node)
        places = np.full(2 * rank, 2 * axes.size)  # the index of a 0 that is appended to the pads
        places[np.concatenate([axes % rank, axes % rank + rank])] = np.arange(2 * axes.size)
        pads = editor.op(node, "Gather", editor.op(node, "Concat", node.inputs[1], [0], axis=0), places)
        editor.set_inputs(node, node.inputs[0], pads, node.inputs[2])


def _rename_op(op_type: str) -> Rewrite:
    return lambda node, _: setattr(node, "op_type", op_type)


def _resize_up(node: ir.Node, editor: Editor) -> None:
    editor.set_inputs(node, node.inputs[0], np.zeros(0, np.float32), node.inputs[1])
    set_attribute(node, _MAPPING, "asymmetric")
    scales = constant(node.inputs[2])
    shrinks = scales is not None and scales.max() <= 1
    set_attribute(node, "nearest_mode", "ceil" if shrinks else "floor")


def _drop_empty_resize_inputs(node: ir.Node, editor: Editor) -> None:
    editor.set_inputs(node, *(None if static_shape(value) == (0,) else value for value in node.inputs))


def _resize_down(node: ir.Node, editor: Editor) -> None:
    if "axes" not in node.attributes:
        return
    if attribute(node, _MAPPING) == "tf_crop_and_resize":
        raise Unconvertible("it crops along chosen axes")
    _drop_empty_resize_inputs(node, editor)
    x, axes = node.inputs[0], np.array(_take(node, "axes")) % rank_of(node)
    places = np.arange(rank_of(node))
    places[axes] = rank_of(node) + np.arange(axes.size)

    def widened(unchanged: ir.Value | np.ndarray, given: ir.Value | None) -> ir.Value:
        return editor.op(node, "Gather", editor.op(node, "Concat", unchanged, given, axis=0), places)

    if operand(node, 3) is None:
        editor.set_inputs(node, x, None, widened(np.ones(places.size, np.float32), node.inputs[2]))
    else:
        editor.set_inputs(node, x, None, None, widened(editor.op(node, "Shape", x), node.inputs[3]))


def _split_up(node: ir.Node, editor: Editor) -> None:
    if operand(node, 1) is None:
        set_attribute(node, "num_outputs", len(node.outputs))


def _split_down(node: ir.Node, editor: Editor) -> None:
    if _take(node, "num_outputs") is None:
        return
    # The last part may be shorter, which earlier opsets allow only with explicit sizes.
    parts, axis = len(node.outputs), attribute(node, "axis", 0)
    length = editor.op(node, "Gather", editor.op(node, "Shape", node.inputs[0]), [axis])
    most = editor.op(node, "Div", editor.op(node, "Add", length, [parts - 1]), [parts])
    last = editor.op(node, "Sub", length, editor.op(node, "Mul", most, [parts - 1]))
    editor.set_inputs(node, node.inputs[0], editor.op(node, "Concat", *[most] * (parts - 1), last, axis=0))


def _softmax_up(node: ir.Node, editor: Editor) -> None:
    """Before opset 13, softmax ran over all axes from `axis` on."""
    x, axis, shape = node.inputs[0], attribute(node, "axis", 1), dimensions(node.inputs[0])
    if axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:])):
        set_attribute(node, "axis", axis)
    else:
        rows = editor.op(node, node.op_type, editor.op(node, "Flatten", x, axis=axis), axis=-1)
        replace(node, [editor.op(node, "Reshape", rows, editor.op(node, "Shape", x))])


def _reshape_down(node: ir.Node, editor: Editor) -> None:
    # `allowzero` matters only for empty tensors; PyTorch sets it on every Reshape.
    target = constant(node.inputs[1])
    if target is None or 0 not in target:
        _take(node, "allowzero")


def _shape_down(node: ir.Node, editor: Editor) -> None:
    if node.attributes:
        start, end = attribute(node, "start", 0), attribute(node, "end", np.iinfo(np.int32).max)
        replace(node, [editor.op(node, "Slice", editor.op(node, "Shape", node.inputs[0]), [start], [end])])


def _roi_align_up(node: ir.Node, editor: Editor) -> None:
    set_attribute(node, _MAPPING, "output_half_pixel")


def _roi_align_down(node: ir.Node, editor: Editor) -> None:
    if _take(node, _MAPPING) != "output_half_pixel":
        raise Unconvertible("it shifts by half a pixel")


def _rename_mode(**names: str) -> Rewrite:
    def rewrite(node: ir.Node, editor: Editor) -> None:
        if attribute(node, "mode") in names:
            set_attribute(node, "mode", names[attribute(node, "mode")])

    return rewrite


def _refuse(name: str, *values: str) -> Rewrite:
    def rewrite(node: ir.Node, editor: Editor) -> None:
        if attribute(node, name) in values:
            raise Unconvertible(f"its `{name}` is {attribute(node, name)}")

    return rewrite


def _redefined(node: ir.Node, editor: Editor) -> None:
    raise Unconvertible("the op means something else there")


def _mod_down(node: ir.Node, editor: Editor) -> None:
    if (required(node).dtype or ir.DataType.FLOAT).is_floating_point() and not attribute(node, "fmod"):
        raise Unconvertible("it takes the divisor's sign for floats")


def _pool_down(node: ir.Node, editor: Editor) -> None:
    if set(attribute(node, "dilations", ())) == {1}:
        _take(node, "dilations")


def _dft_up(node: ir.Node, editor: Editor) -> None:
    editor.set_inputs(node, node.inputs[0], operand(node, 1), np.array(_take(node, "axis", 1), np.int64))


def _dft_down(node: ir.Node, editor: Editor) -> None:
    axis = _fixed(node, 2, "axis")
    set_attribute(node, "axis", -2 if axis is None else axis.item())
    editor.set_inputs(node, *node.inputs[:2])


def _quantize_down(node: ir.Node, editor: Editor) -> None:
    dtype = _take(node, "output_dtype")
    if isinstance(dtype, int) and dtype and operand(node, 2) is None:
        zeros = np.zeros(static_shape(node.inputs[1]) or (), ir.DataType(dtype).numpy())
        editor.set_inputs(node, *node.inputs[:2], zeros)


_PLAIN_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
_OTHER_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")

CHANGES = (
    Change(9, ("Upsample",), _as_inputs("scales", dtype=np.float32)),
    Change(9, ("Scan",), _redefined),
    Change(10, ("Upsample",), _rename_op("Resize")),
    Change(10, ("Slice",), _as_inputs("starts", "ends", "axes")),
    Change(10, ("TopK",), _top_k_up),
    Change(11, ("Clip",), _as_inputs("min", "max", dtype=None)),
    Change(11, ("Pad",), _pad_up),
    Change(11, ("Resize",), _resize_up),
    Change(11, ("Scatter",), _rename_op("ScatterElements")),
    Change(12, ("Dropout",), _as_inputs("ratio", dtype=np.float32)),
    Change(13, ("ReduceSum", "Squeeze", "Unsqueeze"), _as_inputs("axes")),
    Change(13, ("Split",), _as_inputs("split")),
    Change(13, ("Resize",), _drop_empty_resize_inputs),
    Change(13, ("Hardmax", "LogSoftmax", "Softmax"), _softmax_up),
    Change(14, ("Reshape",), down=_reshape_down),
    Change(15, ("Shape",), down=_shape_down),
    Change(16, ("RoiAlign",), _roi_align_up, _roi_align_down),
    Change(18, _PLAIN_REDUCTIONS + _OTHER_REDUCTIONS, _as_inputs("axes"), _reduce_down),
    Change(18, ("Split",), _split_up, _split_down),
    Change(18, ("Pad",), down=_pad_down),
    Change(18, ("Resize",), down=_resize_down),
    Change(18, ("ScatterElements", "ScatterND"), down=_refuse("reduction", "max", "min")),
    Change(19, ("AveragePool",), down=_pool_down),
    Change(19, ("Pad",), down=_refuse("mode", "wrap")),
    Change(19, ("Resize",), down=_refuse(_MAPPING, "half_pixel_symmetric")),
    Change(20, ("DFT",), _dft_up, _dft_down),
    Change(20, ("ReduceMax", "ReduceMin"), down=_boolean_reduce_down),
    Change(
        20,
        ("GridSample",),
        _rename_mode(bilinear="linear", bicubic="cubic"),
        _rename_mode(linear="bilinear", cubic="bicubic"),
    ),
    Change(21, ("QuantizeLinear",), down=_quantize_down),
    Change(28, ("Mod",), down=_mod_down),
    Change(29, ("HammingWindow",), _redefined, _redefined),
    Change(29, ("ScatterElements", "ScatterND"), down=_refuse("reduction", "mean")),
)
