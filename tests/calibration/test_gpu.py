import pkgutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.calibration.binning import histogram_of
from planforge.calibration.collect import GpuPass, collect
from planforge.calibration.statistics import Statistics
from planforge.datasets.generated import generate
from planforge.runtime.builder.histogram import Histogram
from planforge.runtime.builder.observe import build_observer
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Abilities, Job, ShapeRange
from planforge.runtime.samples import read_samples
from planforge.runtime.tensorrt.toolkit import open_toolkit
from planforge.targets.worker import CancelledError
from tests.calibration.test_collect import PICTURES, TOKENS, Recorder
from tests.datasets.helpers import fixed, loader, ranged
from tests.support import models, oddities

STEREO = [fixed((1, 3, 32, 32), name) for name in ("left", "right")]
ABILITIES = Abilities(weak_typing=False, strong_typing=True, precisions=("fp32",), max_opset=17)


def profiles(inputs):
    return ({target.name: target.range for target in inputs},)


def access(call, inputs=PICTURES, **fields):
    return GpuPass("desktop", call, profiles(inputs), ABILITIES, **fields)


def counts_samples(request, out):
    """A stand-in for the worker, for the tests of where a pass runs."""
    Statistics({request.tensors[0]: Histogram()}, len(list(read_samples(request.samples)))).save(out)
    return out


def raises(error):
    def call(request, out):
        raise error

    return call


@pytest.fixture
def pictures(tmp_path):
    return loader(models.write_images(tmp_path, 5), *PICTURES)


@pytest.mark.parametrize(("startup", "place"), [(1e6, "the CPU"), (1e-9, "the GPU"), (0, "the GPU")])
def test_the_gpu_is_used_when_the_cpu_would_outlast_its_start(pictures, startup, place):
    gpu = access(counts_samples, startup_seconds=startup)
    assert collect(ir.from_proto(models.classifier()), pictures, reporter := Recorder(), gpu).samples == 5
    assert f"over 5 samples on {place}" in reporter.lines[-1]


def test_a_gpu_that_fails_costs_only_time_unless_it_was_asked_for_or_cancelled(pictures):
    model, gpu = ir.from_proto(models.classifier()), access(raises(InputError("no")), startup_seconds=1e-9)
    assert collect(model, pictures, reporter := Recorder(), gpu).amax == collect(model, pictures).amax
    assert reporter.lines[0] == "warning: Calibrating on the CPU, since target desktop could not: no"
    with pytest.raises(InputError):
        collect(model, pictures, gpu=replace(gpu, startup_seconds=0))
    with pytest.raises(CancelledError):
        collect(model, pictures, gpu=replace(gpu, call=raises(CancelledError())))


def test_a_graph_with_a_plugin_takes_a_gpu():
    model, feeds = ir.from_proto(models.stereo()), generate(STEREO, 3)
    assert collect(model, iter(feeds), gpu=access(counts_samples, STEREO)).samples == 3
    with pytest.raises(InputError, match="only a plugin can run CostVolume"):
        collect(model, feeds)


@pytest.mark.parametrize(
    ("proto", "inputs"), [(models.detector(size=32), PICTURES), (models.token_classifier(), TOKENS)]
)
def test_tensorrt_builds_an_engine_that_returns_every_tensor(tmp_path, proto, inputs):
    pytest.importorskip("tensorrt_rtx")

    def build_only(request, out):
        with open_toolkit(Job("rtx", 0, tmp_path)) as toolkit:
            build_observer(request, toolkit, tmp_path / "engine")
        return counts_samples(request, out)

    model, feeds = ir.from_proto(proto), generate(inputs, 1)
    collect(model, feeds, gpu=access(build_only, inputs, startup_seconds=0))
    plan = (tmp_path / "engine").read_bytes()
    assert [name for name in collect(model, feeds).amax if name.encode() not in plan] == []


def test_the_gpu_agrees_with_the_cpu_to_within_rounding(gpu_for):
    inputs = [ranged("images", "float32", (1, 3, 32, 32), (2, 3, 32, 32), (8, 3, 32, 32))]
    model, feeds = ir.from_proto(models.classifier(batch="batch")), generate(inputs, 5)
    found, expected = collect(model, feeds, gpu=gpu_for(inputs)), collect(model, feeds)
    assert (found.samples, list(found.histograms)) == (5, list(expected.histograms))
    assert found.amax == pytest.approx(expected.amax, rel=2e-3)
    for name, histogram in expected.histograms.items():
        bins_moved = np.abs(np.cumsum(found.histograms[name].counts - histogram.counts)).sum()
        assert found.histograms[name].counts.sum() == histogram.counts.sum()
        assert bins_moved <= 2 * histogram.counts.sum(), name


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_kernels_count_exactly_as_the_cpu_does(gpu_for, dtype):
    shape, kind = (1, 150_001), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    net = models.Builder()
    net.op("Neg", net.input("x", shape, kind), out="y")
    values = (np.random.default_rng(0).standard_normal((4, *shape)).T * [0, 1e-2, 300, 1]).T.astype(dtype)
    values[3, 0, :3] = [np.inf, -np.inf, np.nan]
    model, gpu = ir.from_proto(net.model(y=(shape, kind))), gpu_for([fixed(shape, "x", dtype)])
    found = collect(model, [{"x": x} for x in values], gpu=gpu)
    expected = histogram_of(values)
    assert list(found.histograms) == ["x", "y"]
    for histogram in found.histograms.values():
        assert (histogram.amax, histogram.non_finite) == (expected.amax, 3)
        assert np.array_equal(histogram.counts, expected.counts)


def test_a_tensor_whose_size_depends_on_the_data_is_measured(gpu_for):
    gpu = gpu_for([fixed((8,), "x")])
    if "NonZero" not in gpu.abilities.operators:
        pytest.skip("this TensorRT does not build NonZero")
    net = models.Builder()
    net.op("Cast", net.op("NonZero", net.op("Greater", net.input("x", [8]), 0.0)), to=models.FLOAT, out="y")
    feeds = [{"x": np.arange(8, dtype=np.float32) - below} for below in (9, 4, -1)]
    found = collect(ir.from_proto(net.model(y=[1, "count"])), feeds, gpu=gpu).histograms["y"]
    assert (found.amax, found.counts.sum()) == (7, 0 + 3 + 8)


def test_a_tensor_that_a_shape_tensor_sizes_is_measured(gpu_for):
    sizes = ShapeRange((2,), (2,), (2,), ShapeRange((1, 1), (2, 2), (4, 8)))
    gpu = gpu_for([replace(fixed((2,), "size"), dtype="int64", range=sizes), fixed((1,), "x")])
    model = oddities.filled_to_input(["y", "zeros"])
    feeds = [{"size": np.array(size), "x": np.float32([5])} for size in ([3, 5], [4, 8])]
    found = collect(ir.from_proto(model), feeds, gpu=gpu).histograms["y"]
    assert (found.amax, found.counts.sum()) == (5, 15 + 32)


def test_the_ptx_is_old_enough_for_jetpack_5():
    assert b".version 7.4\n.target sm_72\n" in pkgutil.get_data("planforge.runtime.builder", "observe.ptx")
