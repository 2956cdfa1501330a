"""Exporters' quirks are mended, with the same results, or refused with a remedy."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto

from planforge.graph.io.files import signature_of
from planforge.graph.opset.convert import to_opset
from planforge.graph.passes.prepare import prepare
from planforge.graph.session import Session
from planforge.graph.signature import require_buildable
from planforge.precision.convert import convert
from planforge.precision.recipe import Recipe
from planforge.precision.simulate import simulation
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Abilities, Device, Fingerprint
from tests.graph.helpers import assert_same_results, build_with_rtx, op_types, small_feed
from tests.precision.helpers import STRONG, WEAK, profile_of, specialised
from tests.support import models, oddities


@pytest.mark.parametrize(
    "proto",
    [
        oddities.unbound(),
        oddities.transposed_bytes(),
        oddities.lstm_with_lengths(),
        oddities.scatter(),
        oddities.quantized_elsewhere(),
        oddities.quantized_elsewhere(np.uint8, 128),
    ],
    ids=["sequence", "bytes", "lengths", "scatter", "int32 bias", "uint8 about 128"],
)
def test_it_computes_the_same_and_builds_in_fp16(proto, tmp_path):
    before, after = ir.from_proto(proto), specialised(proto)
    assert_same_results(before, after, small_feed(before))
    assert all("reduction" not in node.attributes for node in after.graph)
    assert build_with_rtx(convert(after, Recipe("fp16", STRONG)).model, [profile_of(after)], tmp_path)


def test_asymmetric_quantization_is_refused_with_the_option_that_avoids_it():
    with pytest.raises(InputError, match=r"zero point other than 0.*ActivationSymmetric"):
        specialised(oddities.quantized_elsewhere(zero=-3))


def test_tensorrt_8_gets_stored_int8_weights_as_floats():
    model = specialised(oddities.quantized_elsewhere())
    converted = convert(model, Recipe("int8", WEAK)).model
    assert op_types(converted).count("QuantizeLinear") == op_types(converted).count("DequantizeLinear") == 2
    assert_same_results(model, converted, small_feed(model))


def device(version, operators=("ScatterND",)):
    return Device(Fingerprint("tensorrt", version), Abilities(True, False, (), 17, 0, operators), "3.8")


def test_a_scatter_that_adds_is_refused_where_it_would_overwrite():
    signature = signature_of(ir.from_proto(oddities.scatter("add")))
    with pytest.raises(InputError, match="ignores a scatter's `reduction`"):
        require_buildable(signature, device("8.6.1"), has_plugins=True)
    assert require_buildable(signature, device("10.3.0"), has_plugins=False) is None


def test_the_parsers_own_ops_are_left_to_the_parser():
    own, other = (signature_of(ir.from_proto(models.stereo(name, "trt"))) for name in ("TRT_Scale", "Scale9"))
    assert require_buildable(own, device("10.3.0", ("Conv", "Relu")), False) is None
    with pytest.raises(InputError, match="no plugin for the custom op Scale9"):
        require_buildable(other, device("10.3.0", ("Conv", "Relu")), False)


@pytest.mark.parametrize(("op", "answer"), [("ReduceMax", False), ("ReduceMin", True)])
def test_a_boolean_reduction_of_nothing_survives_an_older_opset(op, answer):
    net = models.Builder(opset=20)
    net.op(op, net.input("x", [2, "n"], TensorProto.BOOL), [1], keepdims=0, out="y")
    model = to_opset(prepare(ir.from_proto(net.model(y=([2], TensorProto.BOOL)))), 17)
    assert Session(model).run({"x": np.zeros((2, 0), bool)})["y"].tolist() == [answer] * 2


def test_a_list_of_unknown_length_is_refused_before_the_build(tmp_path):
    signature = signature_of(ir.from_proto(oddities.unbound()))
    assert "live_sequence" not in signature.quirks
    net = models.Builder()
    parts = net.op("SplitToSequence", net.input("x", [4, 2]), keepdims=0)
    net.op("SequenceAt", parts, net.input("at", [], models.INT64), out="y")
    with pytest.raises(InputError, match="cannot build SequenceAt"):
        require_buildable(signature_of(ir.from_proto(net.model(y=[2]))), device("10.3.0"), False)


@pytest.mark.parametrize("abilities", [STRONG, WEAK], ids=["strong", "weak"])
@pytest.mark.parametrize(
    "exact",
    [
        lambda net, x: net.op("Cast", net.op("Cast", x, to=TensorProto.INT32), to=models.FLOAT),
        lambda net, x: net.op("Softmax", x),
        lambda net, x: net.op("LogSoftmax", x),
        lambda net, x: net.op("Sin", x),
        lambda net, x: net.op("Mod", x, 7.0, fmod=1),
        lambda net, x: net.op("Sub", x, 10000.0),
        lambda net, x: net.op("Floor", x),
    ],
    ids=["Cast", "Softmax", "LogSoftmax", "Sin", "Mod", "Sub", "Floor"],
)
def test_without_data_large_inputs_reach_an_exact_op_whole(abilities, exact):
    net = models.Builder()
    result = exact(net, net.op("Add", net.input("x", [1, 4]), 1.0, name="offset"))
    net.op("Identity", result, out="y")
    net.op("MatMul", net.input("other", [1, 4]), net.weights(4, 4), name="layer", out="z")
    model = specialised(net.model(y=[1, 4], z=[1, 4]))
    converted = convert(model, Recipe("fp16", abilities))
    feed = {"x": np.float32([[10000, 10001, 10002, 10003]]), "other": np.ones((1, 4), np.float32)}
    np.testing.assert_allclose(
        Session(simulation(converted.model, converted.typing), optimise=False).run(feed)["y"],
        Session(model).run(feed)["y"],
        atol=1e-3,
    )
    assert converted.summary.shares == {"fp16": 1}


def test_a_float_mask_does_not_hold_attention_in_fp32():
    net = models.Builder()
    scores = net.op("Add", net.linear(net.input("x", [4, 4]), 4, 4), net.input("mask", [4, 4]))
    net.op("Softmax", scores, name="softmax", out="y")
    assert convert(specialised(net.model(y=[4, 4])), Recipe("fp16", STRONG)).summary.lifted == ()
