import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from planforge.graph.analysis.numerics import count_normalisations
from planforge.graph.analysis.ordering import Rows, reorderable_outputs
from planforge.graph.io.files import load, signature_of, to_bytes
from planforge.graph.nodes import dimensions
from planforge.graph.passes.confirm import confirm_unchanged
from planforge.graph.passes.prepare import prepare, specialise
from planforge.graph.passes.shapes import fix_shapes
from planforge.graph.signature import require_buildable
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Abilities, Device, Fingerprint, ShapeRange
from tests.graph.helpers import assert_same_results, build_with_rtx, fixed, op_types, small_feed, tensors
from tests.support import models
from tests.support.models import FLOAT, INT64, Builder

TOKENS = [dict.fromkeys(("input_ids", "attention_mask"), ShapeRange((1, 2), (1, 8), (4, 512)))]


def prepared(proto):
    return prepare(ir.from_proto(proto))


def parsed(text):
    return ir.from_proto(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "my": 1]> {text}'))


def reshaping(target):
    net = Builder()
    net.op("Reshape", net.input("x", [1, 6, 4, 4]), target, out="y")
    return prepared(net.model(y=None))


@pytest.mark.parametrize(
    "make", [models.classifier, models.detector, models.extractor, models.matcher, models.token_classifier]
)
def test_each_workload_computes_the_same_and_the_argument_is_left_alone(make):
    model = ir.from_proto(make())
    before = to_bytes(model)
    assert_same_results(model, specialise(prepare(model), [], 13), small_feed(model))
    assert to_bytes(model) == before


def test_prepare_folds_constants_inlines_and_names_but_keeps_every_activation():
    model = parsed("""g (float[2, 3] x) => (float[6] y) {
        two = Constant <value_float = 2.0> ()  four = Mul(two, two)  same = Identity(x)
        scaled = Mul(same, four)  soft = my.Twice(scaled)  size = Size(soft)
        axes = Constant <value_ints = [0]> ()  flat = Unsqueeze(size, axes)  y = Reshape(soft, flat) }
        <domain: "my", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }""")
    result = prepare(model)
    assert list(tensors(result)) == ["same", "scaled", "soft", "size", "flat", "y"]
    assert len({node.name for node in result.graph if node.name}) == 6
    assert_same_results(model, result, small_feed(model))
    assert op_types(specialise(result, [], 17)) == ["Mul", "Add", "Reshape"]


def test_a_branch_that_the_shapes_decide_is_inlined():
    model = parsed("""g (float[n, 3] x) => (float[n, 3] y) <int64[1] one = {1}> {
        rows = Shape <end = 1> (x)  single = Equal(rows, one)
        y = If(single) <then_branch = a () => (float[n, 3] p) <float k = {3}> { p = Mul(x, k) },
                        else_branch = b () => (float[n, 3] q) { q = Neg(x) }> }""")
    assert_same_results(model, specialise(prepare(model), [], 13), small_feed(model))
    for rows, kept in (1, "Mul"), (2, "Neg"):
        result = specialise(prepare(model), fixed(x=(rows, 3)), 17)
        assert op_types(result) == [kept]
        assert_same_results(model, result, {"x": np.ones((rows, 3), np.float32)})


def test_a_loop_survives():
    model = parsed("""g (float[3] x) => (float[3] y) <int64 n = {4}, bool go = {1}, float k = {2}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] z) {
            d = Identity(c)  kk = Mul(k, k)  z = Mul(a, kk) }> }""")
    assert_same_results(model, specialise(prepare(model), [], 13), small_feed(model))


def test_quantized_weights_random_numbers_and_big_fills_are_not_folded():
    net = Builder()
    weights = net.op("DequantizeLinear", np.int8([1, 2]), 0.5)
    fill = net.op("ConstantOfShape", [1000, 1000, 2])
    net.op("Sum", net.input("x", [2]), weights, fill, net.op("RandomNormal", shape=[2]), out="y")
    assert len(specialise(prepared(net.model(y=None)), [], 17).graph) == 4


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu <beta = 1> (x)", "Unrecognized attribute: beta"),
        ("y = Add(x, other)", r"Add node .* \[2, 3\], \[4\]"),
        ("y = Add(x, ints)", "inconsistent type"),
    ],
)
def test_an_invalid_graph_is_refused_at_its_node(body, message):
    with pytest.raises(InputError, match=message):
        prepare(parsed(f"g (float[2, 3] x, float[4] other, int64[3] ints) => (float[2, 3] y) {{ {body} }}"))


def test_stale_annotations_are_not_believed():
    proto = onnx.shape_inference.infer_shapes(models.classifier())
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    result = specialise(prepared(proto), fixed(images=(5, 3, 32, 32)), 17)
    assert {value.shape[0] for value in tensors(result).values()} == {5}


def test_profiles_fix_only_the_dimensions_on_which_they_agree():
    model = prepared(models.classifier("batch", "size"))
    profiles = [*fixed(images=(2, 3, 32, 16)), *fixed(images=(2, 3, 32, 64))]
    assert dimensions(specialise(model, profiles, 17).graph.inputs[0]) == [2, 3, 32, "size"]
    apart = [{"images": ShapeRange((1, 3, 8, 8), (1, 3, 8, 8), (1, 3, 16, 32))}]
    assert len(set(dimensions(specialise(model, apart, 17).graph.inputs[0])[2:])) == 2


def test_a_static_size_is_overridden_where_the_graph_allows_it():
    model = prepared(models.detector(size=64))
    result = specialise(model, fixed(images=(2, 3, 96, 96)), 17)
    assert dimensions(result.graph.outputs[0]) == [2, 8, 576]
    assert confirm_unchanged(model, result, [small_feed(result)])
    assert dimensions(fix_shapes(reshaping([-1, 96]), fixed(x=(3, 6, 4, 4))).graph.outputs[0]) == [3, 96]
    assert dimensions(fix_shapes(reshaping([1, 6, -1]), fixed(x=(1, 6, 8, 8))).graph.outputs[0]) == [1, 6, 64]


@pytest.mark.parametrize(
    ("target", "greatest"),
    [
        ([1, 6, 16], (1, 6, 8, 8)),
        ([1, -1, 4, 4], (1, 6, 8, 8)),
        ([-1, 96], (1, 6, 8, 8)),
        ([1, 6, -1], (2, 6, 4, 4)),
        ([1, -1], (2, 6, 4, 4)),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_baked_in_size_is_named_even_where_the_reshape_would_run(target, greatest, dynamic):
    least = (1, 6, 4, 4) if dynamic else greatest
    with pytest.raises(InputError, match=r"Reshape node .* baked in. It was exported for x \[1, 6, 4, 4\]"):
        specialise(reshaping(target), [{"x": ShapeRange(least, least, greatest)}], 17)


def test_a_range_beyond_the_position_table_and_a_wrong_rank_are_refused():
    too_long = [dict.fromkeys(TOKENS[0], ShapeRange((1, 2), (1, 8), (1, 600)))]
    with pytest.raises(InputError, match=r"cannot take input_ids \[1, 600\]"):
        specialise(prepared(models.token_classifier()), too_long, 17)
    with pytest.raises(InputError, match="Give it 4 dimensions"):
        specialise(prepared(models.classifier()), fixed(images=(3, 32, 32)), 17)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_only_specialise_fuses_and_the_last_name_survives(op_type):
    net = Builder()
    x = net.op(op_type, net.input("x", [1, 4, 5, 5]), net.weights(4, 4, 3, 3), out="conv")
    statistics = [*(net.weights(4) for _ in range(3)), net.weights(4) ** 2 + 0.1]
    x = net.op("Mul", net.weights(4, 1, 1), net.op("BatchNormalization", x, *statistics, out="normalised"))
    net.op("Add", net.op("Add", x, 1.0, out="shifted"), net.weights(3 if op_type == "Conv" else 7), out="y")
    model = prepared(net.model(y=None))
    assert {"conv", "normalised"} < set(tensors(fix_shapes(model, [])))
    result = specialise(model, [], 17)
    assert list(tensors(result)) == ["shifted", "y"]
    assert list(result.graph[0].attributes["kernel_shape"].value) == [3, 3]
    assert_same_results(model, result, small_feed(model))


@pytest.mark.parametrize("domain", ["example", ""])
def test_custom_ops_survive_with_types(domain):
    model = prepared(models.stereo(domain=domain, plugin_version="2"))
    result = specialise(model, [], 13)
    assert signature_of(result).custom_ops == signature_of(model).custom_ops != ()
    assert {value.dtype for value in tensors(result).values()} == {ir.DataType.FLOAT}
    assert not confirm_unchanged(model, result, [small_feed(model)])


def test_a_custom_ops_outputs_take_the_types_that_their_readers_need():
    net = Builder()
    x = net.input("x", [8])
    net.op("Pick", x, domain="example", out=["places", "offsets"])
    net.op("Gather", x, "places", out="y")
    net.op("Add", "offsets", [1], out="z")
    found = tensors(prepared(net.model(y=None, z=(None, INT64))))
    assert (found["places"].dtype, found["offsets"].dtype) == (ir.DataType.INT32, ir.DataType.INT64)


def test_an_nms_plugins_outputs_are_typed_and_reorder_together():
    net, names = Builder(), ["count", "boxes", "scores", "classes"]
    net.op("EfficientNMS_TRT", net.input("b", [1, 9, 4]), net.input("s", [1, 9, 2]), out=names)
    proto = net.model()
    proto.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    model = prepared(proto)
    assert [spec.dtype for spec in signature_of(model).outputs] == ["int32", "float32", "float32", "int32"]
    assert list(reorderable_outputs(model).values()) == [
        Rows("count", axis, True) for axis in (None, 1, 1, 1)
    ]


def test_only_outputs_that_keep_the_picked_rows_reorder():
    net = Builder()
    x = net.op("Relu", net.input("x", ["batch", 20]), out="plain")
    net.op("TopK", x, [5], out=["best", "places"])
    net.op("ReduceMean", "best", axes=[1], out="mean")
    model = prepared(net.model(plain=None, best=None, places=(None, INT64), mean=(None, FLOAT)))
    assert reorderable_outputs(model) == dict.fromkeys(("best", "places"), Rows("best", 1, batched=True))


def test_what_the_target_lacks_is_written_out_and_still_counted(tmp_path):
    model = prepared(models.token_classifier())
    result = specialise(model, TOKENS, 17, set(op_types(model)) - {"LayerNormalization"})
    assert "LayerNormalization" in op_types(specialise(model, TOKENS, 17))
    assert "LayerNormalization" not in op_types(result)
    assert count_normalisations(model) == count_normalisations(result) == 2
    assert count_normalisations(prepared(models.classifier())) == 0
    assert_same_results(model, result, small_feed(model))
    assert build_with_rtx(result, TOKENS, tmp_path)


@pytest.mark.parametrize("make", [models.classifier, models.extractor])
def test_a_change_is_noticed(make):
    before, after = prepared(make(seed=0)), prepared(make(seed=1))
    with pytest.raises(PlanforgeError, match="changed its output"):
        confirm_unchanged(before, after, [small_feed(before)])


def test_ops_that_the_target_lacks_are_named_with_a_remedy():
    net = Builder()
    x = net.op(
        "Gelu", net.op("BiasGelu", net.input("x", [4]), [1.0], domain="com.microsoft"), domain="com.microsoft"
    )
    x = net.op("Add", net.op("Mish", x), net.op("Det", np.eye(2, dtype=np.float32)))
    net.op("NonZero", net.op("Volume", net.op("Stock", x), domain="example"), out="y")
    signature = signature_of(ir.from_proto(net.model(y=(None, INT64))))
    abilities = Abilities(False, True, (), 17, operators=("Add", "Gelu"), plugin_creators=("Stock",))
    device = Device(Fingerprint("rtx", "1.7"), abilities, "3.11")
    with pytest.raises(InputError) as refusal:
        require_buildable(signature, device, has_plugins=False)
    standard, contrib, custom = str(refusal.value).splitlines()
    assert "TensorRT-RTX 1.7 cannot build NonZero (1x). Keep a fixed number" in standard
    assert "build com.microsoft.BiasGelu (1x), which only ONNX Runtime has" in contrib
    assert "custom op Volume. Name its library" in custom


def test_a_real_detector_keeps_its_tensors_and_builds(samples, tmp_path):
    model = load(samples / "FastestDet.onnx")
    ready = prepare(model)
    assert set(tensors(ready)) == set(tensors(model))
    result = specialise(ready, [], 17)
    assert confirm_unchanged(model, result, [small_feed(model)])
    assert build_with_rtx(result, [], tmp_path)
