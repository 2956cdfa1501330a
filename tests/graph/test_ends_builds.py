"""Graphs with folded ends through real TensorRT: built anywhere, and run where there is a GPU."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from planforge.calibration.cache import ENTROPY, CalibrationCache
from planforge.graph.ends.pixels import with_pixels
from planforge.graph.ends.spec import BoxOutput, Ends, PixelInput
from planforge.graph.io.files import save
from planforge.graph.passes.prepare import prepare, specialise
from planforge.graph.session import Session
from planforge.precision.convert import convert
from planforge.precision.simulate import simulation
from planforge.runtime.decoding.heads import HEADS
from planforge.runtime.decoding.readers import HeadReader
from planforge.runtime.messages import Network, TensorSpec, Typing
from planforge.runtime.tensorrt.header import version_number
from planforge.steps.run.ends import Decoding, with_ends
from planforge.tasks.detect.reader import as_detections
from tests.precision.helpers import calibrated
from tests.precision.test_gpu import gpu  # noqa: F401
from tests.runtime.requests import ranged
from tests.runtime.test_rtx import rtx  # noqa: F401
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.heads import SIZE, expected_rows, folded_head, head_feed, head_profile
from tests.support.models import Builder

PIXELS = {
    "scaled": PixelInput("images", True, True, (1 / 255,) * 3, (0, -0.25, -0.5)),
    "as they are": PixelInput("images", True, False, (1,) * 3, (0,) * 3),
}
CONVERSIONS = [
    ("fp16", "qdq", "scaled"),
    ("int8", "qdq", "scaled"),
    ("int8", "qdq", "as they are"),
    ("int8", "cache", "scaled"),
]


def built_head(bench, head):
    """With a dynamic batch, and without the picture, which nothing reads."""
    typing = Typing(False, ("fp16",)) if bench.device.abilities.weak_typing else Typing(True)
    converted, decoding = folded_head(head, typing=typing)
    converted.model.graph.inputs.pop(0)
    profile = {name: sizes for name, sizes in head_profile(head).items() if name != "images"}
    return bench.build(Network(save(converted.model, bench.path()), (profile,)), converted.typing), decoding


def one_layer_detector(gain):
    """Its 32 anchors have YOLOv8's layout, with 12 classes."""
    net = Builder()
    x = net.conv(
        net.input("images", ["batch", 3, *SIZE]), 3, 16, stride=8, scale=1 / (255 * gain), name="conv"
    )
    net.op("Reshape", net.op("Sigmoid", x), [0, 16, 32], out="y")
    return prepare(ir.from_proto(net.model(y=["batch", 16, 32])))


def built_detector(bench, precision, quantization, pixels):
    """The engine, a feed for it, and the best boxes of the FP32 model."""
    abilities, own = bench.device.abilities, PIXELS[pixels]
    if precision not in abilities.precisions or (quantization == "cache" and not abilities.weak_typing):
        pytest.skip(f"this target has no {precision} by {quantization}")
    profiles = (ranged(1, 2, 4, images=[3, *SIZE]),)
    model = specialise(one_layer_detector(own.gain[0]), profiles, abilities.max_opset)
    values = np.random.default_rng(0).integers(0, 256, (3, 3, *SIZE)) * own.gain[0]
    feed = {"images": (values + np.reshape(own.shift, (3, 1, 1))).astype(np.float32)}
    ends = Ends((own,), BoxOutput("images", SIZE, None, "yolov8", None, 20))
    decoding = Decoding.of(model, ends.boxes, profiles[0])
    shapes = {"images": profiles[0]["images"].opt}
    recipe = calibrated(model, precision, abilities, [feed], quantization=quantization)
    converted, cache = with_ends(convert(model, replace(recipe, shapes=shapes)), ends, decoding), None
    if converted.ranges:
        version, cache = version_number(bench.device.fingerprint.tensorrt), bench.path(".cache")
        cache.write_bytes(CalibrationCache(version, ENTROPY, converted.ranges).to_bytes())
    network = Network(save(converted.model, bench.path()), ends.profiles(profiles))
    best = as_detections(HeadReader(decoding.fit, None), feed, Session(model).run(feed), SIZE, 60)
    return bench.build(network, converted.typing, cache), with_pixels(feed, ends.pixels), best["detections"]


def assert_within_fp16(found, best):
    """Rounding may reorder scores that are close, so each row is looked for among more of the best."""
    np.testing.assert_allclose(found[..., 4], best[:, : found.shape[1], 4], atol=2e-3)
    sizes = abs(best[..., :4]).max(axis=-1, keepdims=True)
    scales = np.concatenate([sizes.repeat(4, axis=-1), best[..., 4:]], axis=-1).clip(min=1)
    errors = abs(found[:, :, None] - best[:, None]) / scales[:, None]
    assert errors.max(axis=-1).min(axis=-1).max() < 3e-3


@pytest.mark.parametrize("head", HEADS)
def test_each_head_builds(rtx, head):  # noqa: F811
    (output,) = built_head(rtx, head)[0].outputs
    assert (output.name, output.dtype, output.shape[1:]) == ("detections", "float32", (20, 6))


@pytest.mark.parametrize(("precision", "quantization", "pixels"), CONVERSIONS[:3])
def test_both_ends_build_in_each_precision(rtx, precision, quantization, pixels):  # noqa: F811
    built, _, _ = built_detector(rtx, precision, quantization, pixels)
    assert built.inputs == (TensorSpec("images", "uint8", ("batch", *SIZE, 3)),)


@pytest.mark.parametrize("head", HEADS)
def test_each_head_decodes_on_a_gpu_that_may_use_fp16(gpu, head):  # noqa: F811
    (built, decoding), feeds = built_head(gpu, head), [head_feed(head, batch) for batch in (1, 3)]
    given = [{name: array for name, array in feed.items() if name != "images"} for feed in feeds]
    for feed, found in zip(feeds, gpu.infer(built, given), strict=True):
        if gpu.device.abilities.weak_typing and any(layer.kind == "Myelin" for layer in built.layers):
            assert_within_fp16(found["detections"], expected_rows(decoding, feed, 40))
        else:
            expected = expected_rows(decoding, feed, 20)
            np.testing.assert_allclose(found["detections"], expected, 2e-5, 1e-3, err_msg=str(built.layers))


@pytest.mark.parametrize("head", HEADS)
def test_each_head_bears_fp16(head):
    """Myelin ignores the pins."""
    (converted, decoding), feed = folded_head(head), head_feed(head, 3)
    found = Session(simulation(converted.model, Typing(False, ("fp16",))), optimise=False).run(feed)
    assert_within_fp16(found["detections"], expected_rows(decoding, feed, 40))


@pytest.mark.parametrize(("precision", "quantization", "pixels"), CONVERSIONS)
def test_pixels_give_the_models_boxes_on_a_gpu(gpu, precision, quantization, pixels):  # noqa: F811
    built, feed, best = built_detector(gpu, precision, quantization, pixels)
    (found,) = (outputs["detections"] for outputs in gpu.infer(built, [feed]))
    tolerance = 0.005 if precision == "fp16" else 0.04
    np.testing.assert_allclose(found[..., 4], best[:, :20, 4], atol=tolerance)
    assert abs(found[:, :, None] - best[:, None]).max(axis=-1).min(axis=-1).max() < tolerance, built.layers
