"""Places to measure on: real GPUs, and the stand-in TensorRT with the real kernels compiled for the CPU."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from planforge.calibration.collect import GpuPass
from planforge.runtime import builder
from planforge.runtime.cuda.driver import open_gpu
from planforge.runtime.messages import BuilderOptions, Job, Probe
from planforge.targets.settings import Connection
from planforge.targets.worker import Worker
from tests.support.gpus import GpuTarget, gpu_targets
from tests.support.standin import building
from tests.support.standin.world import PLATFORMS, forget_runtime, install


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    library, source = (
        tmp_path_factory.mktemp("kernels") / "kernels.so",
        Path(__file__).with_name("host_kernels.cpp"),
    )
    subprocess.run(["g++", "-shared", "-fPIC", "-I", *builder.__path__, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def add_kernels(gpu, device, library):
    def launch(kernel, grid, arguments, stream):
        values = [np.ctypeslib.as_ctypes_type(value.dtype)(value) for value in arguments]
        device.queue(stream, lambda: library.launch(kernel, grid.blocks, *values))

    gpu.load_kernel, gpu.launch = lambda ptx, name: library[name], launch
    gpu.zero = lambda pointer, size, stream: device.queue(
        stream, lambda: device.view(pointer, size, np.uint8).fill(0)
    )


def mark_output(network, tensor):
    inferred = onnx.shape_inference.infer_shapes(network.model).graph.value_info
    network.model.graph.output.append(next(value for value in inferred if value.name == tensor.name))


def stand_in(request, monkeypatch, tmp_path):
    forget_runtime()
    request.addfinalizer(forget_runtime)
    world = install(request.param, monkeypatch, tmp_path / "root")
    add_kernels(open_gpu(0), world.device, request.getfixturevalue("host_kernels"))
    monkeypatch.setattr(building.INetworkDefinition, "mark_output", mark_output, raising=False)
    return lambda message, out: message.run(Job("tensorrt", 0, out))


@pytest.fixture(
    params=[
        *(
            pytest.param(version, id=f"stand-in {version}", marks=pytest.mark.needs("g++"))
            for version in PLATFORMS
        ),
        *(pytest.param(target, id=target.name, marks=pytest.mark.gpu) for target in gpu_targets()),
    ]
)
def gpu_for(request, monkeypatch, tmp_path):
    """Gives the `GpuPass` for some inputs."""
    if isinstance(request.param, GpuTarget):
        section = request.param.section
        connection = Connection(**{key: section[key] for key in section.keys() & Connection.model_fields})
        call = Worker(request.param.name, connection).call
    else:
        section, call = {}, stand_in(request, monkeypatch, tmp_path)
    abilities = call(Probe(), tmp_path).abilities
    options = BuilderOptions(tactic_sources=tuple(section.get("tactic_sources", ())))
    return lambda inputs: GpuPass(
        "test",
        call,
        ({target.name: target.range for target in inputs},),
        abilities,
        options=options,
        startup_seconds=0,
    )
