"""YOLOv5 from a frame to boxes as a careful user writes it, with OpenCV and NumPy and none of planforge."""

import cv2
import numpy as np

SIDE, CONFIDENCE, IOU = 640, 0.25, 0.6


def letterbox(frame):
    """The input, and the zoom and the border that it takes to get back."""
    zoom = SIDE / max(frame.shape[:2])
    height, width = (round(length * zoom) for length in frame.shape[:2])
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    small = cv2.resize(frame, (width, height))
    borders = top, SIDE - height - top, left, SIDE - width - left
    padded = cv2.copyMakeBorder(small, *borders, cv2.BORDER_CONSTANT, value=(114, 114, 114))
    return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True), zoom, (left, top)


def boxes_of(output, zoom, border, shape):
    """Rows of x1, y1, x2, y2, score and class. It thresholds first, and leaves NMS to OpenCV."""
    likely = output[output[:, 4] > CONFIDENCE]
    scores = likely[:, 5:] * likely[:, 4:5]
    rows, classes = np.nonzero(scores > CONFIDENCE)
    if not len(rows):
        return np.empty((0, 6))
    scores, sides = scores[rows, classes], likely[rows, 2:4]
    starts = likely[rows, :2] - sides / 2
    kept = cv2.dnn.NMSBoxesBatched(
        np.hstack([starts, sides]), scores, classes.astype(np.int32), CONFIDENCE, IOU
    )
    corners = (np.hstack([starts, starts + sides])[kept] - border * 2) / zoom
    return np.column_stack([corners.clip(0, shape[1::-1] * 2), scores[kept], classes[kept]])


def detect(infer, name, frame):
    blob, zoom, border = letterbox(frame)
    (output,) = infer({name: blob}).values()
    return boxes_of(output[0], zoom, border, frame.shape)
