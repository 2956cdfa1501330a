"""Blocks of real networks, as their exporters write them, that planforge rewrites to run as fewer kernels."""

import numpy as np

from tests.support.models import Builder


def by_gathers(net, x, batch, channels):
    """FastestDet's and YOLO-Fastest's shuffle: the even channels, and the odd ones."""
    pairs = net.op("Reshape", x, [batch * channels // 2, 2, 64])
    halves = net.op("Transpose", pairs, perm=[1, 0, 2], name="shuffle")
    halves = net.op("Reshape", halves, [2, -1, channels // 2, 8, 8])
    return [net.op("Gather", halves, index, axis=0) for index in (0, 1)]


def by_split(net, x, batch, channels):
    """torchvision's."""
    groups = net.op("Reshape", x, [-1, 2, channels // 2, 8, 8])
    mixed = net.op("Transpose", groups, perm=[0, 2, 1, 3, 4], name="shuffle")
    return net.op("Split", net.op("Reshape", mixed, [-1, channels, 8, 8]), axis=1, out=["kept", "worked"])


def shuffle_unit(shuffle=by_gathers, batch=2, channels=32, kernel=1):
    """A unit of ShuffleNetV2. Half of its channels pass through."""
    net, half = Builder(), channels // 2
    x = net.op("Relu", net.conv(net.input("x", [batch, 16, 8, 8]), 16, channels, kernel=1, name="before"))
    kept, worked = shuffle(net, x, batch, channels)
    worked = net.op("Relu", net.conv(worked, half, half, kernel=kernel, name="branch"))
    net.conv(net.op("Concat", kept, worked, axis=1), channels, 16, kernel=1, name="after", out="y")
    return net.model(y=[batch, 16, 8, 8])


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


def c3_block(batch=1, second=None):
    """YOLOv5's, without its residual sum. `second` may write another layer in the place of cv2."""
    net = Builder()
    x = net.input("x", [batch, 32, 8, 8])
    first = silu(net, net.conv(x, 32, 16, kernel=1, name="cv1"))
    inner = net.op("Relu", net.conv(first, 16, 16, name="inner"))
    other = second(net, x) if second else silu(net, net.conv(x, 32, 16, kernel=1, name="cv2"))
    net.conv(net.op("Concat", inner, other, axis=1), 32, 32, kernel=1, name="cv3", out="y")
    return net.model(y=[batch, 32, 8, 8])


def yolo_head(cut="Split", batch=1, change=None):
    """YOLOv5's head for 2 anchors on a 4 x 4 grid. `change` may alter its parts before they are joined."""
    net = Builder()
    x = net.conv(net.input("x", [batch, 32, 4, 4]), 32, 14, kernel=1, name="conv")
    x = net.op("Transpose", net.op("Reshape", x, [0, 2, 7, 4, 4]), perm=[0, 1, 3, 4, 2])
    x = net.op("Sigmoid", x)
    if cut == "Split":
        xy, wh, scores = net.op("Split", x, [2, 2, 3], axis=4, out=["xy", "wh", "scores"])
    else:
        xy, wh, scores = (net.op("Slice", x, [a], [b], [-1]) for a, b in [(0, 2), (2, 4), (4, 1 << 62)])
    grid = np.broadcast_to(np.float32(np.indices((4, 4)).T), (1, 2, 4, 4, 2))
    anchors = np.broadcast_to(np.float32([[10, 13], [373, 326]])[:, None, None], (1, 2, 4, 4, 2))
    xy = net.op("Add", grid, net.op("Sub", net.op("Mul", xy, 2.0), 0.5))
    xy = net.op("Div", xy, 0.125, name="stride")
    wh = net.op("Mul", net.op("Pow", net.op("Mul", 2.0, wh), 2.0), anchors)
    parts = change(net, xy, wh, scores) if change else (xy, wh, scores)
    net.op("Concat", *parts, axis=-1, out="y")
    return net.model(y=[batch, 2, 4, 4, 7])
