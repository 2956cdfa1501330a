"""ShuffleNet's channel shuffles, which become convolutions."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from planforge.graph.edit import Editor
from planforge.graph.nodes import constant
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.shuffles import fold_shuffles
from planforge.precision.convert import convert
from planforge.precision.formats import KeepFp32
from planforge.precision.recipe import Recipe
from tests.graph.helpers import assert_same_results, op_types
from tests.precision.blocks import by_gathers, by_split, shuffle_unit
from tests.precision.helpers import STRONG, WEAK, calibrated, feeds_for, fidelity, rewritten, specialised

folded = partial(rewritten, fold_shuffles)


@pytest.mark.parametrize("shuffle", [by_gathers, by_split])
@pytest.mark.parametrize("batch", [1, 3])
def test_only_the_half_that_passes_through_takes_a_kernel(shuffle, batch):
    model = specialised(shuffle_unit(shuffle, batch))
    assert op_types(folded(model)) == ["Conv", "Relu", "Conv", "Conv", "Relu", "Concat", "Conv"]
    assert_same_results(model, folded(model), feeds_for(model)[0])


def test_a_wider_kernel_keeps_its_weights():
    model = specialised(shuffle_unit(kernel=3))
    assert op_types(folded(model)) == ["Conv", "Relu", "Conv", "Conv", "Conv", "Relu", "Concat", "Conv"]
    assert_same_results(model, folded(model), feeds_for(model)[0])


def test_a_pruned_layer_keeps_its_weights():
    model = specialised(shuffle_unit())
    pruned = constant(model.graph.node("branch").inputs[1]) * np.float32([1, 1, 0, 0] * 4)[:, None, None]
    Editor(model).replace_constant(model.graph.node("branch"), 1, pruned)
    np.testing.assert_array_equal(constant(folded(model).graph.node("branch").inputs[1]), pruned)
    assert "Transpose" not in op_types(folded(model))


def halves_of(perm):
    return lambda net, x, *_: net.op("Split", net.op("Transpose", x, perm=perm), axis=1, out=["a", "b"])


def across_the_batch(net, x, batch, channels):
    swapped = net.op("Reshape", net.op("Transpose", x, perm=[1, 0, 2, 3]), [batch, channels, 8, 8])
    return net.op("Split", swapped, axis=1, out=["a", "b"])


def there_and_back(net, x, *_):
    return halves_of([0, 3, 1, 2])(net, net.op("Transpose", x, perm=[0, 2, 3, 1]))


UNLIKE = {
    "rows become columns": {"shuffle": halves_of([0, 1, 3, 2])},
    "pictures are mixed": {"shuffle": across_the_batch},
    "a plain split": {"shuffle": lambda net, x, *_: net.op("Split", x, axis=1, out=["a", "b"])},
    "there and back": {"shuffle": there_and_back},
    "too many channels": {"channels": 272},
}


@pytest.mark.parametrize("case", UNLIKE)
def test_other_rearrangements_are_left_alone(case):
    model = specialised(shuffle_unit(**UNLIKE[case]))
    assert op_types(folded(model)) == op_types(model)


def test_a_dynamic_batch_is_left_alone():
    model = prepare(ir.from_proto(shuffle_unit(by_split, "batch")))
    assert op_types(folded(model)) == op_types(model)


def test_a_shuffle_that_is_also_an_output_is_left_alone():
    model = specialised(shuffle_unit())
    model.graph.outputs.append(model.graph.node("shuffle").outputs[0])
    assert op_types(folded(model)) == op_types(model)


@pytest.mark.parametrize("abilities", [WEAK, STRONG], ids=["weak", "strong"])
def test_fp16_folds_them_and_pins_none(abilities):
    model = specialised(shuffle_unit())
    converted = convert(model, Recipe("fp16", abilities))
    assert ("Transpose" in op_types(converted.model), converted.typing.fp32_nodes) == (False, ())
    assert fidelity(model, converted) > 55


@pytest.mark.parametrize("shuffle", [by_gathers, by_split])
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp32"},
        {"precision": "fp16", "keep_fp32": KeepFp32(names="shuffle")},
        {"precision": "fp16", "dla": True},
        {"placement": "fused"},
        {"placement": "inputs"},
        {"quantization": "cache"},
    ],
    ids=str,
)
def test_they_stay_in_fp32_in_int8_and_on_a_dla(shuffle, settings):
    model = specialised(shuffle_unit(shuffle))
    converted = convert(model, calibrated(model, abilities=WEAK, **settings)).model
    assert "Transpose" in op_types(converted)


@pytest.mark.parametrize("shuffle", [by_gathers, by_split])
def test_they_stay_between_a_models_own_qdq_nodes(shuffle):
    model = specialised(shuffle_unit(shuffle))
    quantized = convert(model, calibrated(model, abilities=WEAK, placement="inputs")).model
    assert op_types(convert(quantized, Recipe("int8", WEAK)).model) == op_types(quantized)
