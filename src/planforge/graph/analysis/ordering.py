"""Finding outputs such as detections, whose rows may change in order or number after a small error."""

from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph.nodes import Dimension, attribute, dimensions, inner_nodes, is_custom, name_of, sources
from planforge.graph.passes.fold import annotate
from planforge.graph.signature import DATA_DEPENDENT


@dataclass(frozen=True)
class Rows:
    """How the rows of such an output are laid out."""

    group: str
    """Outputs of one group reorder together, as boxes, scores and labels do."""
    axis: int | None
    """The axis of the rows. None for an output that holds their count, such as `num_detections`."""
    batched: bool = False
    """Whether each item along axis 0 has an order of its own."""


def reorderable_outputs(model: ir.Model) -> dict[str, Rows]:
    """The outputs of a prepared model that come from top-k, NMS or a mask."""
    if not any(map(_picks_rows, model.graph.all_nodes())):
        return {}
    model = model.clone()
    annotate(model)
    pickers: dict[ir.Value, frozenset[ir.Node]] = {}
    for node in model.graph:
        if node.op_type not in ("Shape", "Size"):
            found = frozenset(filter(_picks_rows, (node, *inner_nodes(node))))
            found = found.union(*(pickers.get(value, ()) for value in sources(node)))
            pickers.update(dict.fromkeys(node.outputs, found))
    input_sizes = {size for value in model.graph.inputs for size in dimensions(value) or () if size}
    groups: dict[frozenset[ir.Node], str] = {}
    outputs = {}
    for value in model.graph.outputs:
        name, found = name_of(value), pickers.get(value, frozenset())
        if name and found and (rows := _rows(value, found, groups.setdefault(found, name), input_sizes)):
            outputs[name] = rows
    return outputs


def _is_nms_plugin(node: ir.Node) -> bool:
    return is_custom(node) and "nms" in node.op_type.lower()


def _picks_rows(node: ir.Node) -> bool:
    return node.op_type == "TopK" or node.op_type in DATA_DEPENDENT or _is_nms_plugin(node)


def _rows(
    value: ir.Value, pickers: frozenset[ir.Node], group: str, input_sizes: set[int | str]
) -> Rows | None:
    shape = dimensions(value) or []
    if any(map(_is_nms_plugin, pickers)):
        producer = value.producer()
        if producer is not None and _is_nms_plugin(producer) and len(producer.outputs) == 1:
            return Rows(group, 0)  # indices, as NonMaxSuppression gives
        counts = shape[1:] in ([], [1]) and (bool(shape) or value.index() == 0)
        return Rows(group, None if counts else 1, batched=True)
    unknown = [
        axis for axis, size in enumerate(shape) if not isinstance(size, int) and size not in input_sizes
    ]
    kept = {_kept(node) for node in pickers if node.op_type == "TopK"} - {1}
    # Axis 0 is taken for the batch unless no other fits. If none fits, the rows were summed or scattered.
    fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size in kept]
    counted = any(node.op_type in DATA_DEPENDENT for node in pickers)
    axes = sorted((unknown or fixed) if counted else (fixed or unknown), key=lambda axis: axis == 0)
    if not axes:
        return None
    return Rows(group, axes[0], batched=axes[0] > 0 and not counted)


def _kept(top_k: ir.Node) -> Dimension:
    """The `k` of a TopK node."""
    shape = dimensions(top_k.outputs[0])
    return shape[attribute(top_k, "axis", -1)] if shape else None
