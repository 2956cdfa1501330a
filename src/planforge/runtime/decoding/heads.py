"""The detector heads that planforge decodes, and which of them fit a model's outputs.

Planning reads this module, so it imports no NumPy.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Callable, Mapping, Optional, Sequence, Tuple

from planforge.runtime.errors import InputError

Size = Tuple[int, int]
"""Height and width, in pixels."""
Shape = Sequence[Optional[int]]
"""None stands for a dynamic dimension."""

DETECTIONS = "detections"
"""The only output of an engine that decodes its own boxes."""

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_MOST_QUERIES = 1000
_DETR_ON_COCO = (100, 92)


@dataclass(frozen=True)
class Detector:
    """What is known of a model before its head is."""

    outputs: Mapping[str, Shape]
    """In the model's order, each with its batch dimension."""
    size: Size | None = None
    classes: int | None = None
    """How many classes the model has. Labels cannot tell this: DETR has 91 for COCO's 80."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def class_count(self) -> int | None:
        return self.classes or len(class_names(self.metadata)) or None


@dataclass(frozen=True)
class Fit:
    """One way to read a model's outputs."""

    head: str
    outputs: tuple[str, ...]
    """The outputs that the head reads, in the order in which its decoder takes them."""
    classes: int | None
    """None where the outputs hold class indices, which do not show how many there are."""
    typical: bool = True
    """Whether the shapes are those of the head's own exporter, and not merely readable."""


@dataclass(frozen=True)
class Head:
    layout: str
    fit: Callable[[str, Detector], Fit | None]
    needs_nms: bool = False


def class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """The names that Ultralytics and YOLOv5 write into the ONNX file as a Python literal, if any."""
    try:
        names = ast.literal_eval(metadata.get("names", "[]"))
        if isinstance(names, dict):
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index[index] for index in range(len(names))]
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError):
        return ()
    return tuple(map(str, names)) if isinstance(names, (list, tuple)) else ()


def grid_strides(cells: int | None, size: Size | None) -> tuple[int, ...] | None:
    """The usual strides whose grids have this many cells in all."""
    for strides in _STRIDES:
        if size and cells == sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in strides):
            return strides
    return None


def fitting_heads(detector: Detector) -> tuple[Fit, ...]:
    """Every head that can read the outputs, the typical ones first."""
    fits = (head.fit(name, detector) for name, head in HEADS.items())
    return tuple(sorted((fit for fit in fits if fit), key=lambda fit: not fit.typical))


def choose_head(detector: Detector, head: str | None = None) -> Fit:
    """The named head if it fits, or else the only likely one. Anything else is refused with the choices."""
    if head is not None and head not in HEADS:
        raise InputError(f"there is no head {head!r}; choose one of {', '.join(HEADS)}")
    fits = fitting_heads(detector)
    named = [fit for fit in fits if fit.head == head]
    likely = [fit for fit in fits if fit.typical] or fits
    if named or (head is None and len(likely) == 1):
        return (named or likely)[0]
    found = _described(detector)
    choices = "; ".join(f"{fit.head} ({HEADS[fit.head].layout})" for fit in likely)
    remedy = f"Set `head` to one of: {choices}" if fits else "Check `classes`, or name a `decode` function"
    if head is not None:
        raise InputError(f"head {head} reads {HEADS[head].layout}, but the model has {found}. {remedy}")
    if fits:
        raise InputError(f"the shapes do not tell how to read {found}. {remedy}")
    raise InputError(f"no known head ({', '.join(HEADS)}) reads {found}. {remedy}")


def _described(detector: Detector) -> str:
    shapes = ", ".join(
        f"{name} [{', '.join('?' if length is None else str(length) for length in shape)}]"
        for name, shape in detector.outputs.items()
    )
    return f"{shapes} for {detector.class_count} classes" if detector.class_count else shapes


def _table(detector: Detector) -> tuple[str, int | None, int | None] | None:
    """The name, rows and columns of a lone 3-D output. Older YOLOv5 exports add 5-D feature maps."""
    outputs = [(name, shape) for name, shape in detector.outputs.items() if len(shape) != 5]
    if len(outputs) != 1 or len(outputs[0][1]) != 3 or detector.metadata.get("task", "detect") != "detect":
        return None
    name, (_, rows, columns) = outputs[0]
    return name, rows, columns


def _dense(head: str, detector: Detector) -> Fit | None:
    """A head that scores every class at every anchor."""
    table = _table(detector)
    if table is None:
        return None
    name, anchors, width = (table[0], table[2], table[1]) if head == "yolov8" else table
    classes = (width or 0) - (5 if head in ("yolov5", "yolox") else 4)
    if classes < 1 or detector.class_count not in (None, classes):
        return None
    if head == "rtdetr_scores":
        readable = anchors == 300 and _family(detector.metadata) != "yolov10"
        typical = width != 6 or detector.class_count == 2
    else:
        per_cell = 3 if head == "yolov5" else 1
        typical = bool(
            anchors and not anchors % per_cell and grid_strides(anchors // per_cell, detector.size)
        )
        if head == "yolox":
            readable = typical or anchors is None or (detector.size is None and anchors > classes)
        else:
            readable = typical or anchors is None or anchors > classes or detector.class_count == classes
    return Fit(head, (name,), classes, typical) if readable else None


def _family(metadata: Mapping[str, str]) -> str | None:
    """Which of the two heads with six columns Ultralytics' metadata speaks for."""
    description = metadata.get("description", "").lower()
    if re.search("rt-?detr", description):
        return "rtdetr"
    with_nms = "'nms': True" in metadata.get("args", "")
    return "yolov10" if with_nms or metadata.get("end2end") == "True" or "yolov10" in description else None


def _six_columns(head: str, detector: Detector) -> Fit | None:
    table = _table(detector)
    if table is None or table[2] != 6:
        return None
    typical = (table[1] or 0) <= _MOST_QUERIES and _family(detector.metadata) in (None, head)
    return Fit(head, (table[0],), None, typical)


def _queries(head: str, detector: Detector) -> Fit | None:
    """A head with logits and a box for each query."""
    shapes = {name: tuple(shape[1:]) for name, shape in detector.outputs.items() if len(shape) == 3}
    boxes = _named(shapes, "box|dets") or [name for name in shapes if shapes[name][1] == 4]
    logits = _named(shapes, "logit|label") or [name for name in shapes if name not in boxes]
    if len(boxes) != 1 or len(logits) != 1 or boxes == logits or shapes[boxes[0]][1] != 4:
        return None
    queries, width = shapes[logits[0]]
    classes = (width or 0) - (head == "detr")
    roboflow = (logits[0], boxes[0]) == ("labels", "dets")
    # RF-DETR keeps one more output than it has classes.
    counts = (None, classes, classes - 1) if roboflow and head == "rfdetr" else (None, classes)
    if classes < 1 or detector.class_count not in counts or (queries or 0) > _MOST_QUERIES:
        return None
    typical = not roboflow if head == "detr" else roboflow or (queries, width) != _DETR_ON_COCO
    return Fit(head, (logits[0], boxes[0]), classes, typical)


def _finished(head: str, detector: Detector) -> Fit | None:
    """A head with an output each for boxes, scores and classes, and in EfficientNMS for their number."""
    shapes = detector.outputs
    counts = _named(shapes, "num|count")
    boxes = [name for name, shape in shapes.items() if len(shape) == 3 and shape[2] == 4]
    flat = {name: shape for name, shape in shapes.items() if len(shape) == 2 and name not in counts}
    roles = [boxes, _named(flat, "score|conf"), _named(flat, "label|class|cls")]
    if head == "efficient_nms":
        if [len(shape) for shape in shapes.values()] == [2, 3, 2, 2] and not all([*roles, counts]):
            count, *others = shapes  # the plugin's own order
            roles, counts = [[name] for name in others], [count]
        roles.append(counts)
    elif counts:
        return None
    return Fit(head, tuple(role[0] for role in roles), None) if all(len(r) == 1 for r in roles) else None


def _named(shapes: Mapping[str, Shape], pattern: str) -> list[str]:
    return [name for name in shapes if re.search(pattern, name, re.IGNORECASE)]


HEADS = {
    "yolov5": Head(
        "[N, anchors, 5 + classes]: cx, cy, w, h in pixels, objectness, classes", _dense, needs_nms=True
    ),
    "yolov8": Head("[N, 4 + classes, anchors]: cx, cy, w, h in pixels, classes", _dense, needs_nms=True),
    "yolox": Head(
        "[N, cells, 5 + classes]: offsets and log sizes on a grid, objectness, classes",
        _dense,
        needs_nms=True,
    ),
    "yolov10": Head("[N, boxes, 6]: x1, y1, x2, y2 in pixels, score, class", _six_columns),
    "rtdetr": Head("[N, boxes, 6]: cx, cy, w, h from 0 to 1, score, class", _six_columns),
    "rtdetr_scores": Head("[N, 300, 4 + classes]: cx, cy, w, h from 0 to 1, classes", _dense),
    "dfine": Head("labels [N, boxes], boxes [N, boxes, 4] and scores [N, boxes]", _finished),
    "rfdetr": Head("logits [N, queries, classes] for a sigmoid, and boxes [N, queries, 4]", _queries),
    "detr": Head("logits [N, queries, classes + 1] for a softmax, and boxes [N, queries, 4]", _queries),
    "efficient_nms": Head("the count, boxes, scores and classes of EfficientNMS_TRT", _finished),
}
