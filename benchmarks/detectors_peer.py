"""A detector's FP32 mAP by a plain script: ONNX Runtime, OpenCV and pycocotools, and no planforge."""

import contextlib
import io
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

HEADS = ("yolov5", "yolov8", "yolox")
CONFIDENCE, IOU, MAX_BOXES = 0.001, 0.6, 300


def letterboxed(photo: np.ndarray, side: int, head: str) -> tuple[np.ndarray, float, int, int]:
    """The model's input, the zoom, and the width of the left and top borders."""
    zoom = side / max(photo.shape[:2])
    width, height = round(photo.shape[1] * zoom), round(photo.shape[0] * zoom)
    left, top = (0, 0) if head == "yolox" else ((side - width) // 2, (side - height) // 2)
    canvas = np.full((side, side, 3), 114, np.float32)
    canvas[top : top + height, left : left + width] = cv2.resize(photo, (width, height))
    pixels = canvas if head == "yolox" else canvas[..., ::-1] / 255
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]), zoom, left, top


def boxes_and_scores(output: np.ndarray, side: int, head: str) -> tuple[np.ndarray, np.ndarray]:
    """Each anchor's box as x, y, w, h, and its score for each class."""
    rows = output.T if head == "yolov8" else output
    centres, sizes = rows[:, :2], rows[:, 2:4]
    if head == "yolox":
        grid = np.array([(x, y, s) for s in (8, 16, 32) for y in range(side // s) for x in range(side // s)])
        centres, sizes = (centres + grid[:, :2]) * grid[:, 2:], np.exp(sizes) * grid[:, 2:]
    scores = rows[:, 4:] if head == "yolov8" else rows[:, 5:] * rows[:, 4:5]
    return np.hstack([centres - sizes / 2, sizes]).astype(float), scores


def suppressed(boxes: np.ndarray, scores: np.ndarray) -> list[tuple[float, int, int]]:
    """The score, anchor and class of the best boxes that survive NMS within their class."""
    kept = []
    for label, column in enumerate(scores.T):
        if len(anchors := np.flatnonzero(column > CONFIDENCE)):
            survivors = cv2.dnn.NMSBoxes(boxes[anchors].tolist(), column[anchors].tolist(), 0, IOU)
            kept += [(float(column[anchor]), anchor, label) for anchor in anchors[survivors]]
    return sorted(kept, reverse=True)[:MAX_BOXES]


def mean_ap(head: str, model: Path, photos: Path, labels: Path) -> float:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    [source] = session.get_inputs()
    side = source.shape[-1]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        categories, results = sorted(truth.getCatIds()), []
        for image in truth.dataset["images"]:
            photo = cv2.imread(str(photos / image["file_name"]))
            pixels, zoom, left, top = letterboxed(photo, side, head)
            boxes, scores = boxes_and_scores(session.run(None, {source.name: pixels})[0][0], side, head)
            for score, anchor, label in suppressed(boxes, scores):
                corner = boxes[anchor, :2] - (left, top)
                first, last = np.clip(
                    [corner / zoom, (corner + boxes[anchor, 2:]) / zoom], 0, photo.shape[1::-1]
                )
                found = {"category_id": categories[label], "bbox": [*first, *(last - first)], "score": score}
                results.append({"image_id": image["id"], **found})
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])
