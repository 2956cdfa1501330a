import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.graph.io.files import save, to_bytes
from planforge.graph.nodes import dimensions
from planforge.graph.session import Session
from planforge.runtime.messages import ShapeRange


def fixed(**shapes):
    return [{name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}]


def small_feed(model):
    """Inputs that most models take. Integers are 0 or 1: ids or a mask."""
    random, feed = np.random.default_rng(0), {}
    for value in model.graph.inputs:
        sizes = enumerate(dimensions(value) or ())
        shape = [size if isinstance(size, int) else 64 if axis else 1 for axis, size in sizes]
        dtype = value.dtype or ir.DataType.FLOAT
        numbers = random.random(shape) if dtype.is_floating_point() else random.random(shape) < 0.8
        feed[value.name] = np.asarray(numbers).astype(dtype.numpy())
    return feed


def op_types(model):
    return [node.op_type for node in model.graph]


def tensors(model):
    return {value.name: value for node in model.graph for value in node.outputs}


def assert_same_results(before, after, feed):
    """Also holds `after` to ONNX's own checker, and its annotations to what it really computes."""
    onnx.checker.check_model(to_bytes(after), full_check=True)
    expected = Session(before, optimise=False).run(feed)
    exposed = after.clone()
    exposed.graph.outputs.extend(value for value in tensors(exposed).values() if not value.is_graph_output())
    results = Session(exposed, optimise=False).run(feed)
    assert [value.name for value in after.graph.outputs] == list(expected)
    for name, reference in expected.items():
        np.testing.assert_allclose(results[name], reference, rtol=1e-4, atol=1e-5, strict=True)
    for name, value in tensors(after).items():
        assert value.dtype.numpy() == results[name].dtype
        for said, size in zip(value.shape or results[name].shape, results[name].shape, strict=True):
            assert isinstance(said, ir.SymbolicDim) or said == size, name


def build_with_rtx(model, profiles, folder):
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(save(model, folder).onnx)), parser.get_error(0)
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        for name, span in ranges.items():
            profile.set_shape(name, span.min, span.opt, span.max)
        config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config)
