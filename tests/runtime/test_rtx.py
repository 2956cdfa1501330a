"""Real builds with TensorRT-RTX, which needs no GPU for them."""

import numpy as np
import pytest

from planforge.runtime.cuda.driver import NoGpuError
from planforge.runtime.errors import InputError
from planforge.runtime.messages import (
    Benchmark,
    CustomOp,
    Fingerprint,
    Graph,
    Network,
    Plan,
    TensorSpec,
    Typing,
)
from planforge.runtime.tensorrt import compat, toolkit
from planforge.runtime.tensorrt.compat import STANDARD_OPERATORS
from planforge.runtime.tensorrt.header import read_header
from tests.runtime.requests import AFFINE_PROFILES, Bench, affine, convolution, positives, ranged
from tests.support import models

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def rtx(tmp_path, monkeypatch):
    """As on a machine with no GPU, whether or not this one has."""

    def no_gpu(index):
        raise NoGpuError("there is none")

    monkeypatch.setattr(toolkit, "open_gpu", no_gpu)
    return Bench(tmp_path, runtime="rtx")


def test_it_describes_itself_without_a_gpu(rtx):
    device, abilities = rtx.device, rtx.device.abilities
    assert device.fingerprint == Fingerprint("rtx", tensorrt_rtx.__version__)
    assert device.no_gpu_reason == "there is none"
    assert (abilities.weak_typing, abilities.strong_typing) == (False, True)
    assert {"Conv", "LayerNormalization"} <= set(abilities.operators) < set(STANDARD_OPERATORS)
    assert not {"NonZero", "NonMaxSuppression", "Det"} & set(abilities.operators)
    assert compat.tensorrt_available()


def test_a_dynamic_network_is_built_with_two_profiles(rtx):
    built = rtx.build(
        rtx.network(affine(), AFFINE_PROFILES), workspace=1 << 28, tf32=False, optimization_level=2
    )
    assert built.inputs == (TensorSpec("x", "float32", ("batch", 4)), TensorSpec("ids", "int64", ("batch",)))
    assert [spec.name for spec in built.outputs] == ["y", "total"]
    assert (built.layers, built.timing_cache, built.warnings) == ((), None, ())
    assert (read_header(built.engine).runtime, read_header(built.engine).version) == (
        "rtx",
        tensorrt_rtx.__version__,
    )
    assert any(level == "info" and "Engine generation" in line for level, line in rtx.reporter.lines)
    assert rtx.reporter.steps[-1] == ("Building", 1, 1)


def test_external_weights_are_found_from_another_folder(rtx):
    models.write_model(convolution(), path := rtx.folder / "far away" / "model.onnx", external=True)
    assert rtx.build(Network(Graph(path), ())).engine.stat().st_size > 16 * 16 * 9 * 4


def test_a_real_detector_builds(rtx, samples):
    built = rtx.build(Network(Graph(samples / "FastestDet.onnx"), ()))
    assert built.outputs[0].shape == (1, 85, 22, 22)


def test_fp8_is_built_for_the_gpus_that_have_it(rtx):
    net = models.Builder(opset=19)
    zero = models.helper.make_tensor("zero", models.TensorProto.FLOAT8E4M3FN, [], [0])
    net.initializers.append(zero)

    def rounded(value):
        return net.op("DequantizeLinear", net.op("QuantizeLinear", value, 0.1, "zero"), 0.1, "zero")

    net.op("MatMul", rounded(net.input("x", [16, 32])), rounded(net.weights(32, 32)), out="y")
    built = rtx.build(rtx.network(net.model(y=[16, 32])))
    assert built.warnings[0].startswith("FP8 limits this engine to compute capability 8.9")


def test_it_builds_for_named_gpus_and_warns_of_idle_settings(rtx):
    built = rtx.build(rtx.network(convolution()), compute_capabilities=("7.5", "8.9"), timing_iterations=8)
    assert [warning.split("`")[1] for warning in built.warnings] == ["timing_iterations: 8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute_capabilities": ("8.7",)}, r"8\.7\. Choose from .*8\.6"),
        ({"version_compatible": True}, "no `version_compatible`"),
        ({"hardware_compatibility": "ampere_plus"}, "no `hardware_compatibility`"),
        ({"dla_core": 0}, "0 DLA cores"),
        ({"optimization_level": -4}, "refuses `optimization_level: -4`"),
        ({"profiling_verbosity": "loud"}, "no `profiling_verbosity: loud`"),
        ({"typing": Typing(False, ("fp16",))}, "weak typing"),
    ],
)
def test_settings_that_it_lacks_are_refused(rtx, options, message):
    with pytest.raises(InputError, match=message):
        rtx.build(rtx.network(convolution()), **options)


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ((), r"'images' has the shape \[batch, 16, 8, 8\] and no range"),
        ((ranged(4, 2, 8, images=[16, 8, 8]),), "order min, opt, max"),
        ((ranged(1, 2, 8, images=[3, 8, 8]),), "Keep the fixed sizes"),
        ((ranged(1, 2, 8, image=[16, 8, 8]),), "names image, but the model's inputs are images"),
    ],
)
def test_a_profile_that_does_not_fit_is_refused(rtx, profiles, message):
    with pytest.raises(InputError, match=message):
        rtx.build(rtx.network(convolution("batch"), profiles))


def shape_input():
    net = models.Builder()
    net.op("Expand", net.input("x", [1]), net.input("size", [1], models.INT64), out="y")
    return net.model(y=["n"])


def suppression():
    net = models.Builder()
    boxes, scores = net.input("boxes", [1, 9, 4]), net.input("scores", [1, 1, 9])
    net.op("NonMaxSuppression", boxes, scores, [5], name="nms", out="y")
    return net.model(y=(["n", 3], models.INT64))


def determinant():
    net = models.Builder()
    net.op("Det", net.input("x", [2, 2]), name="det", out="y")
    return net.model(y=[])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (positives, r"node 'hits' \(NonZero\): it has no outputs"),
        (suppression, r"node 'nms' \(NonMaxSuppression\): it has no outputs"),
        (determinant, r"node 'det' \(Det\)"),
        (shape_input, "input 'size'"),
    ],
)
def test_what_it_cannot_build_is_named_before_the_build(rtx, model, message):
    with pytest.raises(InputError, match=message):
        rtx.build(rtx.network(model()))
    assert not rtx.reporter.steps


def test_a_custom_op_with_no_plugin_is_named_with_the_remedy(rtx):
    with pytest.raises(InputError, match=r"(?s)CostVolume \(version 1.*`plugins`"):
        rtx.build(rtx.network(models.stereo(), custom_ops=(CustomOp("CostVolume"),)))


def test_a_truncated_model_is_refused(rtx):
    network = rtx.network(convolution())
    network.graph.onnx.write_bytes(network.graph.onnx.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot parse the model"):
        rtx.build(network)


def test_running_and_timing_say_that_they_need_a_gpu(rtx):
    built = rtx.build(rtx.network(convolution()))
    with pytest.raises(NoGpuError, match="a GPU to run an engine, but there is none"):
        rtx.infer(built, [{"images": np.zeros((1, 16, 8, 8), np.float32)}])
    with pytest.raises(NoGpuError, match="a GPU to time an engine"):
        rtx.ask(Benchmark(Plan(built.engine)))
