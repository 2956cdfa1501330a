"""What is simulated against what a GPU computes, on a network small enough to build quickly."""

from dataclasses import replace

import numpy as np
import pytest

from planforge.calibration.cache import ENTROPY, CalibrationCache
from planforge.graph.io.files import save
from planforge.precision.convert import convert
from planforge.precision.summary import UNKNOWN, engine_shares
from planforge.project.schema import Target
from planforge.runtime.messages import Network
from planforge.runtime.tensorrt.header import version_number
from planforge.targets.worker import Worker
from tests.precision.blocks import by_gathers, by_split, c3_block, shuffle_unit, yolo_head
from tests.precision.helpers import (
    calibrated,
    feeds_for,
    layer_norm,
    outputs_of,
    profile_of,
    simulated,
    snr_db,
    specialised,
)
from tests.runtime.requests import Bench
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.models import Builder


@pytest.fixture
def gpu(gpu_target, tmp_path):  # noqa: F811
    target = Target(**gpu_target.section)
    options = replace(target.builder_options(), profiling_verbosity="detailed")
    return Bench(tmp_path, call=Worker(gpu_target.name, target).call, options=options)


def residual():
    net = Builder()
    x = net.input("x", [1, 64, 32, 32])
    inner = net.op("Relu", net.conv(x, 64, 64, name="first"))
    net.op("Relu", net.op("Add", net.conv(inner, 64, 64, name="second"), x), out="y")
    return net.model(y=[1, 64, 32, 32])


def run(gpu, model, converted, feeds):
    cache = None
    if converted.ranges:
        version = version_number(gpu.device.fingerprint.tensorrt)
        cache = gpu.path(".cache")
        cache.write_bytes(CalibrationCache(version, ENTROPY, converted.ranges).to_bytes())
    built = gpu.build(
        Network(save(converted.model, gpu.path()), (profile_of(model),)), converted.typing, cache
    )
    return built, np.stack([outputs["y"] for outputs in gpu.infer(built, feeds)])


@pytest.mark.parametrize(("precision", "quantization"), [("fp16", "qdq"), ("int8", "qdq"), ("int8", "cache")])
def test_the_engine_is_as_exact_as_its_simulation(gpu, precision, quantization):
    abilities = gpu.device.abilities
    if precision not in abilities.precisions or (quantization == "cache" and not abilities.weak_typing):
        pytest.skip(f"this target has no {precision} by {quantization}")
    model = specialised(residual())
    feeds = feeds_for(model, 4)
    converted = convert(model, calibrated(model, precision, abilities, feeds, quantization=quantization))
    built, outputs = run(gpu, model, converted, feeds)
    reference = outputs_of(model, feeds)
    measured, expected = snr_db(reference, outputs), snr_db(reference, simulated(converted, feeds))
    shares = engine_shares(converted.summary, built.layers)
    print(f"measured {measured:.1f} dB, simulated {expected:.1f} dB, {shares}", *built.layers, sep="\n")
    if (precision, quantization) == ("int8", "qdq"):
        assert measured == pytest.approx(expected, abs=1)
        assert shares == {"int8": 1}
    else:  # a builder may choose a wider type where that is quicker, and a kernel may accumulate in FP16
        assert measured > expected - (15 if precision == "fp16" else 3)


def test_a_yolov5_head_decodes_in_one_kernel(gpu):
    model = specialised(yolo_head())
    feeds = feeds_for(model, 4)
    built, outputs = run(gpu, model, convert(model, calibrated(model, "fp16", gpu.device.abilities)), feeds)
    assert snr_db(outputs_of(model, feeds), outputs) > 50
    assert sum(layer.kind.startswith("PointWise") for layer in built.layers) <= 1, built.layers


@pytest.mark.parametrize("shuffle", [by_gathers, by_split])
def test_a_folded_shuffle_picks_the_same_channels(gpu, shuffle):
    model = specialised(shuffle_unit(shuffle))
    feeds = feeds_for(model, 4)
    built, outputs = run(gpu, model, convert(model, calibrated(model, "fp16", gpu.device.abilities)), feeds)
    assert snr_db(outputs_of(model, feeds), outputs) > 45, built.layers


def test_merged_siblings_count_for_their_share(gpu):
    if not gpu.device.abilities.weak_typing:
        pytest.skip("only weak typing merges them")
    model = specialised(c3_block())
    feeds = feeds_for(model, 4)
    converted = convert(model, calibrated(model, "fp16", gpu.device.abilities, typing="weak"))
    built, outputs = run(gpu, model, converted, feeds)
    assert snr_db(outputs_of(model, feeds), outputs) > 45, built.layers
    assert UNKNOWN not in engine_shares(converted.summary, built.layers), built.layers


def test_nodes_stay_in_fp32_beside_an_int8_layer(gpu):
    abilities = gpu.device.abilities
    if "int8" not in abilities.precisions:
        pytest.skip("this target has no int8")
    net = Builder()
    large = net.op("Mul", net.input("x", [1, 16, 8, 8]), 1e4, name="grow")
    root = net.op("Sqrt", net.op("Mul", large, large, name="square"), name="root")
    net.conv(net.op("Mul", root, 1e-4, name="shrink"), 16, 16, name="conv", out="y")
    model = specialised(net.model(y=[1, 16, 8, 8]))
    feeds = feeds_for(model, 4)
    converted = convert(model, calibrated(model, "int8", abilities, feeds))
    built, outputs = run(gpu, model, converted, feeds)
    assert snr_db(outputs_of(model, feeds), outputs) > 30, (built.layers, built.warnings)
    assert engine_shares(converted.summary, built.layers) == {"int8": 1}, built.layers


def test_a_hand_written_layer_norm_survives_fp16(gpu):
    model = specialised(layer_norm())
    feeds = feeds_for(model, 4)
    _, outputs = run(gpu, model, convert(model, calibrated(model, "fp16", gpu.device.abilities)), feeds)
    assert snr_db(outputs_of(model, feeds), outputs) > 45
