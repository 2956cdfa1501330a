"""Q/DQ placement that TensorRT keeps fused, and a search that does not break it up."""

import pytest

from planforge.accuracy.settings import AccuracySettings
from planforge.precision.convert import SourceModel, convert
from planforge.precision.formats import KeepFp16
from planforge.precision.search.fit import fit
from planforge.precision.search.fusions import Fusions
from planforge.precision.search.ranking import NodeGroup, fewest_to_lift, in_stretches, nodes_of
from planforge.precision.search.trials import Trials
from planforge.runtime.errors import InputError
from tests.precision.helpers import WEAK, calibrated, feeds_for, scale_of, specialised, yolo_block
from tests.support.models import Builder

LAYERS = ("stem", "left", "right", "inner", "merge", "last")


@pytest.fixture(scope="module")
def block():
    return specialised(yolo_block())


def quantized_inputs(converted, name, count):
    return [scale_of(converted, name, index) is not None for index in range(count)]


def test_a_sum_after_an_activation_reads_both_sides_quantized(block):
    fused, plain = (convert(block, calibrated(block, placement=each)) for each in ("fused", "inputs"))
    assert quantized_inputs(fused, "sum", 2) == [True, True]
    assert quantized_inputs(plain, "sum", 2) == [True, False]


def test_nothing_comes_between_a_convolution_and_its_silu(block):
    converted = convert(block, calibrated(block))
    convolutions = [node for node in converted.model.graph if node.op_type == "Conv"][:-1]
    assert {user.op_type for node in convolutions for user in node.successors()} == {"Sigmoid", "Mul"}


def test_a_sum_that_feeds_a_lifted_layer_is_not_quantized_for_it(block):
    converted = convert(block, calibrated(block, keep_fp16=KeepFp16(names="merge")))
    assert quantized_inputs(converted, "sum", 2) == [True, False]
    assert [(lift.node, lift.to, lift.why) for lift in converted.summary.lifted] == [
        ("merge", "fp16", "keep_fp16 names merge")
    ]


def test_a_layer_that_keep_fp16_cannot_find_is_refused(block):
    with pytest.raises(InputError, match="keep_fp16: no node is named 'merg'; the nearest names are 'merge'"):
        convert(block, calibrated(block, keep_fp16=KeepFp16(names="merg")))


def test_layers_that_read_one_tensor_are_one_group(block):
    groups = Fusions(block.graph, LAYERS).groups
    assert groups == [("stem",), ("left", "right"), ("inner",), ("merge",), ("last",)]


@pytest.mark.parametrize(
    ("lifted", "more", "kernels"),
    [
        ((), ("stem",), 0),  # the input's Q kernel moves behind it
        ((), ("merge",), 5),  # three layers write floats for it, and two tensors need a Q kernel
        ((), ("last",), 1),
        (("last",), ("merge",), 4),  # its SiLU runs alone either way
        (("stem", "inner", "merge", "last"), ("left", "right"), 0),  # the stem's SiLU for its Q kernel
    ],
)
def test_lifting_costs_a_kernel_at_each_boundary_that_it_opens(block, lifted, more, kernels):
    assert Fusions(block.graph, LAYERS).added_boundaries(set(lifted), more) == kernels


def test_a_relu_stays_fused_in_floats_so_closing_a_gap_saves_kernels():
    net = Builder()
    x, names = net.input("x", [1, 32, 8, 8]), ("first", "gap", "last")
    for name in names:
        x = net.op("Relu", net.conv(x, 32, 32, name=name), out=f"{name}_out")
    fusions = Fusions(specialised(net.model(last_out=[1, 32, 8, 8])).graph, names)
    assert fusions.added_boundaries({"first", "last"}, ("gap",)) == -2


def test_a_head_is_lifted_apart_from_the_layer_beside_it_and_a_stem_costs_no_compute():
    net = Builder()
    x = net.conv(net.input("x", [1, 3, 8, 8]), 3, 32, name="stem")
    net.conv(x, 32, 32, stride=2, name="down", out="y")
    net.conv(x, 32, 8, kernel=1, name="head", out="z")
    fusions = Fusions(specialised(net.model(y=[1, 32, 4, 4], z=[1, 8, 8, 8])).graph, ("stem", "down", "head"))
    assert fusions.groups == [("stem",), ("down",), ("head",)]
    assert fusions.gains({"stem": 0.2, "down": 0.7, "head": 0.1}) == {"down": 0.7, "head": 0.1}
    assert fusions.gains({"stem": 0.6, "down": 0.3, "head": 0.1})["stem"] == 0.6


def chain_cost(lifted, group):
    """A row of layers named by number, where each boundary costs 1."""

    def boundaries(names):
        return sum((str(at) in names) != (str(at + 1) in names) for at in range(-1, 10))

    return 0.1 * len(group.nodes) + boundaries({*lifted, *group.nodes}) - boundaries(lifted)


def test_neighbours_are_lifted_together_rather_than_scattered():
    errors = [0, 0, 1, 0, 1, 0, 0, 0, 0, 0]
    parts = [NodeGroup((str(at),), error, 0.1) for at, error in enumerate(errors)]
    ranked = in_stretches(parts, chain_cost)
    assert ranked[0].nodes == ("2", "3", "4")
    assert sorted(nodes_of(ranked)) == sorted(nodes_of(parts))


def test_a_cheaper_stretch_replaces_the_last_when_little_is_missing():
    parts = [NodeGroup(("worst",), 3, 0.1), NodeGroup(("large",), 2, 0.6), NodeGroup(("small",), 0.2, 0.1)]
    chosen = fewest_to_lift(parts, lambda lifted: sum(each.error for each in lifted) > 3.1, 4, parts=parts)
    assert nodes_of(chosen) == ("worst", "small")


def test_the_search_lifts_both_readers_of_a_tensor_that_one_cannot_bear():
    net = Builder()
    x = net.op("Add", net.op("Tanh", net.conv(net.input("x", [1, 32, 8, 8]), 32, 16, name="first")), 60.0)
    weights = net.weights(16, 16, 1, 1, scale=0.25)
    fragile = net.op("Conv", x, weights - weights.mean(axis=1, keepdims=True), name="fragile")
    net.op("Add", fragile, net.conv(x, 16, 16, kernel=1, scale=1e-4, name="sturdy"), out="y")
    model = specialised(net.model(y=[1, 16, 8, 8]))
    fitted = fit(model, calibrated(model), AccuracySettings(min_snr_db=25), feeds_for(model))
    assert {lift.node for lift in fitted.summary.lifted} == {"fragile", "sturdy"}


@pytest.mark.parametrize("quantization", ["qdq", "cache"])
def test_the_quick_trial_agrees_with_the_whole_simulation(block, quantization):
    source = SourceModel.of(block, calibrated(block, abilities=WEAK, quantization=quantization))
    trials = Trials(source, AccuracySettings(min_snr_db=20), feeds_for(block))
    whole, quick = (trials.judge(source, floats=floats).margin for floats in (True, False))
    assert quick == pytest.approx(whole, abs=0.5)
    assert whole < 30


def test_a_chain_of_pools_is_quantized_once_at_the_scale_of_its_concat():
    net = Builder()
    parts = [net.conv(net.input("x", [1, 16, 8, 8]), 16, 16)]
    for name in ("pool", "again"):
        parts.append(net.op("MaxPool", parts[-1], kernel_shape=[3, 3], pads=[1] * 4, name=name))
    net.conv(net.op("Concat", *parts, axis=1), 48, 16, name="merge", out="y")
    model = specialised(net.model(y=[1, 16, 8, 8]))
    fused, plain = (convert(model, calibrated(model, placement=each)) for each in ("fused", "inputs"))
    assert scale_of(fused, "pool") == scale_of(fused, "merge")
    assert (scale_of(fused, "again"), scale_of(plain, "pool")) == (None, None)
