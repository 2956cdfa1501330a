"""INT8 and FP8: where the Q/DQ pairs go, the cache route, and models that bring their own scales."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from planforge.graph.io.files import signature_of
from planforge.precision.convert import Converted, convert
from planforge.precision.formats import KeepFp32, needs_ranges
from planforge.precision.quantize.qdq import Scaling
from planforge.precision.recipe import Recipe
from planforge.precision.summary import Lift, Summary, engine_shares
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Layer, Typing
from tests.precision.helpers import (
    EITHER,
    STRONG,
    WEAK,
    calibrated,
    feeds_for,
    fidelity,
    node_named,
    op_counts,
    outputs_of,
    runs_in,
    scale_of,
    simulated,
    snr_db,
    specialised,
)
from tests.support import models
from tests.support.models import Builder


@pytest.fixture(scope="module")
def classifier():
    return specialised(models.classifier())


def test_layers_read_activations_by_tensor_and_weights_by_output_channel(classifier):
    recipe = calibrated(classifier, abilities=WEAK)
    converted = convert(classifier, recipe)
    assert (converted.typing, converted.ranges) == (Typing(False, ("fp16", "int8")), None)
    assert scale_of(converted, "/stem/Conv") == pytest.approx(recipe.ranges["images"] / 127)
    assert [scale_of(converted, name, 1).shape for name in ("/stem/Conv", "/head/Gemm")] == [(16,), (10,)]
    assert scale_of(converted, "/stem/Conv", 1).dtype == np.float32
    assert scale_of(converted, "/stem/Conv", 2) is None
    assert "kernel_shape" in node_named(converted.model, "/stem/Conv").attributes
    assert converted.summary.shares == {"int8": 1}
    assert 25 < fidelity(classifier, converted) < 55


@pytest.mark.parametrize(("fp16", "rest"), [(True, "fp16"), (False, "fp32")])
def test_what_is_not_quantized_runs_in_fp16_unless_that_is_turned_off(classifier, fp16, rest):
    converted = convert(classifier, calibrated(classifier, fp16=fp16))
    assert {runs_in(converted, node.name) for node in classifier.graph} == {rest}
    assert op_counts(converted.model)["Cast"] == (2 if fp16 else 0)


def test_only_the_skip_branch_of_a_residual_sum_is_quantized_and_shares_its_pair(classifier):
    converted = convert(classifier, calibrated(classifier))
    total, first = (node_named(converted.model, name) for name in ("/block/Add", "/block/conv1/Conv"))
    assert total.inputs[0].producer().name == "/block/conv2/Conv"
    assert total.inputs[1] is first.inputs[0]


def test_a_projection_is_the_skip_branch_whichever_side_it_is_on():
    net = Builder()
    x = net.input("x", [1, 16, 8, 8])
    main = net.conv(net.op("Relu", net.conv(x, 16, 16)), 16, 16)
    net.op("Add", net.conv(x, 16, 16, kernel=1), main, name="sum", out="y")
    model = specialised(net.model(y=[1, 16, 8, 8]))
    converted = convert(model, calibrated(model))
    assert [scale_of(converted, "sum", index) is not None for index in (0, 1)] == [True, False]


def test_pooling_is_quantized_only_between_quantized_layers(classifier):
    pool = next(node.name for node in classifier.graph if node.op_type == "GlobalAveragePool")
    assert scale_of(convert(classifier, calibrated(classifier)), pool) is not None
    lifted = (Lift("/head/Gemm", "Gemm", "fp16", "chosen", 0),)
    assert scale_of(convert(classifier, calibrated(classifier, lifted=lifted)), pool) is None


@pytest.mark.parametrize(("gain", "shared"), [(2, True), (30, False)])
def test_a_concat_shares_its_scale_with_an_input_unless_that_would_crush_it(gain, shared):
    net = Builder()
    first = net.conv(net.input("x", [1, 16, 8, 8]), 16, 16)
    second = net.conv(first, 16, 16, scale=gain, name="inner")
    net.conv(net.op("Concat", first, second, axis=1), 32, 16, name="outer", out="y")
    model = specialised(net.model(y=[1, 16, 8, 8]))
    converted = convert(model, calibrated(model))
    assert (scale_of(converted, "inner") == scale_of(converted, "outer")) == shared


@pytest.mark.parametrize(
    "route", [{"abilities": STRONG}, {"abilities": WEAK}, {"abilities": WEAK, "quantization": "cache"}]
)
def test_scores_survive_beside_boxes_and_the_head_runs_in_fp16(route):
    model = specialised(models.detector())
    converted, feeds = convert(model, calibrated(model, **route)), feeds_for(model)
    assert snr_db(outputs_of(model, feeds)[:, :, 4:], simulated(converted, feeds)[:, :, 4:]) > 30
    assert runs_in(converted, "/head/Concat") == "fp16"


def test_the_simulation_shows_the_scores_zeroed_by_a_cache_with_no_pins():
    model = specialised(models.detector())
    unpinned = Converted(model, Typing(False, ("fp16", "int8")), calibrated(model).ranges, None)
    assert not simulated(unpinned, feeds_for(model))[:, :, 4:].any()


def test_attention_stays_in_fp16_and_the_summary_says_why():
    model = specialised(models.token_classifier())
    converted = convert(model, calibrated(model))
    products = [lift for lift in converted.summary.lifted if lift.op_type == "MatMul"]
    assert [(lift.to, "constant weights" in lift.why) for lift in products] == [("fp16", True)] * 2
    assert converted.summary.shares["fp16"] == pytest.approx(sum(lift.share for lift in products), abs=1e-5)
    assert fidelity(model, converted) > 25


def test_fp8_spans_what_was_observed_and_leaves_out_convolutions_that_have_no_kernel(classifier):
    recipe = calibrated(classifier, "fp8")
    converted = convert(classifier, replace(recipe, ranges=dict.fromkeys(recipe.ranges, 0.01)))
    assert [(lift.node, lift.to) for lift in converted.summary.lifted] == [("/stem/Conv", "fp16")]
    assert converted.summary.effective == "fp8"
    assert 20 < fidelity(classifier, converted) < 45


def test_scales_stay_above_zero_and_cover_their_range_in_fp16():
    amax = np.float32([0, 1e-9, *np.geomspace(1e-6, 1e4, 200)])
    scales = Scaling(ir.DataType.INT8, fp16_scales=True).scales(amax)
    assert (scales.astype(np.float16) == scales).all()
    assert (scales > 0).all()
    assert (scales * 127.5 > amax).all()


@pytest.mark.parametrize("quantization", ["qdq", "cache"])
@pytest.mark.parametrize("entry", [{}, {"images": math.inf}, {"images": 0.0}])
def test_a_layer_without_a_usable_range_is_left_out_with_a_warning(classifier, quantization, entry):
    ranges = {name: amax for name, amax in calibrated(classifier).ranges.items() if name != "images"}
    converted = convert(classifier, Recipe("int8", WEAK, quantization=quantization, ranges=ranges | entry))
    assert [(lift.node, lift.to) for lift in converted.summary.lifted] == [("/stem/Conv", "fp16")]
    assert "1 of 4 layers" in converted.summary.warnings[0]
    assert "images" not in (converted.ranges or {})
    assert fidelity(classifier, converted) > 25


@pytest.mark.parametrize("quantization", ["qdq", "cache"])
def test_with_every_layer_lifted_it_is_not_called_int8(classifier, quantization):
    recipe = calibrated(
        classifier, abilities=WEAK, quantization=quantization, keep_fp32=KeepFp32(op_types=["Conv", "Gemm"])
    )
    converted = convert(classifier, recipe)
    assert (converted.summary.effective, converted.typing.flags, converted.ranges) == (
        "fp32",
        ("fp16",),
        None,
    )
    assert converted.summary.warnings == ("No layer is left in INT8: this engine is FP32.",)


@pytest.mark.parametrize("route", [{"quantization": "cache"}, {"dla": True}])
def test_a_cache_goes_with_flags_and_pins_even_where_strong_typing_exists(classifier, route):
    lifted = (Lift("/stem/Conv", "Conv", "fp16", "chosen", 0),)
    recipe = calibrated(
        classifier, abilities=EITHER, lifted=lifted, keep_fp32=KeepFp32(op_types="Gemm"), **route
    )
    converted = convert(classifier, recipe)
    assert (converted.typing.strong, converted.typing.flags) == (False, ("fp16", "int8"))
    assert converted.typing.fp32_nodes == ("/head/Gemm",)
    assert "/stem/Conv" in converted.typing.fp16_nodes
    assert "/block/conv1/Conv" not in converted.typing.fp16_nodes
    assert (converted.ranges, op_counts(converted.model)) == (recipe.ranges, op_counts(classifier))
    assert 25 < fidelity(classifier, converted) < 55


def test_a_cache_without_fp16_holds_the_head_in_fp32():
    model = specialised(models.detector())
    typing = convert(model, calibrated(model, abilities=WEAK, quantization="cache", fp16=False)).typing
    assert (typing.flags, typing.fp16_nodes) == (("int8",), ())
    assert "/head/Softmax" in typing.fp32_nodes


def test_dla_gets_gaps_filled_where_values_only_move_and_a_warning_for_the_rest(classifier):
    ranges = calibrated(classifier).ranges
    flat = node_named(classifier, "/head/Gemm").inputs[0].name
    gaps = {name: amax for name, amax in ranges.items() if name not in (flat, "logits")}
    converted = convert(classifier, Recipe("int8", WEAK, dla=True, ranges=gaps))
    assert converted.ranges[flat] == ranges[flat]
    assert "1 have none, such as 'logits'" in converted.summary.warnings[0]


@pytest.mark.parametrize("abilities", [STRONG, WEAK], ids=["strong", "weak"])
def test_a_model_with_its_own_qdq_needs_no_calibration_and_keeps_its_scales(classifier, abilities):
    trained = convert(classifier, calibrated(classifier, abilities=WEAK))
    assert needs_ranges("int8", signature_of(classifier).operators)
    assert not needs_ranges("int8", signature_of(trained.model).operators)
    converted = convert(trained.model, Recipe("int8", abilities))
    assert op_counts(converted.model)["QuantizeLinear"] == op_counts(trained.model)["QuantizeLinear"]
    assert scale_of(converted, "/stem/Conv") == pytest.approx(scale_of(trained, "/stem/Conv"), rel=1e-3)
    assert (converted.summary.shares, runs_in(converted, "/block/Add")) == ({"int8": 1}, "fp16")
    assert fidelity(trained.model, converted) > 35
    assert "own Q/DQ nodes" in convert(trained.model, Recipe("fp16", abilities)).summary.warnings[0]
    with pytest.raises(InputError, match="cannot build INT8"):
        convert(trained.model, Recipe("fp16", replace(abilities, precisions=("fp16",))))


def test_no_cast_comes_between_a_models_own_qdq_and_a_layer_that_is_kept(classifier):
    trained = convert(classifier, calibrated(classifier, abilities=WEAK)).model
    converted = convert(trained, Recipe("int8", STRONG, KeepFp32(names="/block/Add")))
    assert scale_of(converted, "/block/conv1/Conv").dtype == np.float32
    assert scale_of(converted, "/stem/Conv").dtype == np.float16


def test_engine_shares_follow_the_layers_that_do_the_work():
    summary = Summary("int8", "int8", {"int8": 1.0}, costs={"a": 0.5, "b": 0.3, "c": 0.2})
    layers = [
        Layer("a + relu", "CaskConvolution", "int8", ("a", "relu")),
        Layer("b", "CaskConvolution", "fp16", ("b",)),
        Layer("__myl_AddRelu_myl0_4", "kgen", "fp32", ("a", "b")),
        Layer("Reformatting CopyNode for Output Tensor 0 to b", "Reformat", "int8", ("b",)),
        Layer("{ForeignNode[c...d]}", "Myelin", None, ("c", "d")),
    ]
    assert engine_shares(summary, layers) == {"int8": 0.5, "fp16": 0.3, "unknown": 0.2}
    assert engine_shares(summary, []) == {}
