"""A toy detector that finds red, green and blue squares, and labelled photos of such squares."""

import json

import cv2
import numpy as np
from onnx import helper

from tests.support.models import Builder
from tests.support.projects import Folder

CLASSES = ("red", "green", "blue")
SIDE, HEIGHT, WIDTH = 32, 64, 128


def square_detector(order=(0, 1, 2), batch=1, fragile=False, names=CLASSES):
    """images [batch, 3, 64, 64], RGB / 255 and letterboxed -> output0 [batch, 7, 84], as YOLOv8 lays it out.

    Class i scores the colour `order[i]`. With `fragile`, /head/Conv reads a huge channel that ruins INT8.
    """
    net = Builder()
    x = net.input("images", [batch, 3, 64, 64])
    means = np.zeros((4, 3, 16, 16), np.float32)
    means[range(3), range(3)] = 1 / 256
    x = net.op("Conv", x, means, [0, 0, 0, 300.0 * fragile], strides=[16, 16], name="/stem/Conv")
    contrast = np.zeros((3, 4, 1, 1), np.float32)
    contrast[:, :3, 0, 0] = (15 * np.eye(3) - 5)[list(order)]
    x = net.op("Conv", net.op("Relu", x), contrast, [-6.0] * 3, name="/head/Conv")
    scores = net.op("Reshape", net.op("Sigmoid", x), [batch, 3, 16])
    centres = np.stack(np.meshgrid(np.arange(8, 64, 16), np.arange(8, 64, 16))).reshape(2, 16)
    boxes = np.tile(np.vstack([centres, np.full((2, 16), 16)]).astype(np.float32), (batch, 1, 1))
    unused = [np.zeros((batch, 7, cells), np.float32) for cells in (64, 4)]  # strides 8 and 32
    net.op("Concat", unused[0], net.op("Concat", boxes, scores, axis=1), unused[1], axis=2, out="output0")
    model = net.model(output0=[batch, 7, 84])
    helper.set_model_props(model, {"names": str(dict(enumerate(names)))} if names else {})
    return model


def write_squares(folder, count, seed=0):
    """Photos in `folder`. Returns each one's (class, x, y) squares, which lie on the detector's grid."""
    folder.mkdir(parents=True, exist_ok=True)
    random, squares = np.random.default_rng(seed), {}
    for index in range(count):
        photo = random.integers(0, 20, (HEIGHT, WIDTH, 3), np.uint8)
        cells = random.choice(8, 3, replace=False).tolist()
        found = [((index + at) % 3, cell % 4 * SIDE, cell // 4 * SIDE) for at, cell in enumerate(cells)]
        for colour, x, y in found:
            photo[y : y + SIDE, x : x + SIDE, 2 - colour] = random.integers(170, 256)
        cv2.imwrite(str(folder / (name := f"{seed}-{index:03}.png")), photo)
        squares[name] = found
    return squares


def write_coco(path, squares):
    """The category ids have gaps, as COCO's own do."""
    boxes = [(at, *each) for at, found in enumerate(squares.values()) for each in found]
    content = {
        "images": [
            {"id": at, "file_name": name, "height": HEIGHT, "width": WIDTH} for at, name in enumerate(squares)
        ],
        "annotations": [
            {"id": at, "image_id": photo, "category_id": 2 * colour + 1, "bbox": [x, y, SIDE, SIDE]}
            for at, (photo, colour, x, y) in enumerate(boxes)
        ],
        "categories": [{"id": 2 * at + 1, "name": name} for at, name in enumerate(CLASSES)],
    }
    path.write_text(json.dumps(content))


def write_yolo(folder, squares):
    folder.mkdir(parents=True, exist_ok=True)
    for name, found in squares.items():
        rows = (
            (colour, (x + SIDE / 2) / WIDTH, (y + SIDE / 2) / HEIGHT, SIDE / WIDTH, SIDE / HEIGHT)
            for colour, x, y in found
        )
        (folder / name).with_suffix(".txt").write_text(
            "".join(" ".join(map(str, row)) + "\n" for row in rows)
        )


def detector_project(path, variants=("fp16",), photos=12, **model):
    """The model `net`, calibrated on train/ without labels and validated on val/ with val.json."""
    net = {
        "onnx": "net.onnx",
        "task": "detect",
        "inputs": {"images": {"image": {"resize": "letterbox"}}},
        "calibration": {"dataset": "train"},
        "validation": {"dataset": "val"},
        "benchmark": {"seconds": 0.05},
        "variants": list(variants),
    }
    content = {
        "targets": {"desktop": {"runtime": "rtx"}},
        "datasets": {"train": {"path": "train"}, "val": {"path": "val", "labels": "val.json"}},
        "models": {"net": net},
    }
    folder = Folder(path, content)
    folder.write_model(square_detector(**model))
    write_squares(path / "train", 8, seed=1)
    write_coco(path / "val.json", write_squares(path / "val", photos))
    return folder
