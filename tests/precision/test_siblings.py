"""Convolutions that read one tensor and each end in SiLU, which become one."""

import json
from functools import partial

import onnx_ir as ir
import pytest

from planforge.graph.nodes import name_of
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.siblings import merge_siblings
from planforge.precision.convert import convert
from planforge.precision.formats import KeepFp32
from planforge.precision.recipe import Recipe
from planforge.runtime.builder.layers import read_layers
from tests.graph.helpers import assert_same_results, op_types
from tests.precision.blocks import c3_block, silu
from tests.precision.helpers import (
    STRONG,
    WEAK,
    calibrated,
    feeds_for,
    fidelity,
    op_counts,
    rewritten,
    specialised,
)

merged = partial(rewritten, merge_siblings)


def without_bias(net, x):
    return silu(net, net.op("Conv", x, net.weights(16, 32, 1, 1), pads=[0] * 4, strides=[1, 1]))


@pytest.mark.parametrize("second", [None, without_bias])
@pytest.mark.parametrize("batch", [1, "batch"])
def test_they_become_one_with_the_same_results(batch, second):
    model = prepare(ir.from_proto(c3_block(batch, second)))
    assert op_types(merged(model))[:6] == ["Conv", "Sigmoid", "Mul", "Slice", "Slice", "Conv"]
    assert op_counts(merged(model))["Conv"] == 3
    assert_same_results(model, merged(model), feeds_for(specialised(c3_block()))[0])


def gate_read_twice(net, x):
    gate = net.op("Sigmoid", y := net.conv(x, 32, 16, kernel=1))
    return net.op("Add", net.op("Mul", y, gate), gate)


def odd_widths(net, x):
    return net.op("Concat", *(silu(net, net.conv(x, 32, width, kernel=1)) for width in (5, 11)), axis=1)


UNLIKE = {
    "another kernel": lambda net, x: silu(net, net.conv(x, 32, 16)),
    "another stride": lambda net, x: net.op(
        "Tile", silu(net, net.conv(x, 32, 16, kernel=1, stride=2)), [1, 1, 2, 2]
    ),
    "another input": lambda net, x: silu(net, net.conv(net.op("Relu", x), 32, 16, kernel=1)),
    "another activation": lambda net, x: net.op("Relu", net.conv(x, 32, 16, kernel=1)),
    "a gate that is read twice": gate_read_twice,
    "parts of a vector": odd_widths,
}


@pytest.mark.parametrize("second", UNLIKE)
def test_other_layers_are_left_alone(second):
    model = specialised(c3_block(second=UNLIKE[second]))
    assert op_types(merged(model)) == op_types(model)


def test_weakly_typed_fp16_merges_them_and_pins_none():
    model = specialised(c3_block())
    converted = convert(model, Recipe("fp16", WEAK))
    assert (op_counts(converted.model)["Conv"], converted.typing.fp32_nodes) == (3, ())
    assert fidelity(model, converted) > 55


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp32"},
        {"precision": "fp16", "abilities": STRONG},
        {"precision": "fp16", "keep_fp32": KeepFp32(names="cv2")},
        {"precision": "fp16", "dla": True},
        {"quantization": "qdq"},
        {"quantization": "cache"},
    ],
    ids=["fp32", "strong", "pinned", "dla", "qdq", "cache"],
)
def test_they_stay_apart_elsewhere(settings):
    model = specialised(c3_block())
    assert op_counts(convert(model, calibrated(model, **{"abilities": WEAK} | settings)).model)["Conv"] == 4


@pytest.mark.parametrize("has_metadata", [False, True])
def test_the_engines_layer_leads_back_to_both(has_metadata):
    names = [name_of(node) for node in merged(specialised(c3_block())).graph]
    conv, gate, product = names[:3]
    entry = {"Name": f"{conv} + PWN(PWN({gate}), {product})"}
    entry |= {"Metadata": f"[ONNX Layer: {conv}]\x1e[ONNX Layer: {gate}]"} if has_metadata else {}
    (layer,) = read_layers(json.dumps({"Layers": [entry]}), names)
    assert layer.nodes[:2] == ("cv1", "cv2")
