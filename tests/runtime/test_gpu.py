"""The runtime on real GPUs, through the worker. The networks are tiny because TensorRT builds slowly."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from planforge.runtime.errors import InputError
from planforge.runtime.messages import Benchmark, BuilderOptions, CustomOp, Plan, Typing
from planforge.targets.settings import Connection
from planforge.targets.worker import Worker
from tests.runtime.requests import AFFINE_PROFILES, Bench, affine, convolution, positives, ranged, reference
from tests.support import exercises, models
from tests.support.gpus import gpu_target  # noqa: F401
from tests.support.plugins import volume_plugin  # noqa: F401

ROOT = Path(__file__).parents[2]


@pytest.fixture
def connection(gpu_target):  # noqa: F811
    return Connection(
        **{key: gpu_target.section[key] for key in gpu_target.section.keys() & Connection.model_fields}
    )


@pytest.fixture
def real(gpu_target, connection, tmp_path):  # noqa: F811
    options = BuilderOptions(tactic_sources=tuple(gpu_target.section.get("tactic_sources", ())), tf32=False)
    return Bench(tmp_path, call=Worker(gpu_target.name, connection).call, options=options)


@pytest.fixture
def weak(real):
    if not real.device.abilities.weak_typing:
        pytest.skip("needs a TensorRT with precision flags and calibrators")
    return real


def images(batches, seed=0):
    random = np.random.default_rng(seed)
    return [{"images": random.standard_normal((batch, 16, 8, 8), np.float32)} for batch in batches]


def decibels(expected, actual):
    return 10 * np.log10(np.sum(expected**2) / (np.sum((expected - actual) ** 2) + 1e-30))


def test_the_device_describes_itself(real):
    fingerprint = real.device.fingerprint
    assert real.device.no_gpu_reason is None
    assert fingerprint.gpu
    assert float(fingerprint.compute_capability) >= 7
    assert float(fingerprint.cuda) >= 11
    assert {"fp32", "fp16"} <= set(real.device.abilities.precisions)


def test_the_engine_class_works_in_the_targets_python(real, connection):
    if connection.ssh:
        pytest.skip("runs the target's Python on this host")
    built = real.build(real.network(affine(), AFFINE_PROFILES))
    search_path = os.pathsep.join([str(ROOT), str(ROOT / "src"), os.environ.get("PYTHONPATH", "")])
    finished = subprocess.run(
        [connection.python or sys.executable, "-m", exercises.__name__, built.engine],
        env={**os.environ, **connection.env, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.split()[-1] == exercises.EXERCISES[-1].__name__


def test_an_engine_computes_the_model_and_is_timed(real):
    model, feeds = convolution("batch"), images([1, 8, 3])
    built = real.build(real.network(model, (ranged(1, 2, 8, images=[16, 8, 8]),)))
    assert any("conv" in layer.nodes and layer.precision == "fp32" for layer in built.layers), built.layers
    for feed, outputs in zip(feeds, real.infer(built, feeds), strict=True):
        assert decibels(reference(model, feed)["y"], outputs["y"]) > 55

    plan = Plan(built.engine, runtime_cache=built.timing_cache)
    rows = real.ask(Benchmark(plan, samples=real.samples(feeds), seconds=0.2, batch_sizes=(1, 8)))
    assert [row.shapes["images"][0] for row in rows] == [1, 8]
    for row in rows:
        assert 0 < row.compute.min <= row.compute.p50 < row.end_to_end.p50
        assert row.data == "samples"
        assert "CUDA graph" in row.method
        assert row.slowest_layers
        assert row.sm_clock_mhz


def test_a_timing_cache_is_reused_unless_damaged(real):
    network = real.network(convolution())
    cold = real.build(network)
    assert not cold.warm
    assert real.build(network, timing_cache=cold.timing_cache).warm

    (truncated := real.path()).write_bytes(cold.timing_cache.read_bytes()[:-40])
    rebuilt = real.build(network, timing_cache=truncated)
    assert not rebuilt.warm
    assert any("damaged" in warning for warning in rebuilt.warnings)


def test_timing_caches_are_combined(real):
    if real.device.fingerprint.runtime == "rtx":
        pytest.skip("a runtime cache belongs to one engine")
    network = real.network(convolution())
    own, other = real.build(network), real.build(real.network(affine(), AFFINE_PROFILES))
    built = real.build(network, timing_cache=own.timing_cache, more_caches=(other.timing_cache,))
    assert (built.warm, built.refused_caches) == (True, ())
    combined, *parts = (each.timing_cache.stat().st_size for each in (built, own, other))
    assert combined > max(parts)
    again = real.build(network, timing_cache=built.timing_cache)  # it keeps the other network's timings too
    assert again.timing_cache.read_bytes() == built.timing_cache.read_bytes()
    assert any(layer.reads_input for layer in built.layers), built.layers


def test_outputs_sized_by_the_data_have_the_right_sizes(real):
    if "NonZero" not in real.device.abilities.operators:
        pytest.skip("needs a TensorRT that builds NonZero")
    feeds = [{"x": np.float32(row)} for row in ([-1] * 8, [1, -1] * 4, [1] * 8, [-1] * 8)]
    results = real.infer(real.build(real.network(positives())), feeds)
    assert [result["where"].tolist() for result in results] == [[[]], [[0, 2, 4, 6]], [[*range(8)]], [[]]]


def test_a_pinned_node_stays_in_fp32(weak):
    net = models.Builder()
    x = net.input("images", [1, 16, 8, 8])
    large = net.conv(x, 16, 16, scale=1e5, name="large")
    net.op("Softmax", net.op("Mul", large, 1e-5, name="shrink"), axis=1, name="softmax", out="y")
    model, feeds = net.model(y=[1, 16, 8, 8]), images([1])
    built = weak.build(
        weak.network(model), Typing(False, ("fp16",), fp32_nodes=("large", "shrink", "softmax"))
    )
    assert {layer.precision for layer in built.layers if "large" in layer.nodes} == {"fp32"}
    assert decibels(reference(model, feeds[0])["y"], weak.infer(built, feeds)[0]["y"]) > 50


def test_tensorrts_own_cache_builds_an_int8_engine(weak):
    model, feeds = convolution("batch"), images([2, 1, 2, 2])
    network = weak.network(model, (ranged(1, 4, 4, images=[16, 8, 8]),))
    cache = weak.calibrate(network, weak.samples(feeds))
    assert b"\nimages: " in cache.read_bytes()
    built = weak.build(network, Typing(False, ("int8",)), calibration_cache=cache)
    assert decibels(reference(model, feeds[0])["y"], weak.infer(built, feeds)[0]["y"]) > 10


def test_a_cache_for_another_version_is_refused(weak):
    (cache := weak.path()).write_text("TRT-7203-EntropyCalibration2\nimages: 3c010204\ny: 3c010204\n")
    with pytest.raises(InputError, match="its own version"):
        weak.build(weak.network(convolution()), Typing(False, ("int8",)), calibration_cache=cache)


@pytest.fixture
def stereo(weak, volume_plugin):  # noqa: F811
    random = np.random.default_rng(0)
    feeds = [{side: random.random((1, 3, 8, 8), np.float32) for side in ("left", "right")} for _ in range(3)]
    network = weak.network(
        models.stereo(size=8), plugins=(volume_plugin,), custom_ops=(CustomOp("CostVolume"),)
    )
    return network, feeds


def test_a_plugin_registered_by_a_c_function_runs(weak, stereo):
    network, feeds = stereo
    outputs = weak.infer(weak.build(network), feeds, network.plugins)
    assert (
        decibels(reference(models.stereo("Sub", "", size=8), feeds[0])["disparity"], outputs[0]["disparity"])
        > 55
    )


def test_a_graph_with_a_plugin_is_calibrated(weak, stereo):
    network, feeds = stereo
    assert b"\nvolume: " in weak.calibrate(network, weak.samples(feeds)).read_bytes()
