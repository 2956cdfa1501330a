"""Finding the outputs whose rows are picked by the data, and so may come in another order or number."""

from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph.nodes import Dimension, attribute, dimensions, inner_nodes, is_custom, sources
from planforge.graph.passes.fold import annotate

_COUNTING_OPS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


@dataclass(frozen=True)
class Rows:
    """Where the rows of an output lie."""

    group: str
    """Outputs of one group reorder together, as boxes, scores and labels do."""
    axis: int | None
    """None for an output that only counts the rows, which its siblings pad to a fixed number."""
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
        if value.name and (found := pickers.get(value, frozenset())):
            rows = _rows(value, found, groups.setdefault(found, value.name), input_sizes)
            if rows:
                outputs[value.name] = rows
    return outputs


def _is_nms_plugin(node: ir.Node) -> bool:
    return is_custom(node) and "nms" in node.op_type.lower()


def _picks_rows(node: ir.Node) -> bool:
    return node.op_type == "TopK" or node.op_type in _COUNTING_OPS or _is_nms_plugin(node)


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
    # Axis 0 is the batch unless nothing else fits. With no such axis, the rows were summed or put back.
    fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size in kept]
    counted = any(node.op_type in _COUNTING_OPS for node in pickers)
    axes = sorted((unknown or fixed) if counted else (fixed or unknown), key=lambda axis: axis == 0)
    if not axes:
        return None
    return Rows(group, axes[0], batched=axes[0] > 0 and not counted)


def _kept(top_k: ir.Node) -> Dimension:
    shape = dimensions(top_k.outputs[0])
    return shape[attribute(top_k, "axis", -1)] if shape else None
