"""Small models with what exporters really write, and TensorRT does not take as it is."""

import numpy as np
from onnx import TensorProto

from tests.support.models import FLOAT, INT64, Builder


def unbound():
    """torch.unbind, then torch.stack."""
    net = Builder(opset=18)
    parts = net.op("SplitToSequence", net.linear(net.input("x", [4, 2]), 2, 2), axis=1, keepdims=0)
    first, last = (net.op("SequenceAt", parts, index) for index in (0, -1))
    pair = net.op("SequenceConstruct", net.op("Mul", first, last), first)
    net.op("ConcatFromSequence", pair, axis=0, new_axis=1, out="y")
    return net.model(y=[2, 4])


def transposed_bytes():
    net = Builder()
    pixels = net.op("Transpose", net.input("x", [1, 16, 16, 3], TensorProto.UINT8), perm=[0, 3, 1, 2])
    net.conv(net.op("Div", net.op("Cast", pixels, to=FLOAT), 255.0), 3, 4, out="y")
    return net.model(y=[1, 4, 16, 16])


def lstm_with_lengths():
    net = Builder()
    x, lengths = net.linear(net.input("x", [6, 2, 8]), 8, 8), net.input("lengths", [2], TensorProto.INT32)
    weights = (net.weights(*shape, scale=0.3) for shape in ((1, 32, 8), (1, 32, 8), (1, 64)))
    net.op("LSTM", x, *weights, lengths, hidden_size=8, out="y")
    return net.model(y=[6, 1, 2, 8])


def scatter(reduction="none"):
    net = Builder()
    net.op("ScatterND", net.input("x", [4, 2]), [[1]], net.weights(1, 2), reduction=reduction, out="y")
    return net.model(y=[4, 2])


def quantized_elsewhere(dtype=np.int8, zero=0):
    """As ONNX Runtime's quantize_static writes it: weights stored in 8 bits, and the bias in 32."""
    net = Builder()

    def paired(x, scale, **naming):
        stored = net.op("QuantizeLinear", x, scale, np.array(zero, dtype))
        return net.op("DequantizeLinear", stored, scale, np.array(zero, dtype), **naming)

    steps, scales = net.random.integers(-127, 128, (16, 16, 3, 3), np.int8), np.full(16, 1e-3, np.float32)
    weights = net.op("DequantizeLinear", steps, scales, np.zeros(16, np.int8), axis=0)
    bias = net.op("DequantizeLinear", np.arange(16, dtype=np.int32) * 99, scales / 32, axis=0)
    net.op("Relu", net.op("Conv", paired(net.input("x", [1, 16, 8, 8]), 1 / 32), weights, bias), out="y")
    return net.model(y=[1, 16, 6, 6])


def misnamed_sizes():
    """Outputs of different sizes, all declared [batch, n]."""
    net = Builder()
    x = net.input("x", ["batch", 3, "side", "side"])
    for level in range(3):
        x = net.conv(x, 3, 3, stride=2)
        for head in "ab":
            net.op("Sigmoid", net.op("Reshape", net.conv(x, 3, 1), [0, -1]), out=f"{head}{level}")
    return net.model(**{f"{head}{level}": ["batch", "n"] for level in range(3) for head in "ab"})


def resized_to_input():
    """The values of `size` decide the shape of `mask`."""
    net = Builder()
    sizes = net.op("Concat", [1, 1], net.input("size", [2], INT64), axis=0)
    net.op("Resize", net.conv(net.input("x", [1, 8, 8, 8]), 8, 1), "", "", sizes, mode="linear", out="mask")
    return net.model(mask=[1, 1, "height", "width"])


def filled_to_input(outputs=("y",)):
    """`zeros` has the shape that `size` gives, and `y` is that plus `x`. The stand-ins can run it."""
    net = Builder()
    zeros = net.op("ConstantOfShape", net.input("size", [2], INT64), out="zeros")
    net.op("Add", zeros, net.input("x", [1]), out="y")
    return net.model(**{name: ["size_0", "size_1"] for name in outputs})


def picture_and_size():
    net = Builder()
    boxes = net.op(
        "Flatten", net.op("GlobalAveragePool", net.conv(net.input("images", [1, 3, 16, 16]), 3, 2))
    )
    net.op("Mul", boxes, net.op("Cast", net.input("orig_target_sizes", [1, 2], INT64), to=FLOAT), out="y")
    return net.model(y=[1, 2])


def voice():
    """As silero-vad: it pads by reflection, so a short clip fails, and takes a sample rate."""
    net = Builder()
    padded = net.op("Pad", net.input("audio", [1, "samples"]), [0, 0, 0, 40], mode="reflect")
    rate = net.op("Div", net.op("Cast", net.input("sr", [], INT64), to=FLOAT), 16000.0)
    net.op("Mul", net.op("ReduceMax", padded, axes=[1]), rate, out="y")
    return net.model(y=[1, 1])
