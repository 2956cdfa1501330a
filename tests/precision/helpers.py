"""Targets of both kinds, and shorthands for converting a small model and comparing its outputs."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from planforge.calibration.collect import collect
from planforge.calibration.statistics import choose_ranges
from planforge.graph.nodes import constant, name_of, static_shape
from planforge.graph.passes.prepare import prepare, specialise
from planforge.graph.session import Session
from planforge.precision.recipe import Recipe
from planforge.precision.simulate import simulation
from planforge.runtime.messages import Abilities, ShapeRange
from tests.precision.blocks import silu
from tests.support.models import Builder

WEAK = Abilities(True, False, ("fp32", "fp16", "int8"), max_opset=17)
STRONG = Abilities(False, True, ("fp32", "fp16", "bf16", "int8", "fp8"), max_opset=23)
EITHER = Abilities(True, True, ("fp32", "fp16", "bf16", "int8"), max_opset=20)
TOKENS = dict.fromkeys(("input_ids", "attention_mask"), ShapeRange((1, 2), (2, 12), (4, 32)))


def profile_of(model):
    shapes = {value.name: static_shape(value) for value in model.graph.inputs}
    return {
        name: ShapeRange(shape, shape, shape) if shape else TOKENS[name] for name, shape in shapes.items()
    }


def specialised(proto):
    model = prepare(ir.from_proto(proto))
    return specialise(model, [profile_of(model)], None)


def feeds_for(model, count=8, seed=0):
    random = np.random.default_rng(seed)

    def sample(value):
        shape = profile_of(model)[value.name].opt
        if value.name == "attention_mask":  # the second row is padded
            return (np.arange(shape[1]) < [[shape[1]], [random.integers(1, shape[1])]]).astype(np.int64)
        if value.name == "input_ids":
            return random.integers(0, 100, shape)
        return random.standard_normal(shape).astype(value.dtype.numpy())

    return [{value.name: sample(value) for value in model.graph.inputs} for _ in range(count)]


def calibrated(model, precision="int8", abilities=STRONG, feeds=None, **fields):
    statistics = collect(model, feeds or feeds_for(model))
    ranges = choose_ranges(statistics, "minmax")
    return Recipe(precision, abilities, **{"ranges": ranges, "observed": statistics.amax, **fields})


def outputs_of(model, feeds):
    """The first output of every sample."""
    session = Session(model, optimise=False, threads=1)
    return np.stack([session.run(feed)[session.outputs[0]] for feed in feeds]).astype(np.float64)


def simulated(converted, feeds):
    return outputs_of(simulation(converted.model, converted.typing, converted.ranges), feeds)


def snr_db(reference, candidate):
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.square(reference).sum() / np.square(reference - candidate).sum())


def fidelity(model, converted, feeds=None):
    feeds = feeds or feeds_for(model)
    return snr_db(outputs_of(model, feeds), simulated(converted, feeds))


def rewritten(rewrite, model):
    """A copy, after a pass that was free to change every node."""
    copy = model.clone()
    rewrite(copy, [name_of(node) for node in copy.graph])
    return copy


def op_counts(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def node_named(model, name):
    return next(node for node in model.graph.all_nodes() if node.name == name)


def runs_in(converted, name):
    """The float precision of a node, whichever way the target is told of it."""
    if converted.typing.strong:
        dtype = node_named(converted.model, name).outputs[0].dtype
        return {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16"}[dtype.name]
    return "fp16" if "fp16" in converted.typing.flags and name not in converted.typing.fp32_nodes else "fp32"


def scale_of(converted, name, index=0):
    """The scale with which a node reads one of its inputs, or None if it reads floats."""
    source = node_named(converted.model, name).inputs[index].producer()
    return constant(source.inputs[1]) if source and source.op_type == "DequantizeLinear" else None


def interface(model):
    return [(value.name, value.dtype) for value in (*model.graph.inputs, *model.graph.outputs)]


def layer_norm(square="Pow", epsilon=1e-12):
    """A hand-written layer norm over values near 300, between two linear layers."""
    net = Builder()
    x = net.op(
        "Mul",
        net.op("MatMul", net.input("x", [4, 32]), net.weights(32, 32, scale=0.18), name="before"),
        300.0,
    )
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1], name="mean"), name="centre")
    squares = net.op(square, centred, 2.0 if square == "Pow" else centred, name="square")
    variance = net.op(
        "Add", net.op("ReduceMean", squares, axes=[-1], name="variance"), epsilon, name="epsilon"
    )
    normal = net.op("Div", centred, net.op("Sqrt", variance, name="root"), name="divide")
    net.op("MatMul", normal, net.weights(32, 8), name="after", out="y")
    return net.model(y=[4, 8])


def mobile():
    """Depthwise layers whose channels differ a thousandfold in strength, though they matter alike."""
    net = Builder()
    strength = np.geomspace(1e-3, 1, 16, dtype=np.float32).reshape(16, 1, 1, 1) ** 0.7
    x = net.op(
        "Relu",
        net.op("Conv", net.input("x", [1, 16, 8, 8]), net.weights(16, 16, 1, 1) * strength, name="expand"),
    )
    x = net.op("Conv", x, net.weights(16, 1, 3, 3) / strength, group=16, pads=[1] * 4, name="depthwise")
    net.conv(x, 16, 16, kernel=1, name="project", out="y")
    return net.model(y=[1, 16, 8, 8])


def branching():
    """An If whose branches read a tensor of the outer graph."""

    def branch(name, seed):
        inner = Builder(seed)
        weights = inner.op(
            "Constant", value=ir.to_proto(ir.tensor(inner.weights(16, 16))), name=f"{name}/weights"
        )
        inner.op("MatMul", "hidden", weights, name=name, out=f"{name}_result")
        return inner.model(**{f"{name}_result": [2, 16]}).graph

    net = Builder()
    hidden = net.linear(net.input("x", [2, 16]), 16, 16, out="hidden")
    positive = net.op("Greater", net.op("ReduceSum", hidden, keepdims=0), 0.0)
    chosen = net.op("If", positive, then_branch=branch("then", 1), else_branch=branch("else", 2), name="if")
    net.linear(chosen, 16, 4, out="y")
    return net.model(y=[2, 4])


def random_network(seed):
    """A dozen nodes of the kinds that vision networks have, wired at random, with a second output."""
    net = Builder(seed, opset=13)
    tensors = [net.input("x", [1, 16, 8, 8])]

    def any_tensor():
        return tensors[net.random.integers(len(tensors))]

    same = {"kernel_shape": [3, 3], "pads": [1] * 4}
    steps = [
        lambda x: net.conv(x, 16, 16),
        lambda x: net.op("Relu", net.conv(x, 16, 16, kernel=1)),
        lambda x: net.op("Conv", x, net.weights(16, 1, 3, 3, scale=0.3), group=16, **same),
        lambda x: net.op("ConvTranspose", x, net.weights(16, 16, 3, 3, scale=0.1), **same),
        lambda x: net.op("Add", x, any_tensor()),
        lambda x: net.op("Mul", x, net.op("Sigmoid", any_tensor())),
        lambda x: net.conv(net.op("Concat", x, any_tensor(), axis=1), 32, 16, kernel=1),
        lambda x: net.op("MaxPool", x, **same),
        lambda x: net.op(
            "Resize", net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), "", [1.0, 1, 2, 2]
        ),
        lambda x: net.op("Transpose", x, perm=[0, 1, 3, 2]),
        lambda x: net.op("InstanceNormalization", x, np.ones(16, np.float32), net.weights(16)),
        lambda x: net.op("Clip", x, -1.0, 3.4e38),
        lambda x: net.op("MatMul", x, net.weights(8, 8, scale=0.35)),
    ]
    for index in net.random.integers(len(steps), size=10):
        tensors.append(steps[index](tensors[-1]))
    net.conv(tensors[-1], 16, 16, out="y")
    net.op("Tanh", any_tensor(), out="side")
    return net.model(y=[1, 16, 8, 8], side=[1, 16, 8, 8])


def yolo_block(channels=32, side=16):
    """A stem, YOLOv5's C3 block with its residual sum and Concat, and a head."""
    net = Builder()

    def layer(x, inputs, name, kernel=1):
        return silu(net, net.conv(x, inputs, channels, kernel=kernel, name=name))

    x = layer(net.input("x", [1, channels, side, side]), channels, "stem")
    left, right = layer(x, channels, "left"), layer(x, channels, "right")
    total = net.op("Add", left, layer(left, channels, "inner", 3), name="sum")
    merged = layer(net.op("Concat", total, right, axis=1), 2 * channels, "merge")
    net.conv(merged, channels, channels, kernel=1, name="last", out="y")
    return net.model(y=[1, channels, side, side])
