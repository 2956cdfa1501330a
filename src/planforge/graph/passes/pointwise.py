"""Merging the branches in which YOLOv5 and its kin decode their boxes.

Such a head splits a Sigmoid's columns, scales each part by constants, and joins the parts again. TensorRT 8
runs a kernel for each part's copy out, its arithmetic and its copy back. One polynomial over all the columns
computes the same, and fuses with the Sigmoid.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from planforge.graph import edit
from planforge.graph.nodes import attribute, constant, dimensions, name_of, operand, required, scalar

_ZERO, _ONE = np.zeros(()), np.ones(())


class _Branch(NamedTuple):
    """`square * x**2 + linear * x + offset`, where x is some columns of `source`."""

    source: ir.Value
    columns: range
    nodes: tuple[ir.Node, ...]
    square: np.ndarray = _ZERO
    linear: np.ndarray = _ONE
    offset: np.ndarray = _ZERO


def merge_branches(model: ir.Model, among: Collection[str], limit: float) -> list[ir.Node]:
    """Edit in place, and return the new nodes. Only nodes `among` these merge, to constants up to `limit`."""
    editor = edit.Editor(model)
    with editor.recording() as added:
        for concat in [node for node in model.graph if node.op_type == "Concat" and name_of(node) in among]:
            if not (shape := dimensions(concat.outputs[0])):
                continue
            axis = attribute(concat, "axis") % len(shape)
            branches = _branches_of(concat, axis, among)
            nodes = [concat, *(node for branch in branches for node in branch.nodes)]
            if all(len(branch.nodes) == 1 for branch in branches) or not _stand_alone(nodes):
                continue
            terms = [_joined(branches, term, axis, len(shape)) for term in ("square", "linear", "offset")]
            if all(np.abs(term).max() <= limit for term in terms):
                _write(editor, concat, branches[0].source, terms)
    if added:
        editor.remove_unused()
    return added


def _branches_of(concat: ir.Node, axis: int, among: Collection[str]) -> list[_Branch]:
    """One for each input, if they come from all the columns of one Sigmoid, in order."""
    found = [branch for value in concat.inputs if value and (branch := _branch(value, axis, among))]
    if len(found) < len(concat.inputs) or len({branch.source for branch in found}) != 1:
        return []
    source, columns = found[0].source, [column for branch in found for column in branch.columns]
    is_whole = columns == list(range(len(columns))) and dimensions(source) == dimensions(concat.outputs[0])
    return found if is_whole and (node := source.producer()) and node.op_type == "Sigmoid" else []


def _stand_alone(nodes: Sequence[ir.Node]) -> bool:
    """Whether only the first one's result is read from outside."""
    inner = (value for node in nodes[1:] for value in node.outputs)
    return all(not value.is_graph_output() and set(value.consumers()) <= set(nodes) for value in inner)


def _branch(value: ir.Value, axis: int, among: Collection[str]) -> _Branch | None:
    if (node := value.producer()) is None or name_of(node) not in among:
        return None
    if node.op_type in ("Split", "Slice"):
        columns = _columns(node, value, axis)
        return _Branch(required(node), columns, (node,)) if columns else None
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "Pow"):
        return None
    data, other = required(node, 0), required(node, 1)
    if node.op_type in ("Add", "Mul") and constant(data) is not None:
        data, other = other, data
    if (by := constant(other)) is None or not np.isfinite(by).all() or dimensions(data) != dimensions(value):
        return None
    before = _branch(data, axis, among)
    return before and _followed_by(before, node, by)


def _followed_by(before: _Branch, node: ir.Node, by: np.ndarray) -> _Branch | None:
    a, b, c = before.square, before.linear, before.offset
    match node.op_type:
        case "Add":
            c = c + by
        case "Sub":
            c = c - by
        case "Mul":
            a, b, c = a * by, b * by, c * by
        case "Div" if by.all():
            a, b, c = a / by, b / by, c / by
        case "Pow" if (by == 2).all() and not (a.any() or c.any()):  # or its terms could cancel in 16 bits
            a, b = b * b, _ZERO
        case _:
            return None
    return _Branch(before.source, before.columns, (*before.nodes, node), a, b, c)


def _columns(node: ir.Node, part: ir.Value, axis: int) -> range | None:
    """Where an output of a Split or a Slice lies along this axis."""
    whole = dimensions(required(node)) or []
    if len(whole) <= axis or not isinstance(width := whole[axis], int):
        return None
    if node.op_type == "Slice":
        start, stop, along, step = (scalar(operand(node, index)) for index in range(1, 5))
        if start is None or stop is None or along is None or along % len(whole) != axis:
            return None
        return range(width)[int(start) : int(stop)] if operand(node, 4) is None or step == 1 else None
    sizes = [shape[axis] for shape in map(dimensions, node.outputs) if shape]
    widths = [size for size in sizes if isinstance(size, int)]
    if attribute(node, "axis", 0) % len(whole) != axis or len(widths) < len(node.outputs):
        return None
    edges, index = [0, *accumulate(widths)], node.outputs.index(part)
    return range(edges[index], edges[index + 1])


def _joined(branches: Sequence[_Branch], term: str, axis: int, rank: int) -> np.ndarray:
    """One term's factors for all the columns."""
    factors = [_narrowed(getattr(branch, term), rank) for branch in branches]
    sizes = list(np.max([each.shape for each in factors], axis=0))
    parts = [
        np.broadcast_to(each, [*sizes[:axis], len(branch.columns), *sizes[axis + 1 :]])
        for each, branch in zip(factors, branches, strict=True)
    ]
    return np.concatenate(parts, axis)


def _narrowed(factor: np.ndarray, rank: int) -> np.ndarray:
    """With length 1 along each axis on which it does not vary."""
    factor = factor.reshape((1,) * (rank - factor.ndim) + factor.shape)
    for axis in range(rank):
        if (factor == (first := factor.take([0], axis))).all():
            factor = first
    return factor


def _write(editor: edit.Editor, concat: ir.Node, x: ir.Value, terms: Sequence[np.ndarray]) -> None:
    square, linear, offset = (term.astype(np.float32) for term in terms)
    result = x
    for op_type, other in (("Mul", square), ("Add", linear), ("Mul", x), ("Add", offset)):
        result = editor.op(concat, op_type, result, other)
        result.type, result.shape = x.type, x.shape
    edit.replace(concat, [result])
