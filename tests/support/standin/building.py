"""The builder's side of the stand-in TensorRT. A plan is a real header, the profiles, and the ONNX model."""

import json
import struct

import numpy as np
import onnx

from tests.support.standin.strict import Behaviour

TYPES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF"}
LAYERS = {
    "Conv": "CONVOLUTION",
    "Softmax": "SOFTMAX",
    "Shape": "SHAPE",
    "NonZero": "NON_ZERO",
    "Cast": "IDENTITY",
    "QuantizeLinear": "QUANTIZE",
    "DequantizeLinear": "DEQUANTIZE",
}
UNSUPPORTED = {"Det", "DFT", "Unique"}
DISOWNED = {"NonZero"}
TIMINGS = b"timings:"


class ITensor(Behaviour):
    is_shape_tensor = False

    def __init__(self, world, value):
        kind = value.type.tensor_type
        name = TYPES[kind.elem_type or 1]
        self.name, self._dims = value.name, kind.shape.dim
        self.dtype = world.enum("DataType", "INT32" if name == "INT64" and world.api.major < 10 else name)
        self.shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in self._dims)

    def get_dimension_name(self, index):
        return self._dims[index].dim_param


class ILayer(Behaviour):
    precision = None

    def __init__(self, world, node, tensors):
        self.name, self.metadata = node.name, f"[ONNX Layer: {node.name}]"
        self.type = world.enum("LayerType", LAYERS.get(node.op_type, "ELEMENTWISE"))
        self.inputs, self.outputs = (
            [tensors.get(name) for name in node.input],
            [tensors[n] for n in node.output],
        )
        self.num_inputs, self.num_outputs = len(self.inputs), len(self.outputs)
        self.get_input, self.get_output = self.inputs.__getitem__, self.outputs.__getitem__
        self.output_types = {}
        self.set_output_type = self.output_types.__setitem__


class INetworkDefinition(Behaviour):
    def __init__(self, world, flags):
        kinds = world.api.enums["NetworkDefinitionCreationFlag"]
        self.named_flags = {kind.name for kind in kinds if flags & 1 << kind}
        assert world.api.major >= 10 or "EXPLICIT_BATCH" in self.named_flags
        self.strong = world.api.major >= 11 or "STRONGLY_TYPED" in self.named_flags

    def load(self, world, model):
        self.model, graph = model, onnx.shape_inference.infer_shapes(model).graph
        untyped = [onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output]
        tensors = {
            v.name: ITensor(world, v) for v in (*untyped, *graph.value_info, *graph.input, *graph.output)
        }
        self.inputs, self.outputs = (
            [tensors[v.name] for v in values] for values in (graph.input, graph.output)
        )
        for node in graph.node:
            if node.op_type == "ConstantOfShape" and node.input[0] in tensors:
                tensors[node.input[0]].is_shape_tensor = True
        self.layers = [ILayer(world, node, tensors) for node in graph.node]
        self.num_inputs, self.num_outputs, self.num_layers = map(
            len, (self.inputs, self.outputs, self.layers)
        )
        self.get_input, self.get_output = self.inputs.__getitem__, self.outputs.__getitem__
        self.get_layer = self.layers.__getitem__


class ParserError(Behaviour):
    def __init__(self, index, node):
        self.desc, self.func = lambda: f"No importer registered for op: {node.op_type}", lambda: "parseNode"
        self.node, self.node_name, self.node_operator = lambda: index, lambda: node.name, lambda: node.op_type


class OnnxParser(Behaviour):
    def __init__(self, world, network):
        self._world, self._network = world, network
        self.set_flag = world.parser_flags.append

    def supports_operator(self, name):
        return _parses(name) and not (self._world.api.major == 8 and name in DISOWNED)

    def parse_from_file(self, path):
        model, creators = onnx.load(path), {creator.name for creator in self._world.creators()}
        refused = self._world.refuses_node
        errors = [
            ParserError(index, node)
            for index, node in enumerate(model.graph.node)
            if refused(node, self._network) or (not _parses(node.op_type) and node.op_type not in creators)
        ]
        self.num_errors, self.get_error = len(errors), errors.__getitem__
        self._network.load(self._world, model)
        return not errors


def _parses(op_type):
    return (onnx.defs.has(op_type) and op_type not in UNSUPPORTED) or op_type == "TRT_Scale"


class IOptimizationProfile(Behaviour):
    def __init__(self):
        self.shapes = {}

    def set_shape(self, name, *shapes):
        self.shapes[name] = shapes

    def set_shape_input(self, name, *values):
        self.shapes[f"values of {name}"] = values


class ITimingCache(Behaviour):
    """A header line, then a line for each layer that was timed."""

    def __init__(self, content):
        self.header, *entries = content.splitlines() or [b""]
        self.entries = set(entries)

    def combine(self, other, ignore_mismatch):
        if ignore_mismatch or other.header == self.header:
            self.entries |= other.entries
        return False  # as 8.5 does, either way

    def serialize(self):
        return memoryview(b"".join(line + b"\n" for line in (self.header, *sorted(self.entries))))


class IBuilderConfig(Behaviour):
    builder_optimization_level, max_aux_streams, avg_timing_iterations = 3, -1, 1
    int8_calibrator = progress_monitor = algorithm_selector = timings = calibration_profile = DLA_core = None

    def __init__(self, world):
        self._world = world
        self.named_flags, self.profiles, self.pools, self.sources = {"TF32"}, [], {}, 0b11111
        self.set_flag = lambda flag: self.named_flags.add(flag.name)
        self.clear_flag = lambda flag: self.named_flags.discard(flag.name)
        self.set_quantization_flag = self.set_flag
        self.set_memory_pool_limit = lambda pool, size: self.pools.update({pool.name: size})
        self.get_tactic_sources = lambda: self.sources

    def set_tactic_sources(self, sources):
        self.sources = sources
        return True

    def add_optimization_profile(self, profile):
        self.profiles.append(profile.shapes)
        return len(self.profiles) - 1

    def set_calibration_profile(self, profile):
        self.calibration_profile = profile.shapes
        return True

    def create_timing_cache(self, content):
        if content and not content.startswith(TIMINGS):
            return self._world.fail("Serialization assertion failed")
        return ITimingCache(content if content.endswith(b"\n") else self._world.timings)  # as 8.5 does

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache.header != self._world.timings and not ignore_mismatch:
            return bool(self._world.fail("Timing cache header mismatch"))
        if self.timings:  # 8.5 clears the cache that it has, then combines
            self.timings.entries.clear()
            return self.timings.combine(cache, ignore_mismatch)
        self.timings = cache
        return True


class Builder(Behaviour):
    def __init__(self, world):
        world.device.require_context()
        self._world, self.num_DLA_cores = world, world.dla_cores
        self.create_network = lambda flags: INetworkDefinition(world, flags)
        self.create_builder_config = lambda: IBuilderConfig(world)
        self.create_optimization_profile = IOptimizationProfile

    def build_serialized_network(self, network, config):
        world = self._world
        world.network, world.config = network, config
        assert not (network.strong and config.named_flags & {"FP16", "INT8", "BF16", "FP8"})
        if config.int8_calibrator and not self._calibrate(network, config):
            return world.fail("Calibration failure occurred with no scaling factors detected")
        quantized = any(layer.type.name == "QUANTIZE" for layer in network.layers)
        if quantized and world.api.major == 8 and "OBEY_PRECISION_CONSTRAINTS" in config.named_flags:
            return world.fail("filterQDQFormats: Assertion !n->candidateRequirements.empty() failed")
        if network.strong in world.failing_typings:
            return world.fail("Could not infer output types for operation: dequantize")
        if world.build_error or self._is_called_off(config):
            return world.fail(world.build_error or "The build was cancelled")
        world.optimised += 1
        if config.timings:
            flags = sorted(config.named_flags)
            config.timings.entries |= {f"{layer.name} {flags}".encode() for layer in network.layers}
        on_dla = config.DLA_core is not None and world.dla_takes_layers
        settings = {"profiles": config.profiles, "half": "FP16" in config.named_flags, "dla": on_dla}
        level = getattr(config, "builder_optimization_level", None)
        settings |= {"flags": sorted(config.named_flags), "level": level}
        settings = json.dumps(settings).encode()
        return memoryview(
            world.header + struct.pack("<I", len(settings)) + settings + network.model.SerializeToString()
        )

    def _is_called_off(self, config):
        if config.progress_monitor:
            config.progress_monitor.phase_start("Building engine", None, 2)
            go_on = config.progress_monitor.step_complete("Building engine", 0)
            config.progress_monitor.phase_finish("Building engine")
            return not go_on
        refuses = config.algorithm_selector and not config.algorithm_selector.select_algorithms(None, [None])
        return refuses and "REJECT_EMPTY_ALGORITHMS" in config.named_flags

    def _calibrate(self, network, config):
        """As the real one does, it ignores another version's cache and takes an exception for the end."""
        calibrator, world = config.int8_calibrator, self._world
        minmax = isinstance(calibrator, world.api.callbacks["IInt8MinMaxCalibrator"])
        header = world.cache_header("MinMaxCalibration" if minmax else "EntropyCalibration2")
        if (calibrator.read_calibration_cache() or b"").startswith(header):
            return True
        assert calibrator.get_batch_size() == 1
        shapes = config.calibration_profile or config.profiles[0]
        while pointers := _quietly(calibrator.get_batch, [tensor.name for tensor in network.inputs]):
            world.batches.append(
                {
                    tensor.name: world.device.view(pointer, shapes[tensor.name][1], numpy_type(tensor)).copy()
                    for tensor, pointer in zip(network.inputs, pointers, strict=True)
                }
            )
        if world.batches:
            calibrator.write_calibration_cache(memoryview(header + b"x: 3c010204\n"))
        return bool(world.batches)


def _quietly(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return None


def numpy_type(tensor):
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(tensor.dtype.name, tensor.dtype.name.lower()))
