"""Real engines, built by a worker here and through a real OpenSSH server."""

import subprocess

import onnx
import pytest

from planforge.runtime import messages
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import sha256
from planforge.runtime.tensorrt.header import read_header
from tests.support import models
from tests.support.programs import find_program

SHAPE = (1, 3, 32, 32)


def build_of(graph):
    profile = {"images": messages.ShapeRange(SHAPE, SHAPE, SHAPE)}
    return messages.Build(messages.Network(graph, (profile,)), messages.Typing(strong=True))


@pytest.fixture
def build(tmp_path):
    models.write_model(models.classifier(), tmp_path / "model.onnx")
    return build_of(messages.Graph(tmp_path / "model.onnx"))


def test_an_engine_is_built_and_its_log_is_passed_on(anywhere, build, heard, tmp_path):
    built = anywhere().call(build, tmp_path / "out")
    assert built.engine.parent == tmp_path / "out"
    assert read_header(built.engine).runtime == "rtx"
    assert built.outputs == (messages.TensorSpec("logits", "float32", (1, 10)),)
    assert heard.logs
    assert heard.steps


def test_external_weights_are_found_beside_the_graph(anywhere, tmp_path):
    weights = tmp_path / "weights"
    for _ in range(2):  # the first pass gives the digest that the second names
        model = models.classifier()
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location=weights.name)
        weights = tmp_path / sha256(weights)
    built = anywhere().call(build_of(messages.Graph(tmp_path / "m.onnx", weights)), tmp_path / "out")
    assert read_header(built.engine).runtime == "rtx"


def test_a_broken_model_is_the_users_error(anywhere, build, tmp_path):
    build.network.graph.onnx.write_bytes(build.network.graph.onnx.read_bytes()[:500])
    with pytest.raises(InputError):
        anywhere().call(build, tmp_path / "out")


@pytest.mark.needs("python3.8")
def test_a_python_without_numpy_or_tensorrt_is_told_what_it_lacks(local, tmp_path):
    subprocess.run([find_program("python3.8"), "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(PlanforgeError, match=r"has no (module numpy|TensorRT).*python"):
        local(python=str(tmp_path / "bare/bin/python")).ask(messages.Probe())
