"""For each head, a model that passes on whatever outputs it is given, with its ends folded in."""

import numpy as np
import onnx
import onnx_ir as ir

from planforge.graph.ends.spec import BoxOutput, Ends, PixelInput
from planforge.graph.passes.fold import annotate
from planforge.precision.convert import Converted
from planforge.precision.summary import Summary
from planforge.runtime.decoding.readers import HeadReader
from planforge.runtime.messages import ShapeRange, Typing
from planforge.steps.run.ends import Decoding, with_ends
from planforge.tasks.detect.reader import as_detections
from tests.support.models import Builder

SIZE = (32, 64)
_SHAPES = {
    "yolov5": {"y": (126, 12)},
    "yolov8": {"y": (11, 42)},
    "yolox": {"y": (42, 12)},
    "yolov10": {"y": (50, 6)},
    "rtdetr": {"y": (50, 6)},
    "rtdetr_scores": {"y": (300, 11)},
    "dfine": {"labels": (50,), "boxes": (50, 4), "scores": (50,)},
    "rfdetr": {"dets": (50, 4), "labels": (50, 7)},
    "detr": {"logits": (50, 8), "pred_boxes": (50, 4)},
    "efficient_nms": {"num_dets": (1,), "boxes": (50, 4), "scores": (50,), "classes": (50,)},
}


def head_feed(head, batch):
    """Its numbers are ones that FP16 cannot hold."""
    random = np.random.default_rng(0)
    outputs = {name: random.random((batch, *shape), np.float32) for name, shape in _SHAPES[head].items()}
    feed = {"images": np.zeros((batch, *SIZE, 3), np.uint8)}
    if head in ("yolov10", "rtdetr"):
        outputs["y"][..., 5] = random.integers(2049, 5000, (batch, 50))
    elif head == "dfine":
        outputs["labels"] = random.integers(2049, 5000, (batch, 50))
        feed["sizes"] = random.integers(2049, 5000, (batch, 2))
    elif head == "efficient_nms":
        outputs["classes"] = random.integers(2049, 5000, (batch, 50), np.int32)
        outputs["num_dets"] = np.resize(np.int32([9, 50, 0]), (batch, 1))
    if head == "yolov5":
        outputs["y"][..., :4] *= 2000
    elif head == "yolov8":
        outputs["y"][:, :4] *= 2000
    elif "boxes" in outputs:
        outputs["boxes"] *= 2000
    return feed | {f"given_{name}": array for name, array in outputs.items()}


def expected_rows(decoding, feed, count):
    outputs = {name: feed[f"given_{name}"] for name in decoding.fit.outputs}
    reader = HeadReader(decoding.fit, decoding.boxes.sizes)
    return as_detections(reader, feed, outputs, SIZE, count)["detections"]


def head_profile(head, most=4):
    """The engine's."""
    return {
        name: ShapeRange.of((batch, *array.shape[1:]) for batch in (1, 1, most))
        for name, array in head_feed(head, 1).items()
    }


def folded_head(head, opset=17, max_boxes=20, typing=None, ranges=None, sized_by_data=False):
    net, outputs = Builder(opset=opset), {}
    net.input("images", ["batch", 3, *SIZE])
    for name, array in list(head_feed(head, 1).items())[1:]:
        spec = ["batch", *array.shape[1:]], onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        source = net.input(name, *spec)
        if sized_by_data:
            kept = net.op("Greater", net.op("ReduceMax", source, axes=[0, 2], keepdims=0), 0.5)
            source, spec = net.op("Compress", source, kept, axis=1), ["batch", "rows", 6]
        if name != "sizes":
            outputs[net.op("Identity", source, name=name, out=name.removeprefix("given_"))] = spec
    annotate(model := ir.from_proto(net.model(**outputs)))
    boxes = BoxOutput("images", SIZE, "sizes" if head == "dfine" else None, head, None, max_boxes)
    ends = Ends((PixelInput("images", True, True, (1 / 255,) * 3, (0,) * 3),), boxes)
    profile = head_profile(head) | {"images": ShapeRange.of((batch, 3, *SIZE) for batch in (1, 1, 4))}
    decoding = Decoding.of(model, boxes, profile)
    typing = typing or Typing(strong=True)
    own = Typing(typing.strong, typing.flags, tuple(node.name for node in model.graph) * bool(typing.flags))
    return with_ends(Converted(model, own, ranges, Summary("fp32", "fp32", {})), ends, decoding), decoding
