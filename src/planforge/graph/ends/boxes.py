"""Each head's decoder as ONNX nodes, which leave a detector with the one output `detections`.

They give what `runtime/decoding/decoders.py` gives before NMS. They use only ops that TensorRT 8.5 has,
keep indices as integers, and do their arithmetic on the few rows that are kept. TensorRT 8.5 hands
GatherElements and its neighbours to Myelin, which ignores pins and may run them in FP16.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from planforge.graph.ends.spec import ADDED, BoxOutput
from planforge.graph.ends.writer import NodeWriter, floats
from planforge.graph.nodes import dimensions, name_of
from planforge.runtime.decoding.decoders import cell_grid
from planforge.runtime.decoding.heads import DETECTIONS, Fit, Shape
from planforge.runtime.errors import InputError

_Pair = tuple[ir.Value, ir.Value]
_AXES_AS_INPUT = 18  # the opset from which ReduceMax has no such attribute


def give_detections(
    model: ir.Model, boxes: BoxOutput, fit: Fit, shapes: Mapping[str, Shape]
) -> list[ir.Node]:
    """Edit the model in place, and return the new nodes. `shapes` are those of its outputs."""
    graph = model.graph
    inputs, outputs = ({name_of(value): value for value in side} for side in (graph.inputs, graph.outputs))
    if DETECTIONS in inputs:
        raise InputError(f"`task.in_engine` names its output {DETECTIONS!r}, as the model does an input")
    batch = (dimensions(inputs[boxes.picture]) or [None])[0]
    for name in fit.outputs:
        outputs[name].shape = ir.Shape([batch, *shapes[name][1:]])
    writer = _BoxWriter(model, boxes, inputs.get(boxes.sizes or ""))
    result = _DECODERS[fit.head](writer, *(writer.cast(outputs[name]) for name in fit.outputs))
    graph.outputs.clear()
    for value in (
        *graph.initializers.values(),
        *(each for node in graph.all_nodes() for each in node.outputs),
    ):
        if value.name == DETECTIONS:
            value.name = writer.editor.name(f"{DETECTIONS}_of_model")
    result.name, result.shape = DETECTIONS, ir.Shape([batch, _length(result, 1), 6])
    graph.outputs.append(result)
    writer.editor.remove_unused()
    return writer.nodes


class _BoxWriter(NodeWriter):
    """Tables are [N, rows, columns], and a ranking is [N, rows]."""

    def __init__(self, model: ir.Model, boxes: BoxOutput, sizes: ir.Value | None) -> None:
        super().__init__(model, DETECTIONS + ADDED)
        self.size, self.sizes, self._most = boxes.size, sizes, boxes.max_boxes
        self.extent = floats(self.size[::-1] * 2, 1, 1, 4)

    def columns(self, table: ir.Value, start: int, stop: int | None = None, axis: int = 2) -> ir.Value:
        return self.op("Slice", table, [start], [stop or _length(table, axis)], [axis])

    def column(self, ranking: ir.Value) -> ir.Value:
        return self.op("Unsqueeze", ranking, [2])

    def flat(self, table: ir.Value) -> ir.Value:
        return self.op("Reshape", table, [0, _length(table, 1) * _length(table, 2)])

    def join(self, *tables: ir.Value) -> ir.Value:
        return self.op("Concat", *tables, axis=2)

    def greatest(self, table: ir.Value, axis: int = 2) -> ir.Value:
        if self.opset < _AXES_AS_INPUT:
            return self.op("ReduceMax", table, axes=[axis], keepdims=0)
        return self.op("ReduceMax", table, [axis], keepdims=0)

    def best(self, ranking: ir.Value) -> _Pair:
        """The best scores, and their indices."""
        scores, indices = self.node(
            "TopK", ranking, [min(self._most, _length(ranking, 1))], outputs=2, axis=1
        ).outputs
        return scores, indices

    def rows(self, table: ir.Value, indices: ir.Value, axis: int = 1) -> ir.Value:
        across = 3 - axis
        shape = [1, 1, 1]
        shape[across] = _length(table, across)
        spread = self.op("Expand", self.op("Unsqueeze", indices, [across]), shape)
        return self.op("GatherElements", table, spread, axis=axis)

    def best_rows(self, table: ir.Value) -> ir.Value:
        """Of a table whose fifth column is the score."""
        return self.rows(table, self.best(self.flat(self.columns(table, 4, 5)))[1])

    def corners(self, centres: ir.Value, sides: ir.Value) -> ir.Value:
        halves = self.op("Mul", self.op("Relu", sides), floats(0.5, 1, 1, 1))
        return self.join(self.op("Sub", centres, halves), self.op("Add", centres, halves))

    def centred_corners(self, table: ir.Value) -> ir.Value:
        return self.corners(self.columns(table, 0, 2), self.columns(table, 2, 4))

    def scaled_corners(self, fractions: ir.Value) -> ir.Value:
        return self.op("Mul", self.centred_corners(fractions), self.extent)

    def each_class(self, corners: ir.Value, scores: ir.Value) -> ir.Value:
        """The best pairs of a row and a class. They all lie in the rows whose best class is best."""
        count = np.array([[_length(scores, 2)]], np.int64)
        best, pairs = self.best(self.flat(scores))
        rows = self.op("Div", pairs, count)
        classes = self.op("Sub", pairs, self.op("Mul", rows, count))
        return self.join(self.rows(corners, rows), self.column(best), self.column(self.cast(classes)))

    def best_class(self, corners: ir.Value, scores: ir.Value) -> ir.Value:
        best, classes = self.node("TopK", scores, [1], outputs=2, axis=2).outputs
        return self.best_rows(self.join(corners, best, self.cast(classes)))


def _length(value: ir.Value, axis: int) -> int:
    length = (dimensions(value) or [])[axis]
    assert isinstance(length, int)
    return length


def _with_objectness(writer: _BoxWriter, table: ir.Value, on_grid: bool) -> ir.Value:
    objectness = writer.flat(writer.columns(table, 4, 5))
    _, anchors = writer.best(writer.op("Mul", writer.greatest(writer.columns(table, 5)), objectness))
    rows = writer.rows(table, anchors)
    centres, sides = writer.columns(rows, 0, 2), writer.columns(rows, 2, 4)
    if on_grid:
        cells = writer.op("Gather", cell_grid(_length(table, 1), writer.size), anchors, axis=0)
        strides = writer.columns(cells, 2)
        centres = writer.op("Mul", writer.op("Add", centres, writer.columns(cells, 0, 2)), strides)
        sides = writer.op("Mul", writer.op("Exp", sides), strides)
    scores = writer.op("Mul", writer.columns(rows, 5), writer.columns(rows, 4, 5))
    return writer.each_class(writer.corners(centres, sides), scores)


def _yolov8(writer: _BoxWriter, table: ir.Value) -> ir.Value:
    _, anchors = writer.best(writer.greatest(writer.columns(table, 4, axis=1), axis=1))
    rows = writer.op("Transpose", writer.rows(table, anchors, axis=2), perm=[0, 2, 1])
    return writer.each_class(writer.centred_corners(rows), writer.columns(rows, 4))


def _rtdetr(writer: _BoxWriter, table: ir.Value) -> ir.Value:
    return writer.best_rows(writer.join(writer.scaled_corners(table), writer.columns(table, 4)))


def _rtdetr_scores(writer: _BoxWriter, table: ir.Value) -> ir.Value:
    return writer.best_class(writer.scaled_corners(table), writer.columns(table, 4))


def _dfine(writer: _BoxWriter, boxes: ir.Value, scores: ir.Value, classes: ir.Value) -> ir.Value:
    if writer.sizes:  # the model has scaled its boxes to this width and height
        sizes = writer.op("Reshape", writer.cast(writer.sizes), [-1, 1, 2])
        boxes = writer.op("Mul", boxes, writer.op("Div", writer.extent, writer.join(sizes, sizes)))
    return writer.best_rows(writer.join(boxes, writer.column(scores), writer.column(classes)))


def _rfdetr(writer: _BoxWriter, logits: ir.Value, boxes: ir.Value) -> ir.Value:
    return writer.each_class(writer.scaled_corners(boxes), writer.op("Sigmoid", logits))


def _detr(writer: _BoxWriter, logits: ir.Value, boxes: ir.Value) -> ir.Value:
    scores = writer.columns(writer.op("Softmax", logits, axis=2), 0, _length(logits, 2) - 1)
    return writer.best_class(writer.scaled_corners(boxes), scores)


def _efficient_nms(
    writer: _BoxWriter, boxes: ir.Value, scores: ir.Value, classes: ir.Value, count: ir.Value
) -> ir.Value:
    table = writer.join(boxes, writer.column(scores), writer.column(classes))
    places = floats(range(_length(table, 1)), 1, -1, 1)
    is_filled = writer.op("Less", places, writer.op("Reshape", count, [-1, 1, 1]))
    return writer.best_rows(writer.op("Where", is_filled, table, floats(0, 1, 1, 1)))


_DECODERS: dict[str, Callable[..., ir.Value]] = {
    "yolov5": partial(_with_objectness, on_grid=False),
    "yolov8": _yolov8,
    "yolox": partial(_with_objectness, on_grid=True),
    "yolov10": _BoxWriter.best_rows,
    "rtdetr": _rtdetr,
    "rtdetr_scores": _rtdetr_scores,
    "dfine": _dfine,
    "rfdetr": _rfdetr,
    "detr": _detr,
    "efficient_nms": _efficient_nms,
}
