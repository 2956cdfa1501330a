"""The examples of docs/engine.md, over a stand-in. The one that needs PyTorch is not run."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from planforge.runtime.inference.engine import Engine
from planforge.runtime.messages import ShapeRange
from tests.support.docs import blocks
from tests.support.models import Builder
from tests.support.standin.world import on

pytestmark = on("10.16")


@pytest.fixture
def engine_file(bench, tmp_path, monkeypatch):
    """Its logits are each channel's mean."""
    net = Builder()
    images = net.input("images", ["batch", 3, "height", "width"])
    net.op("Relu", net.op("Flatten", net.op("GlobalAveragePool", images), out="logits"), out="boxes")
    shapes = ShapeRange((1, 3, 8, 8), (1, 3, 8, 8), (32, 3, 640, 640))
    network = bench.network(net.model(logits=["batch", 3], boxes=["batch", 3]), ({"images": shapes},))
    monkeypatch.chdir(tmp_path)
    return shutil.copy(bench.build(network).engine, "classifier.engine")


def example(section):
    return blocks("engine.md", "python", section)[0].text


def test_one_call(engine_file):
    exec(example("Calling an engine").replace("/opt/models/detector/current", engine_file), names := {})
    np.testing.assert_array_equal(names["outputs"]["boxes"], np.zeros((1, 3)))


def test_streaming_from_one_buffer(engine_file):
    frames, published = [1, 2, 3], []

    def read_into(buffer):
        buffer[...] = frames[0] if frames else 0
        return frames and frames.pop(0)

    with Engine(engine_file) as engine:
        camera = SimpleNamespace(read_into=read_into)
        exec(example("Streaming"), {"engine": engine, "camera": camera, "publish": published.append})
    assert [logits.mean() for logits in published] == [1, 2, 3]


def test_timing(engine_file, capsys):
    exec("import planforge\n" + example("Timing").replace("32])", "32], seconds=0.01)"), {})
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["(1,", "(32,"]
