import weakref

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper

from planforge.calibration.binning import histogram_of
from planforge.calibration.collect import collect
from planforge.calibration.cpu import StagedModel
from planforge.calibration.statistics import Statistics
from planforge.datasets.generated import generate
from planforge.datasets.loader import usable_cores
from planforge.runtime.builder.histogram import BINS
from planforge.runtime.errors import InputError
from planforge.runtime.progress import Reporter
from tests.datasets.helpers import fixed, ranged
from tests.support import models

TOKENS = [ranged(name, "int64", (1, 2), (2, 16), (4, 32)) for name in ("input_ids", "attention_mask")]
PICTURES = [fixed((1, 3, 32, 32))]


class Recorder(Reporter):
    def __init__(self):
        self.lines, self.steps = [], []

    def log(self, level, message):
        self.lines.append(f"{level}: {message}")

    def progress(self, task, done, total):
        self.steps.append((done, total))


def every_tensor(proto, feeds):
    """From one plain session that keeps everything."""
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    del proto.graph.output[:]
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    runs = [feed | dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]
    floats = [name for name, value in runs[0].items() if value.dtype.kind == "f"]
    return {name: np.concatenate([run[name].ravel() for run in runs]) for name in floats}


def chain(net, x, length):
    for _ in range(length):
        x = net.op("Neg", x)
    return x


@pytest.mark.parametrize(
    ("proto", "inputs"),
    [
        (models.detector(size=32), PICTURES),
        (models.token_classifier(), TOKENS),
        (models.extractor(), [fixed((1, 1, 32, 32), "image")]),
    ],
    ids=["detector", "transformer", "data-dependent"],
)
def test_every_float_tensor_is_measured_under_its_own_name(proto, inputs):
    feeds = generate(inputs, 5)
    statistics, expected = collect(ir.from_proto(proto), feeds), every_tensor(proto, feeds)
    assert list(statistics.histograms) == list(expected)
    for name, values in expected.items():
        histogram = statistics.histograms[name]
        counts, _ = np.histogram(np.abs(values).astype(float), BINS, (0, BINS * histogram.width))
        assert histogram.amax == pytest.approx(np.abs(values).max(), rel=1e-4)
        assert histogram.counts.sum() == values.size
        assert np.abs(np.cumsum(histogram.counts - counts)).sum() <= 0.01 * values.size


def test_the_order_of_the_samples_changes_no_byte(tmp_path):
    model = ir.from_proto(models.classifier())
    gains = [0, 1e-6, 0.3, 1, 7, 1e5]
    feeds = [
        {"images": feed["images"] * gain} for feed, gain in zip(generate(PICTURES, 6), gains, strict=True)
    ]
    collect(model, feeds).save(tmp_path / "forward")
    collect(model, feeds[::-1]).save(tmp_path / "backward")
    Statistics.load(tmp_path / "forward").save(tmp_path / "again")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_merged_histograms_equal_the_histogram_of_all_values():
    random = np.random.default_rng(0)
    parts = [random.normal(0, gain, size) for gain, size in [(1e-9, 10), (1, 1_500_000), (5, 1000), (2, 1)]]
    merged, whole = (
        sum(map(histogram_of, parts[1:]), histogram_of(parts[0])),
        histogram_of(np.concatenate(parts)),
    )
    assert merged.amax == whole.amax
    assert np.array_equal(merged.counts, whole.counts)


def masked_softmax():
    net = models.Builder()
    masked = net.op(
        "Where",
        net.input("keep", [1, 3], onnx.TensorProto.BOOL),
        net.input("x", [1, 3]),
        -np.inf,
        out="masked",
    )
    net.op("Softmax", masked, out="y")
    return ir.from_proto(net.model(y=[1, 3]))


@pytest.mark.parametrize(
    ("keep", "non_finite", "warnings"), [(True, ("masked",), 0), (False, ("masked", "y"), 1)]
)
def test_a_mask_of_minus_infinity_is_fine_unless_it_reaches_an_output(keep, non_finite, warnings):
    feed = {"keep": np.array([[keep, False, keep]]), "x": np.array([[2, 9, -3]], np.float32)}
    statistics = collect(masked_softmax(), [feed], reporter := Recorder())
    assert statistics.amax["masked"] == (3 if keep else 0)
    assert statistics.non_finite == non_finite
    assert len([line for line in reporter.lines if line.startswith("warning: output 'y'")]) == warnings


def test_sequences_and_branches_reach_across_stages():
    net = models.Builder()
    x = net.input("x", [2])
    early = net.op("Mul", x, 2.0, out="early")
    sequence = net.op("SequenceConstruct", x, early)
    chain(net, x, 12)
    second = net.op("SequenceAt", sequence, np.array(1), out="second")
    late = chain(net, second, 12)
    result = [helper.make_tensor_value_info("sum", models.FLOAT, [2])]
    branch = helper.make_graph([helper.make_node("Add", [early, late], ["sum"])], "branch", [], result)
    net.op("If", net.input("go", [], onnx.TensorProto.BOOL), then_branch=branch, else_branch=branch, out="y")
    feed = {"x": np.array([1, -3], np.float32), "go": np.array(True)}
    amax = collect(ir.from_proto(net.model(y=[2])), [feed]).amax
    assert (amax["second"], amax["y"]) == (6, 12)


def test_a_deeper_model_holds_no_more_activations():
    def peak(depth):
        net = models.Builder()
        net.op("Abs", chain(net, net.input("x", [1000]), depth), out="y")
        return StagedModel(ir.from_proto(net.model(y=[1000])), {"x": np.ones(1000, np.float32)}).peak_bytes

    assert peak(100) == peak(20)


def test_samples_are_let_go_as_the_pass_goes_on():
    alive, most = [], 0

    def stream():
        nonlocal most
        for _ in range(20 * usable_cores()):
            images = np.ones((1, 3, 32, 32), np.float32)
            alive.append(weakref.ref(images))
            most = max(most, sum(reference() is not None for reference in alive))
            yield {"images": images}

    assert collect(ir.from_proto(models.classifier()), stream()).samples == len(alive)
    assert most <= 5 * usable_cores()


def test_a_loader_that_raises_halfway_fails_the_pass():
    def stream():
        yield from generate(PICTURES, 9)
        raise OSError("the share went away")

    with pytest.raises(OSError, match="went away"):
        collect(ir.from_proto(models.classifier()), stream())


@pytest.mark.parametrize(("feeds", "message"), [([], "no samples"), ([{"x": np.ones(1)}], "has no images")])
def test_nothing_is_calibrated_without_data(feeds, message):
    with pytest.raises(InputError, match=message):
        collect(ir.from_proto(models.classifier()), feeds)


def test_progress_ends_once_and_the_model_is_left_alone():
    model = ir.from_proto(models.classifier())
    before = ir.to_proto(model)
    collect(model, generate(PICTURES, 3), reporter := Recorder())
    assert reporter.steps == [(1, 3), (2, 3), (3, 3)]
    assert ir.to_proto(model) == before
