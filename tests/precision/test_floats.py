"""FP32, FP16 and BF16, on strongly and weakly typed targets."""

import numpy as np
import onnx_ir as ir
import pytest

from planforge.precision.convert import Converted, convert
from planforge.precision.formats import KeepFp32
from planforge.precision.recipe import Recipe
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Typing
from tests.precision.helpers import (
    EITHER,
    STRONG,
    WEAK,
    branching,
    calibrated,
    feeds_for,
    fidelity,
    interface,
    layer_norm,
    node_named,
    op_counts,
    runs_in,
    simulated,
    specialised,
)
from tests.support import models
from tests.support.models import FLOAT, INT64, Builder

on_both = pytest.mark.parametrize("abilities", [STRONG, WEAK], ids=["strong", "weak"])


@pytest.fixture(scope="module")
def classifier():
    return specialised(models.classifier())


def test_fp32_changes_nothing(classifier):
    converted = convert(classifier, Recipe("fp32", WEAK, KeepFp32(op_types="Conv")))
    assert converted.typing == Typing(strong=False)
    assert (converted.summary.shares, converted.summary.lifted) == ({"fp32": 1}, ())
    assert fidelity(classifier, converted) == np.inf


@pytest.mark.parametrize(("precision", "least_db", "most_db"), [("fp16", 55, 90), ("bf16", 35, 55)])
def test_a_strongly_typed_graph_is_really_lowered_with_one_cast_at_each_end(
    classifier, precision, least_db, most_db
):
    converted = convert(classifier, Recipe(precision, EITHER))
    assert converted.typing == Typing(strong=True)
    assert {runs_in(converted, node.name) for node in classifier.graph} == {precision}
    assert op_counts(converted.model)["Cast"] == 2
    assert interface(converted.model) == interface(classifier)
    assert ir.DataType.FLOAT not in {value.dtype for value in converted.model.graph.initializers.values()}
    assert least_db < fidelity(classifier, converted) < most_db


def test_a_weakly_typed_target_gets_an_fp32_graph_with_flags_and_pins(classifier):
    converted = convert(classifier, Recipe("fp16", WEAK, KeepFp32(names="/head/*")))
    assert converted.typing == Typing(False, ("fp16",), fp32_nodes=("/head/Gemm",))
    assert op_counts(converted.model) == op_counts(classifier)
    assert 55 < fidelity(classifier, converted) < 90


@on_both
@pytest.mark.parametrize("square", ["Pow", "Mul"])
@pytest.mark.parametrize("with_data", [False, True])
def test_a_hand_written_layer_norm_near_300_keeps_its_squares_in_fp32(abilities, square, with_data):
    model = specialised(layer_norm(square))
    converted = convert(
        model, calibrated(model, "fp16", abilities) if with_data else Recipe("fp16", abilities)
    )
    inside = {"mean", "centre", "square", "variance", "epsilon", "root", "divide"}
    assert {lift.node for lift in converted.summary.lifted} == inside
    assert {runs_in(converted, name) for name in inside} == {"fp32"}
    assert converted.summary.shares == {"fp16": 1}
    assert fidelity(model, converted) > 55


def test_the_simulation_shows_the_overflow_that_an_unpinned_layer_norm_has():
    model = specialised(layer_norm())
    assert fidelity(model, Converted(model, Typing(False, ("fp16",)), None, None)) < 3


@on_both
@pytest.mark.parametrize("masked", [-1e4, -1e12, np.finfo(np.float32).min])
def test_an_additive_softmax_mask_is_right_in_fp16(abilities, masked):
    model = specialised(models.token_classifier(masked=float(masked)))
    feeds = feeds_for(model)
    unpadded = [{**feed, "attention_mask": np.ones_like(feed["attention_mask"])} for feed in feeds]
    converted = convert(model, calibrated(model, "fp16", abilities, unpadded))
    assert converted.summary.shares == {"fp16": 1}
    assert runs_in(converted, "/attention/LayerNorm") == "fp32"
    assert fidelity(model, converted, feeds) > 50


@on_both
@pytest.mark.parametrize(("masked", "visible"), [(-np.inf, 1), (-1e12, 0)])
def test_a_selected_softmax_mask_is_right_in_fp16_even_where_it_hides_a_whole_row(abilities, masked, visible):
    net = Builder()
    scores = net.op("MatMul", net.input("x", [4, 8]), net.weights(8, 8))
    hidden = np.arange(8) >= np.arange(visible, visible + 4)[:, None]
    weights = net.op("Softmax", net.op("Where", hidden, float(masked), scores), axis=-1)
    net.op("MatMul", weights, net.weights(8, 8), out="y")
    model = specialised(net.model(y=[4, 8]))
    converted = convert(model, Recipe("fp16", abilities))
    assert converted.summary.shares == {"fp16": 1}
    assert fidelity(model, converted) > 50


@on_both
@pytest.mark.parametrize(("gain", "word"), [(1e3, "reaches"), (1e-4, "underflows")])
def test_observed_ranges_keep_what_fp16_cannot_hold_in_fp32(abilities, gain, word):
    net = Builder()
    x = net.op("Mul", net.op("Mul", net.input("x", [4, 8]), gain, name="once"), gain, name="twice")
    net.op("MatMul", net.op("Div", net.op("Div", x, gain, name="back"), gain), net.weights(8, 8), out="y")
    model = specialised(net.model(y=[4, 8]))
    assert not fidelity(model, convert(model, Recipe("fp16", abilities))) > 20
    converted = convert(model, calibrated(model, "fp16", abilities))
    assert word in {lift.node: lift.why for lift in converted.summary.lifted}["twice"]
    assert fidelity(model, converted) > 50


def test_an_exponential_stays_in_fp32_unless_data_shows_it_safe():
    net = Builder()
    net.op("Log", net.op("Add", net.op("Exp", net.input("x", [8]), name="exp"), 1.0), name="log", out="y")
    model = specialised(net.model(y=[8]))
    blind = convert(model, Recipe("fp16", STRONG))
    assert simulated(blind, [{"x": np.full(8, 50, np.float32)}]) == pytest.approx(50)
    assert runs_in(convert(model, calibrated(model, "fp16")), "exp") == "fp16"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_arithmetic_on_indices_stays_exact(precision):
    net = Builder()
    best = net.op("ArgMax", net.op("Relu", net.input("x", [1, 9000])), axis=1)
    net.op("Cast", net.op("Floor", net.op("Div", net.op("Cast", best, to=FLOAT), 3.0)), to=INT64, out="y")
    converted = convert(specialised(net.model(y=([1, 1], INT64))), Recipe(precision, STRONG))
    assert simulated(converted, [{"x": np.eye(1, 9000, 8195, np.float32)}]) == 8195 // 3


@pytest.mark.parametrize(
    "shrunk",
    [
        lambda net: net.op("Mul", 1e-4, "x"),
        lambda net: net.op("Sub", 90000.0, "x"),
        lambda net: net.op("Sub", *(net.op("Gather", "x", rows, axis=1) for rows in ([1, 0], [0, 1]))),
    ],
)
def test_large_inputs_stay_in_fp32_until_they_are_made_small(shrunk):
    net = Builder()
    net.input("x", [1, 2])
    net.op("MatMul", shrunk(net), np.eye(2, dtype=np.float32) / 2, out="y")
    model, feeds = specialised(net.model(y=[1, 2])), [{"x": np.array([[90001, 90005]], np.float32)}]
    expected = simulated(convert(model, Recipe("fp32", STRONG)), feeds)
    assert simulated(convert(model, Recipe("fp16", STRONG)), feeds) == pytest.approx(expected, rel=1e-3)


def test_inputs_that_must_be_float32_stay_so():
    net = Builder()
    net.op("Resize", net.input("x", [1, 1, 4, 4]), "", [1.0, 1, 2, 2], name="resize", out="y")
    resize = node_named(
        convert(specialised(net.model(y=[1, 1, 8, 8])), Recipe("fp16", STRONG)).model, "resize"
    )
    assert (resize.inputs[0].dtype.name, resize.inputs[2].dtype.name) == ("FLOAT16", "FLOAT")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_bound_of_a_clip_stays_finite(precision):
    net = Builder()
    net.op("Clip", net.input("x", [4]), 0.0, np.finfo(np.float32).max, name="clip", out="y")
    converted = convert(specialised(net.model(y=[4])), Recipe(precision, STRONG))
    assert runs_in(converted, "clip") == precision
    assert 6e4 < float(node_named(converted.model, "clip").inputs[2].const_value.numpy()) < np.inf


def test_a_kept_result_is_not_rounded_on_its_way_to_an_output():
    model = specialised(models.detector())
    converted = convert(model, Recipe("fp16", STRONG, KeepFp32(op_types=["sigmoid", "Mul"])))
    assert runs_in(converted, "/head/Concat") == "fp32"


def test_subgraphs_are_lowered_and_keep_the_types_at_their_ends():
    model = specialised(branching())
    converted = convert(model, Recipe("fp16", STRONG))
    assert [runs_in(converted, name) for name in ("then", "else", "if")] == ["fp16", "fp16", "fp32"]
    assert 50 < fidelity(model, converted) < 90


@on_both
def test_a_plugin_stays_in_fp32_while_the_rest_is_lowered(abilities):
    converted = convert(specialised(models.stereo()), Recipe("fp16", abilities))
    assert runs_in(converted, "/volume") == "fp32"
    assert {value.dtype.name for value in node_named(converted.model, "/volume").inputs} == {"FLOAT"}
    assert converted.summary.shares == {"fp16": 1}


@on_both
def test_a_model_that_is_already_in_fp16_keeps_its_authors_choices(classifier, abilities):
    half = convert(classifier, Recipe("fp16", STRONG, KeepFp32(names="/stem/Conv"))).model
    again = convert(half, Recipe("fp16", abilities))
    assert [runs_in(again, name) for name in ("/stem/Conv", "/head/Gemm")] == ["fp32", "fp16"]
    assert op_counts(again.model)["Cast"] == (2 if again.typing.strong else 0)
    assert convert(half, Recipe("fp32", abilities)).summary.shares == {"fp32": 1}


@on_both
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_fp16_inputs_and_outputs_keep_their_type(abilities, precision):
    net, half = Builder(), int(ir.DataType.FLOAT16)
    net.op(
        "MatMul", net.input("x", [2, 8], half), net.weights(8, 8).astype(np.float16), name="product", out="y"
    )
    model = specialised(net.model(y=([2, 8], half)))
    converted = convert(model, Recipe(precision, abilities))
    assert interface(converted.model) == interface(model)
    assert converted.summary.effective == precision
    assert converted.typing.strong or runs_in(converted, "product") == precision
    assert fidelity(model, converted) > 55


def test_keep_fp32_refuses_a_name_that_matches_nothing_and_warns_of_an_absent_op_type(classifier):
    with pytest.raises(InputError, match=r"no node is named '/haed/\*'.*/head/Gemm"):
        convert(classifier, Recipe("fp16", STRONG, KeepFp32(names="/haed/*")))
    [warning] = convert(classifier, Recipe("fp16", STRONG, KeepFp32(op_types="Softmax"))).summary.warnings
    assert "Softmax" in warning


def test_square_brackets_in_a_name_are_not_a_pattern():
    net = Builder()
    net.op("Relu", net.input("x", [4]), name="blocks[0]/Relu", out="y")
    summary = convert(
        specialised(net.model(y=[4])), Recipe("fp16", STRONG, KeepFp32(names="blocks[0]/*"))
    ).summary
    assert (summary.effective, summary.warnings) == (
        "fp32",
        ("No layer is left in FP16: this engine is FP32.",),
    )


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (Recipe("bf16", WEAK), "cannot build BF16; it has FP32, FP16, INT8"),
        (Recipe("fp8", EITHER, ranges={}), "cannot build FP8"),
        (Recipe("fp8", STRONG, quantization="cache", ranges={}), "INT8 only"),
        (Recipe("int8", STRONG, quantization="cache", ranges={}), "quantization: qdq"),
        (Recipe("fp32", EITHER, dla=True), "DLA runs FP16 and INT8"),
        (Recipe("int8", STRONG), "no calibration"),
    ],
)
def test_what_the_target_lacks_is_an_error_and_never_another_precision(classifier, recipe, words):
    with pytest.raises(InputError, match=words):
        convert(classifier, recipe)


def test_compute_is_counted_at_the_shapes_that_are_given():
    model = specialised(models.token_classifier())

    def attention_share(length):
        summary = convert(
            model, Recipe("fp16", STRONG, shapes=dict.fromkeys(("input_ids", "attention_mask"), (1, length)))
        ).summary
        return max(summary.costs.values())

    assert attention_share(512) == pytest.approx(512 / (2 * 512 + 3 * 32 + 5))
    assert attention_share(2) == pytest.approx(32 / (2 * 2 + 3 * 32 + 5))
