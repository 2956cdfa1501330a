"""Installing the stand-ins beneath the real runtime, and what they saw it do."""

import ctypes
import sys
import weakref
from types import SimpleNamespace

import pytest

from planforge.runtime.cuda import driver, libcuda
from planforge.runtime.device import host
from planforge.runtime.tensorrt import compat, plugins
from tests.support.standin import cuda
from tests.support.standin.building import TIMINGS, Builder, OnnxParser
from tests.support.standin.device import COMPUTE_MS, Device
from tests.support.standin.running import Runtime
from tests.support.standin.strict import Api, Behaviour
from tests.support.standin.versions import describe

BINDINGS = {"cuda.bindings.driver": cuda.bindings, "cuda.cuda": cuda.bindings, "pycuda.driver": cuda.pycuda}
PLATFORMS = {
    "8.5": "pycuda.driver",
    "8.6": "cuda.cuda",
    "10.3": "pycuda.driver",
    "10.16": "cuda.bindings.driver",
    "11.4": "cuda.bindings.driver",
}


class IPluginRegistry(Behaviour):
    def __init__(self, world):
        self.all_creators = world.creators()
        self.plugin_creator_list = [creator for creator in self.all_creators if not creator.v3]
        self.get_creator = lambda *identity: _find(self.all_creators, identity)
        self.get_plugin_creator = lambda *identity: _find(self.plugin_creator_list, identity)
        self.load_library = lambda path: world.registered.append(creator("CostVolume", v3=True))


def creator(name, version="1", v3=False, namespace=""):
    return SimpleNamespace(name=name, plugin_version=version, plugin_namespace=namespace, v3=v3)


def _find(creators, identity):
    return next((c for c in creators if (c.name, c.plugin_version, c.plugin_namespace) == identity), None)


class World:
    """One TensorRT on one device. Tests set the first attributes and read the others."""

    dla_cores, build_error, capturable, tensor_format, registration_flag = 0, None, True, "LINEAR", None
    network = config = logger = None
    optimised, dla_takes_layers, failing_typings = 0, True, ()

    def __init__(self, api):
        self.api, self.device = api, Device()
        self.batches, self.profiles_used, self.parser_flags, self.registered = [], [], [], []
        self.contexts = weakref.WeakSet()
        self.timings = TIMINGS + api.version.encode()
        self.release = [*map(int, api.version.split(".")), 0][:4]
        self.header = (b"ftrt" if self.release[:2] >= [8, 6] else b"ptrt") + bytes(20) + bytes(self.release)

    def compute_ms(self, engine):
        return COMPUTE_MS

    def layer_ms(self, engine, layer):
        return engine.network.layers.index(layer) + 1.0

    def enum(self, kind, name):
        return self.api.enums[kind][name]

    def fail(self, message):
        self.logger.log(1, message)

    def refuses_node(self, node, network):
        """What the parsers of 10.0 to 10.8 refuse, beyond ops that they lack."""
        if not [10, 0] <= self.release[:2] < [10, 9]:
            return False
        if node.op_type == "ScatterND":
            return any(attribute.name == "reduction" for attribute in node.attribute)
        return node.op_type == "GroupNormalization"

    def cache_header(self, algorithm):
        major, minor, patch, _ = self.release
        return f"TRT-{major * (10000 if major >= 10 else 1000) + minor * 100 + patch}-{algorithm}\n".encode()

    def creators(self):
        """A test's library registers by setting a C variable, which shows only if it is loaded globally."""
        process, flag = ctypes.CDLL(None), self.registration_flag
        by_library = flag and hasattr(process, flag) and ctypes.c_int.in_dll(process, flag).value
        return self.registered + ([creator("CostVolume")] if by_library else [])

    def runnable(self, model):
        for node in model.graph.node:
            if node.op_type == "CostVolume":
                node.op_type, node.domain = "Sub", ""
        return model

    def module(self):
        def initialise(logger, namespace):
            self.logger = logger
            self.registered.append(creator("EfficientNMS_TRT"))
            return True

        return self.api.module(
            {
                "Builder": lambda logger: Builder(self),
                "Runtime": lambda logger: Runtime(self),
                "OnnxParser": lambda network, logger: OnnxParser(self, network),
                "get_plugin_registry": lambda: IPluginRegistry(self),
                "init_libnvinfer_plugins": initialise,
            }
        )


def on(*versions):
    """Narrow a test that takes `world` to these versions."""
    return pytest.mark.parametrize("world", versions, indirect=True)


def forget_runtime():
    compat.load.cache_clear()
    driver.open_gpu.cache_clear()


def install(version, monkeypatch, root):
    """`root` stands for the device's file system. Call `forget_runtime` before and after."""
    world = World(Api(describe(version)))
    monkeypatch.setitem(sys.modules, "tensorrt", world.module())
    for name, binding in BINDINGS.items():
        monkeypatch.setitem(sys.modules, name, binding(world.device) if name == PLATFORMS[version] else None)
    monkeypatch.setattr(libcuda, "load", lambda: cuda.libcuda(world.device))
    monkeypatch.delenv("PLANFORGE_CUDA", raising=False)
    monkeypatch.setattr(host, "ROOT", root)
    monkeypatch.setattr(plugins, "_loaded", {})
    return world
