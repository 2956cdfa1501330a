"""An auto variant on a stand-in for TensorRT, whose engines take as long as a test says."""

import onnx
import pytest

from planforge.runtime.errors import BuildError
from planforge.runtime.messages import Build, Job
from planforge.targets.worker import Worker
from tests.runtime.conftest import world  # noqa: F401
from tests.support.projects import classifier_project

BEST = "net/best/desktop"


class Track:
    """`milliseconds` is by kind of engine. `hazard` gets each request first, and may raise."""

    def __init__(self, folder, world):  # noqa: F811
        self.folder, self.world, self.requests = folder, world, []
        self.net = folder.content["models"]["net"]
        self.milliseconds = {"fp32": 4.0, "fp16": 2.0, "qdq": 1.0, "cache": 1.5}
        self.hazard = lambda request: None
        world.layer_ms = lambda engine, layer: float(layer.name.endswith(("Conv", "Gemm")))
        world.compute_ms = lambda engine: self.milliseconds[kind_of(engine)] * self.factor(engine)

    def factor(self, engine):
        return 1

    def call(self, request, out):
        self.hazard(request)
        if isinstance(request, Build) and has_bf16(request.network.graph.onnx):
            raise BuildError("the stand-in computes with ONNX Runtime, which has no BF16 kernels")
        self.requests.append(request)
        return request.run(Job("tensorrt", 0, out))

    def count(self, kind=Build):
        return sum(isinstance(request, kind) for request in self.requests)

    def build(self, force=False, **best):
        self.net["variants"]["best"] |= best
        self.folder.save()
        self.requests.clear()
        return self.folder.build(force)[BEST]

    def candidates(self, **best):
        return {each.name: each for each in self.build(**best).status.candidates}


def has_bf16(path):
    return any(
        each.data_type == onnx.TensorProto.BFLOAT16 for each in onnx.load(path, "protobuf").graph.initializer
    )


def kind_of(engine):
    if any(layer.type.name == "QUANTIZE" for layer in engine.network.layers):
        return "qdq"
    if "INT8" in engine.flags:
        return "cache"
    is_cast = any(node.op_type == "Cast" for node in engine.network.model.graph.node)
    return "fp16" if is_cast or engine.flags & {"FP16", "BF16"} else "fp32"


def chosen(candidates):
    (name,) = (name for name, each in candidates.items() if each.chosen)
    return name


@pytest.fixture
def track(world, tmp_path, monkeypatch):  # noqa: F811
    folder = classifier_project(tmp_path / "project")
    folder.content["targets"]["desktop"]["runtime"] = "tensorrt"
    folder.content["models"]["net"] |= {
        "variants": {"best": {"precision": "auto"}},
        "benchmark": {"seconds": 0.001},
    }
    track = Track(folder, world)
    monkeypatch.setattr(Worker, "call", lambda worker, request, out: track.call(request, out))
    return track
