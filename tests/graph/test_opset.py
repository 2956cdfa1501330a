import numpy as np
import onnx_ir as ir
import pytest

from planforge.graph.opset.convert import to_opset
from planforge.graph.passes.prepare import prepare, specialise
from planforge.graph.signature import DECOMPOSABLE
from planforge.runtime.errors import InputError
from tests.graph.helpers import assert_same_results, fixed, op_types, small_feed, tensors
from tests.support.models import FLOAT, Builder

SHAPE = (2, 4, 5, 6)
GRID = np.random.default_rng(0).uniform(-1, 1, (2, 3, 3, 2)).astype(np.float32)
BOXES = np.float32([[0.5, 1, 4, 3]]), [1]
GAINS = np.float32([1, 2, 3, 4]), np.float32([0, 1, 0, -1])


def case(opset, op_type, *inputs, outputs=1, **attributes):
    return pytest.param(opset, op_type, inputs, outputs, attributes, id=f"{op_type}-{opset}")


def one_op(opset, op_type, inputs=(), outputs=1, attributes=None):
    net = Builder(opset=opset)
    x = net.op("Sub", net.input("x", ["n", "c", "h", "w"]), 0.5)
    names = [f"y{index}" for index in range(outputs)]
    net.op(op_type, x, *inputs, out=names, **attributes or {})
    model = ir.from_proto(net.model(**dict.fromkeys(names)))
    for value in model.graph.outputs:
        value.type = None
    return prepare(model)


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "outputs", "attributes"),
    [
        case(7, "Upsample", scales=[1.0, 1.0, 2.0, 2.0]),
        case(9, "Upsample", [1.0, 1.0, 2.0, 3.0], mode="linear"),
        case(7, "BatchNormalization", *GAINS, *GAINS[::-1], spatial=1),
        case(9, "Slice", starts=[1], ends=[4], axes=[2]),
        case(9, "TopK", k=2, outputs=2),
        case(9, "Scatter", np.zeros((1, 1, 1, 1), np.int64), np.ones((1, 1, 1, 1), np.float32)),
        case(10, "Resize", [1.0, 1.0, 1.5, 1.5]),
        case(10, "Resize", [1.0, 1.0, 0.6, 0.6]),
        case(10, "Clip", max=0.2),
        case(10, "Pad", pads=[0, 0, 1, 2, 0, 0, 3, 0], value=2.0),
        case(11, "Resize", np.float32([]), np.float32([]), [2, 4, 7, 7]),
        case(11, "Dropout", ratio=0.3),
        case(11, "Softmax"),
        case(11, "LogSoftmax", axis=3),
        case(11, "Split", axis=1, split=[1, 3], outputs=2),
        case(11, "Unsqueeze", axes=[1]),
        case(11, "ReduceSum", axes=[1, 2]),
        case(13, "Split", axis=1, outputs=2),
        case(13, "ReduceL2", axes=[-1], keepdims=0),
        case(13, "RoiAlign", *BOXES),
        case(14, "HardSwish"),
        case(14, "Reshape", [-1, 6], allowzero=1),
        case(15, "Shape", start=1, end=-1),
        case(16, "GridSample", GRID, mode="bicubic"),
        case(17, "LayerNormalization", np.ones((5, 6), np.float32), axis=2),
        case(18, "ReduceMean", [2, 3]),
        case(18, "ReduceMax"),
        case(18, "ReduceMin", noop_with_empty_axes=1),
        case(18, "Split", axis=2, num_outputs=2, outputs=2),
        case(18, "Pad", [1, 0, 2, 3], "", [-1, 1]),
        case(18, "Resize", "", [2.0, 3.0], axes=[3, 2], antialias=0),
        case(18, "Resize", "", "", [8, 3], axes=[2, 3], mode="linear"),
        case(18, "Mish"),
        case(18, "CenterCropPad", [3, 8], axes=[2, 3]),
        case(19, "AveragePool", kernel_shape=[2, 2], dilations=[1, 1]),
        case(19, "Cast", to=FLOAT, saturate=1),
        case(20, "Gelu"),
        case(20, "Gelu", approximate="tanh"),
        case(20, "GridSample", GRID, mode="linear"),
        case(21, "GroupNormalization", *GAINS, num_groups=2),
        case(21, "QuantizeLinear", 0.01, output_dtype=3),
        case(23, "Attention", "/Sub_0_output", "/Sub_0_output", is_causal=1),
        case(23, "RMSNormalization", np.ones(6, np.float32)),
    ],
)
def test_an_op_means_the_same_in_every_opset(opset, op_type, inputs, outputs, attributes):
    model = one_op(opset, op_type, inputs, outputs, attributes)
    feed = {"x": np.random.default_rng(0).random(SHAPE, np.float32)}
    targets = {"GridSample": (17, 21), "CenterCropPad": (17, 21), "Attention": (17, 21)}.get(
        op_type, (13, 17, 21)
    )
    for target in targets:
        moved = to_opset(model, target)
        assert moved.opset_imports[""] == target
        assert set(tensors(model)) <= set(tensors(moved))
        assert_same_results(model, moved, feed)
    if op_type in DECOMPOSABLE:
        assert op_type not in op_types(specialise(model, fixed(x=SHAPE), None, {"Sub"}))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "reason"),
    [
        ("Pad", [[0, 0, 1, 1] * 2], {"mode": "wrap"}, "`mode` is wrap"),
        ("Resize", ["", "", [2, 4, 3, 3]], {"mode": "linear", "antialias": 1}, "sets `antialias`"),
        ("Cast", [], {"to": 17}, "FLOAT8E4M3FN"),
        (
            "DeformConv",
            [np.ones((1, 4, 1, 1), np.float32), np.ones((2, 2, 5, 6), np.float32)],
            {},
            "no such op",
        ),
    ],
)
def test_what_an_older_opset_cannot_say_is_refused(op_type, inputs, attributes, reason):
    with pytest.raises(InputError, match=f"{op_type} node .* from opset 19 to 17, because .*{reason}"):
        to_opset(one_op(19, op_type, inputs, 1, attributes), 17)


def test_the_ir_version_follows_the_opset():
    assert to_opset(one_op(21, "Relu"), 17).ir_version == 8


def test_an_op_that_is_ahead_of_its_models_opset_is_accepted():
    early, proper = (one_op(opset, "LayerNormalization", [np.ones(6, np.float32)]) for opset in (12, 17))
    assert_same_results(proper, specialise(early, [], 17), {"x": small_feed(proper)["x"][..., :6]})


def random_model(random, opset):
    """A chain of layers over [batch, 4, h, w], written as an exporter for that opset would."""
    net = Builder(int(random.integers(1000)), opset)

    def with_axes(op_type, x, axes, since, **rest):
        return net.op(op_type, x, axes, **rest) if opset >= since else net.op(op_type, x, axes=axes, **rest)

    def size(x, axis):
        return with_axes("Unsqueeze", net.op("Gather", net.op("Shape", x), axis), [0], 13)

    def shuffle(x):
        split = net.op("Concat", size(x, 0), [2], [-1], size(x, 2), size(x, 3), axis=0)
        swapped = net.op("Transpose", net.op("Reshape", x, split), perm=[0, 2, 1, 3, 4])
        return net.op("Reshape", swapped, net.op("Shape", x))

    def swap_halves(x):
        counted = {"num_outputs": 2} if opset >= 18 else {}
        return net.op("Concat", *net.op("Split", x, axis=1, out=[f"{x}a", f"{x}b"], **counted)[::-1], axis=1)

    layers = [
        shuffle,
        swap_halves,
        lambda x: net.conv(x, 4, 4, stride=int(random.integers(1, 3))),
        lambda x: net.op("BatchNormalization", net.conv(x, 4, 4), *GAINS, *GAINS[::-1]),
        lambda x: net.op("Sub", x, with_axes("ReduceMean", x, [2, 3], 18)),
        lambda x: net.op("Softmax", x, axis=int(random.integers(1, 4))),
        lambda x: net.op("Gelu" if opset >= 20 else "HardSwish" if opset >= 14 else "Relu", x),
        lambda x: net.op("Resize", x, np.float32([]), [1.0, 1.0, 2.0, 1.5]),
        lambda x: net.op("Add", x, net.op("Expand", net.op("Exp", [0.5]), net.op("Shape", x))),
        lambda x: net.op("Mul", x, net.op("Cast", size(x, 3), to=FLOAT)),
        lambda x: net.op("Identity", net.op("Slice", x, [0], size(x, 3), [2])),
    ]
    x = net.input("x", ["batch", 4, "height", "width"])
    for index in random.integers(len(layers), size=6):
        x = layers[index](x)
    net.op("Tanh", x, out="y")
    return ir.from_proto(net.model(y=None))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_compute_the_same_at_any_opset_and_shape(seed):
    random = np.random.default_rng(seed)
    model = random_model(random, int(random.integers(11, 23)))
    shape = (int(random.integers(1, 4)), 4, *random.integers(3, 12, 2).tolist())
    feed = {"x": random.standard_normal(shape, np.float32)}
    ready = prepare(model)
    static = specialise(ready, fixed(x=shape), int(random.integers(13, 23)))
    assert "Shape" not in op_types(static)
    assert all(value.shape.is_static() for value in tensors(static).values())
    for result in (static, to_opset(specialise(ready, [], 17), int(random.integers(13, 23)))):
        assert_same_results(model, result, feed)
