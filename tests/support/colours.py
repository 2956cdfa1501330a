"""A toy classifier of plain red, green and blue pictures, and class folders of those."""

import cv2
import numpy as np
from onnx import helper

from tests.support.models import Builder


def colour_classifier(names=(), order=(0, 1, 2)):
    """Class i scores the colour `order[i]` of a BGR picture: 0 is red, 1 green and 2 blue."""
    net = Builder()
    means = net.op("ReduceMean", net.input("x", [1, 3, 8, 8]), axes=[2, 3], keepdims=0)
    net.op("Gather", means, [2 - colour for colour in order], axis=1, out="y")
    model = net.model(y=[1, 3])
    helper.set_model_props(model, {"names": str(list(names))} if names else {})
    return model


def write_colours(root, folders, counts=(8, 8, 8)):
    """`folders` get the red, the green and the blue pictures."""
    for channel, folder, count in zip((2, 1, 0), folders, counts, strict=True):
        (root / folder).mkdir(parents=True, exist_ok=True)
        picture = np.tile(np.eye(3, dtype=np.uint8)[channel] * 200, (8, 8, 1))
        for index in range(count):
            cv2.imwrite(str(root / folder / f"{index}.png"), picture)
