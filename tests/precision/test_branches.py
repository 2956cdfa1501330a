"""The branches of a YOLOv5 head, which become one pointwise kernel."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from planforge.graph.nodes import constant
from planforge.graph.passes.pointwise import merge_branches
from planforge.graph.passes.prepare import prepare
from planforge.precision.convert import convert
from planforge.precision.formats import KeepFp32
from planforge.precision.recipe import Recipe
from tests.graph.helpers import op_types
from tests.precision.blocks import yolo_head
from tests.precision.helpers import (
    STRONG,
    WEAK,
    calibrated,
    feeds_for,
    fidelity,
    outputs_of,
    rewritten,
    specialised,
)
from tests.support.models import Builder

merged = partial(rewritten, partial(merge_branches, limit=65504))


@pytest.mark.parametrize("cut", ["Split", "Slice"])
@pytest.mark.parametrize("batch", [1, "batch"])
def test_the_branches_become_one_polynomial_with_the_same_results(cut, batch):
    model = prepare(ir.from_proto(yolo_head(cut, batch)))
    one = merged(model)
    assert op_types(one)[-5:] == ["Sigmoid", "Mul", "Add", "Mul", "Add"]
    feeds = feeds_for(specialised(yolo_head(cut, 1 if batch == 1 else 3)))
    np.testing.assert_allclose(outputs_of(one, feeds), outputs_of(model, feeds), rtol=1e-5, atol=1e-5)


def test_a_constant_is_stored_only_along_the_axes_on_which_it_varies():
    nodes = list(merged(specialised(yolo_head())).graph)
    shapes = [constant(nodes[at].inputs[1]).shape for at in (-4, -3, -1)]
    assert shapes == [(1, 2, 1, 1, 7), (1, 1, 1, 1, 7), (1, 1, 4, 4, 7)]


UNLIKE = {
    "another order": lambda net, xy, wh, scores: (wh, xy, scores),
    "a part twice": lambda net, xy, wh, scores: (xy, xy, scores),
    "another op": lambda net, xy, wh, scores: (xy, net.op("Sqrt", wh), scores),
    "parts that meet": lambda net, xy, wh, scores: (net.op("Sub", xy, wh), wh, scores),
    "a constant less a part": lambda net, xy, wh, scores: (xy, wh, net.op("Sub", 1.0, scores)),
    "a cube": lambda net, xy, wh, scores: (xy, wh, net.op("Pow", scores, 3.0)),
    "the square of a sum": lambda net, xy, wh, scores: (net.op("Pow", xy, 2.0), wh, scores),
    "an infinite factor": lambda net, xy, wh, scores: (xy, wh, net.op("Mul", scores, np.inf)),
    "a factor beyond FP16": lambda net, xy, wh, scores: (xy, net.op("Mul", wh, 100.0), scores),
}


@pytest.mark.parametrize("change", UNLIKE)
def test_other_branches_are_left_alone(change):
    model = specialised(yolo_head(change=UNLIKE[change]))
    assert op_types(merged(model)) == op_types(model)


def test_a_part_that_is_also_an_output_is_left_alone():
    model = specialised(yolo_head())
    model.graph.outputs.append(model.graph.node("stride").outputs[0])
    assert op_types(merged(model)) == op_types(model)


@pytest.mark.parametrize("abilities", [WEAK, STRONG], ids=["weak", "strong"])
@pytest.mark.parametrize(("precision", "least"), [("fp16", 55), ("int8", 35)])
def test_a_conversion_merges_them_and_pins_none(abilities, precision, least):
    model = specialised(yolo_head())
    converted, feeds = convert(model, calibrated(model, precision, abilities)), feeds_for(model)
    assert ("Concat" in op_types(converted.model), converted.typing.fp32_nodes) == (False, ())
    assert fidelity(model, converted, feeds) > least


@pytest.mark.parametrize(("gain", "is_merged"), [(2.0, True), (300.0, False)])
def test_with_no_calibration_they_merge_unless_a_square_may_overflow(gain, is_merged):
    def change(net, xy, wh, scores):
        return xy, wh, net.op("Mul", net.op("Pow", net.op("Mul", scores, gain), 2.0), 1e-3)

    converted = convert(specialised(yolo_head(change=change)), Recipe("fp16", WEAK))
    assert ("Concat" not in op_types(converted.model), not converted.typing.fp32_nodes) == (
        is_merged,
        is_merged,
    )


@pytest.mark.parametrize("op_type", ["Concat", "Pow"])
def test_a_plugin_with_the_name_of_a_standard_op_is_left_alone(op_type):
    net = Builder()
    x = net.input("x", [1, 4])
    net.op("Concat", net.op(op_type, x, domain="example"), x, axis=1, out="y")
    model = ir.from_proto(net.model(y=[1, 8]))
    next(iter(model.graph)).outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    next(iter(model.graph)).outputs[0].shape = ir.Shape([1, 4])
    assert op_type in [
        node.op_type for node in convert(model, Recipe("fp16", WEAK)).model.graph if node.domain
    ]


@pytest.mark.parametrize(
    "settings", [{"precision": "fp32"}, {"keep_fp32": KeepFp32(names="stride")}, {"dla": True}], ids=str
)
def test_they_stay_apart_in_fp32_and_on_a_dla(settings):
    model = specialised(yolo_head())
    assert "Concat" in op_types(convert(model, calibrated(model, abilities=WEAK, **settings)).model)
