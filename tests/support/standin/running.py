"""The runtime's side of the stand-in TensorRT. ONNX Runtime does the arithmetic, on the stand-in device."""

import ctypes
import json
import struct
import weakref

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from tests.support.standin.building import INetworkDefinition, numpy_type
from tests.support.standin.strict import Behaviour

SCRATCH = 4096


class Runtime(Behaviour):
    def __init__(self, world):
        self._world, self.num_DLA_cores = world, world.dla_cores
        self.engine_host_code_allowed = False

    def deserialize_cuda_engine(self, plan):
        self._world.device.require_context()
        if [10, 0] <= self._world.release[:2] <= [10, 12]:
            assert type(plan) is bytes, "segmentation fault: the buffer is asked for without the GIL"
        plan = bytes(plan)
        if not plan.startswith(self._world.header):
            return self._world.fail("Serialization assertion magicTagRead == kMAGIC_TAG failed")
        end = 32 + struct.unpack_from("<I", plan, 28)[0]
        try:
            return ICudaEngine(self._world, json.loads(plan[32:end]), onnx.load_from_string(plan[end:]))
        except DecodeError:
            return self._world.fail("Size specified in header does not match archive size")


class EngineInspector(Behaviour):
    def __init__(self, layers):
        self.get_engine_information = lambda form: json.dumps({"Layers": layers})


class ICudaEngine(Behaviour):
    device_memory_size = device_memory_size_v2 = SCRATCH

    def __init__(self, world, settings, model):
        self.world, self.profiles, self._half = world, settings["profiles"], settings["half"]
        self.network = network = INetworkDefinition(world, 1)
        network.load(world, model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(world.runnable(model).SerializeToString(), options)
        # Outputs first, so that code which binds by position goes wrong.
        self.tensors = tensors = {tensor.name: tensor for tensor in network.outputs + network.inputs}
        self.contexts = weakref.WeakSet()
        self.num_io_tensors, self.num_optimization_profiles = len(tensors), len(self.profiles)
        self.get_tensor_name = list(tensors).__getitem__
        self.get_tensor_dtype = lambda name: tensors[name].dtype
        self.get_tensor_shape = lambda name: tensors[name].shape
        self.is_shape_inference_io = lambda name: tensors[name].is_shape_tensor
        self.get_tensor_location = lambda name: world.enum(
            "TensorLocation", "HOST" if tensors[name].is_shape_tensor else "DEVICE"
        )
        self.get_tensor_profile_values = lambda index, name: self.profiles[index][f"values of {name}"]
        self.get_profile_shape_input = (
            lambda index, name: [  # as in 8.x, which takes the rank for the length
                values[: len(tensors[name].shape)] for values in self.get_tensor_profile_values(index, name)
            ]
        )
        self._dla, self.flags, self.level = settings["dla"], set(settings["flags"]), settings["level"]
        weights = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
        self.quantized = {
            node.name
            for node in model.graph.node
            if node.op_type in ("Conv", "Gemm") and node.input[1] in weights
        }
        self.get_tensor_format = lambda name: world.enum("TensorFormat", world.tensor_format)

    def get_tensor_mode(self, name):
        return self.world.enum(
            "TensorIOMode", "INPUT" if self.tensors[name] in self.network.inputs else "OUTPUT"
        )

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index][name]

    def create_engine_inspector(self):
        if self._dla:
            return EngineInspector([{"Name": "{ForeignNode[conv...relu]}", "LayerType": "DLA"}])
        return EngineInspector([self._described(layer.name) for layer in self.network.layers])

    def _described(self, name):
        kind = "Int8" if name in self.quantized else "Half" if self._half else "Float"
        return {"Name": name, "LayerType": "Convolution", "Inputs": [{"Format/Datatype": kind}]}

    def create_execution_context(self, strategy):
        assert strategy.name == "USER_MANAGED"
        return IExecutionContext(self)

    def create_execution_context_without_device_memory(self):
        return IExecutionContext(self)

    def is_taken(self, profile):
        return self.world.api.major < 10 and any(
            c.active_optimization_profile == profile for c in self.contexts
        )


class IExecutionContext(Behaviour):
    device_memory = profiler = None

    def __init__(self, engine):
        self._engine, self._world = engine, engine.world
        self.active_optimization_profile = -1 if engine.is_taken(0) else 0
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        engine.contexts.add(self)
        engine.world.contexts.add(self)

    def set_device_memory(self, pointer, size):
        self.device_memory = pointer

    def set_optimization_profile_async(self, profile, stream):
        if self._engine.is_taken(profile):
            return bool(self._world.fail(f"Profile {profile} has been chosen by another IExecutionContext"))
        self.active_optimization_profile, self._shapes = profile, {}
        return True

    def set_input_shape(self, name, shape):
        fixed = [self._engine.tensors[name].shape] * 3
        least, _, most = self._engine.profiles[self.active_optimization_profile].get(name, fixed)
        self._shapes = {**self._shapes, name: shape}
        return all(a <= size <= b for a, size, b in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def get_tensor_shape(self, name):
        sizes = {}
        for tensor in self._engine.network.inputs:
            for axis, size in enumerate(self._shapes[tensor.name]):
                dimension = tensor.get_dimension_name(axis)
                if dimension and sizes.setdefault(dimension, size) != size:
                    self._world.fail(f"Dimensions with name {dimension} must be equal")
                    return self._engine.tensors[name].shape
            if tensor.is_shape_tensor:
                values = _on_host(tensor, self._addresses[tensor.name]).tolist()
                sizes |= {f"{tensor.name}_{index}": size for index, size in enumerate(values)}
        tensor = self._engine.tensors[name]
        return tuple(sizes.get(tensor.get_dimension_name(i), size) for i, size in enumerate(tensor.shape))

    def execute_async_v3(self, stream):
        device, shapes, addresses = self._world.device, self._shapes, dict(self._addresses)
        device.view(self.device_memory, SCRATCH, np.uint8)
        if device.streams[stream].recording is not None and not self._world.capturable:
            return bool(self._world.fail("operation not permitted when stream is capturing"))
        self._world.profiles_used.append(self.active_optimization_profile)
        context, engine = weakref.ref(self), self._engine

        def work():
            assert context()._shapes is shapes, "the context changed shape under queued or recorded work"
            _compute(engine, shapes, addresses, context()._allocators)

        device.queue(stream, work, self._world.compute_ms(engine))
        if self._allocators or self.profiler:
            device.synchronize(stream)
        for layer in engine.network.layers if self.profiler else ():
            self.profiler.report_layer_time(layer.name, self._world.layer_ms(engine, layer))
        return True


def _on_host(tensor, address):
    return np.frombuffer(
        ctypes.string_at(address, tensor.shape[0] * numpy_type(tensor).itemsize), numpy_type(tensor)
    )


def _compute(engine, shapes, addresses, allocators):
    device, wanted = engine.world.device, {value.name: value.type for value in engine.session.get_inputs()}
    feed = {
        t.name: _on_host(t, addresses[t.name])
        if t.is_shape_tensor
        else device.view(addresses[t.name], shapes[t.name], numpy_type(t))
        for t in engine.network.inputs
    }
    feed = {
        name: array.astype(np.int64) if "int64" in wanted[name] else array for name, array in feed.items()
    }
    for tensor, value in zip(engine.network.outputs, engine.session.run(None, feed), strict=True):
        value, address = value.astype(numpy_type(tensor)), addresses.get(tensor.name)
        if allocator := allocators.get(tensor.name):
            address = allocator.reallocate_output(tensor.name, 0, value.nbytes, 256)
            allocator.notify_shape(tensor.name, value.shape)
        device.view(address, value.shape, value.dtype)[...] = value
