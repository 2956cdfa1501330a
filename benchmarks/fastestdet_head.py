"""FastestDet's head, as a `decode` function."""

import numpy as np


def boxes(outputs, size):
    [[cells]] = outputs.values()
    objectness, x, y, width, height, *classes = cells
    rows, columns = np.indices(objectness.shape)
    centres = np.stack([columns + np.tanh(x), rows + np.tanh(y)], axis=-1) / objectness.shape[::-1]
    halves = 0.5 / (1 + np.exp(-np.stack([width, height], axis=-1)))
    corners = np.dstack([centres - halves, centres + halves]) * np.tile(size[::-1], 2)
    scores = objectness**0.6 * np.max(classes, axis=0) ** 0.4
    return np.dstack([corners, scores, np.argmax(classes, axis=0)]).reshape(-1, 6)
