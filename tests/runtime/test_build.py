"""Probing and building on TensorRT 8.5 to 11, over the stand-ins."""

import sys

import numpy as np
import pytest

from planforge.runtime.builder.precisions import warn_of_lost_pins
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Fingerprint, Layer, TensorSpec, Typing
from planforge.runtime.tensorrt import compat
from planforge.runtime.tensorrt.header import read_header
from tests.runtime.requests import AFFINE_PROFILES, affine, convolution
from tests.support import models
from tests.support.exercises import check, query
from tests.support.standin.world import on

WEAK = ("8.5", "8.6", "10.3", "10.16")


def test_abilities_are_those_of_the_version(bench, world):
    abilities, major = bench.device.abilities, world.api.major
    assert (abilities.weak_typing, abilities.strong_typing) == (major < 11, major >= 10)
    assert abilities.precisions == (
        ("fp32", "fp16", "int8") if major == 8 else ("fp32", "fp16", "bf16", "int8")
    )
    assert (abilities.max_opset == 17) == (major == 8)
    assert "NonZero" in abilities.operators
    assert "Det" not in abilities.operators
    assert abilities.plugin_creators == ("EfficientNMS_TRT",)


@on("10.3")
def test_a_jetson_is_known_by_its_model_and_release(bench, world, tmp_path):
    world.dla_cores = 2
    for name, text in {
        "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n",
        "var/lib/nvpmodel/status": "pmode:0002",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >\n",
    }.items():
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert bench.device.fingerprint == Fingerprint(
        "tensorrt", "10.3.0", "12.6", "Orin", "8.7", "NVIDIA Jetson AGX Orin Developer Kit", "36.4.3"
    )
    assert (bench.device.power_mode, bench.device.cuda_binding) == ("MODE_30W", "pycuda")
    assert bench.device.abilities.dla_cores == 2


@on("8.5", "11.4")
def test_tensorrt_without_a_gpu_says_so(bench, world):
    world.device.count = 0
    with pytest.raises(PlanforgeError, match=r"works only on a GPU, but the CUDA driver sees no GPU.*rtx"):
        bench.build(bench.network(convolution()))


@on("8.5")
def test_jetpack_4_is_refused(bench, world):
    sys.modules["tensorrt"].__version__ = "8.2.1.9"
    with pytest.raises(PlanforgeError, match=r"8\.2\.1\.9 is too old.*JetPack 5\.1"):
        compat.load()
    assert not compat.tensorrt_available()


def test_an_engine_is_built_and_run_with_its_own_types(bench, world):
    built = bench.build(bench.network(affine(), AFFINE_PROFILES))
    integers = "int32" if world.api.major == 8 else "int64"
    assert built.inputs == (TensorSpec("x", "float32", ("batch", 4)), TensorSpec("ids", integers, ("batch",)))
    assert read_header(built.engine).why_incompatible(bench.device.fingerprint) is None
    assert Layer("add", "Convolution", "fp32", ("add",)) in built.layers
    assert world.config.profiling_verbosity is world.api.enums["ProfilingVerbosity"].DETAILED
    feeds = [query(batch) for batch in (1, 64, 4, 5)]
    for feed, outputs in zip(
        feeds, bench.infer(built, [{**f, "x": f["x"].astype(np.float64)} for f in feeds]), strict=True
    ):
        check(feed, outputs)
    assert world.device.held() == {}


@on("10.3", "10.16", "11.4")
def test_strong_typing_is_asked_for_by_its_bit(bench, world):
    bench.build(bench.network(convolution()), Typing(strong=True))
    assert world.network.named_flags == {"STRONGLY_TYPED"}


@on("8.6", "11.4")
def test_a_typing_that_the_version_lacks_is_refused(bench, world):
    with pytest.raises(InputError, match="typing, which TensorRT"):
        bench.build(bench.network(convolution()), Typing(strong=world.api.major == 8))


@on(*WEAK)
def test_pinned_nodes_are_held_to_their_precision(bench, world):
    typing = Typing(False, ("fp16", "int8"), fp32_nodes=("sum", "cast", "gone"), fp16_nodes=("add",))
    built = bench.build(bench.network(affine(), AFFINE_PROFILES), typing)
    held = {layer.name: layer.precision.name for layer in world.network.layers if layer.precision is not None}
    assert held == {"sum": "FLOAT", "add": "HALF"}
    assert [layer.name for layer in world.network.layers if layer.output_types] == ["sum"]
    assert {"FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"} <= world.config.named_flags
    assert [warning for warning in built.warnings if "gone" in warning]


@on(*WEAK)
def test_a_node_can_be_pinned_beside_quantized_ones(bench, world):
    net, scale, zero = models.Builder(), np.float32(0.1), np.int8(0)
    x = net.op("Tanh", net.input("x", [1, 16, 8, 8]), name="pinned")
    net.conv(
        net.op("DequantizeLinear", net.op("QuantizeLinear", x, scale, zero), scale, zero), 16, 16, out="y"
    )
    network = bench.network(net.model(y=[1, 16, 8, 8]))
    bench.build(network, Typing(False, ("fp16", "int8"), fp32_nodes=("pinned",)))
    assert [layer.name for layer in world.network.layers if layer.precision is not None] == ["pinned"]
    assert "PREFER_PRECISION_CONSTRAINTS" in world.config.named_flags


@on("8.5")
def test_a_pinned_node_that_ended_up_in_an_int8_layer_is_named(world):
    log = compat.load("tensorrt").log
    layers = [
        Layer("", "CaskConvolution", "int8", ("conv", "sum")),
        Layer("", "Reformat", "int8", ("softmax",)),
        Layer("", "SoftMax", "fp32", ("softmax",)),
    ]
    warn_of_lost_pins(Typing(False, ("int8",), fp32_nodes=("sum", "softmax")), layers, log)
    assert [warning.partition(",")[0] for warning in log.warnings] == ["TensorRT fused sum into INT8 layers"]


@on("8.5")
@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("No implementation of layer /norm/Div obeys the requested constraints.", True),
        ("No implementation of layer w + w_q/QuantizeLinear + /Conv obeys the requested constraints.", False),
        ("Missing scale and zero-point for tensor features, expect fall back to non-int8", True),
        ("Missing scale and zero-point for tensor (Unnamed Layer* 15) [Constant]_output, expect", False),
    ],
)
def test_only_warnings_that_a_user_can_act_on_are_kept(world, message, kept):
    trt = compat.load("tensorrt")
    trt.log.logger.log(2, message)  # the severity of a warning
    assert trt.log.warnings == [message] * kept


@on("8.6", "10.3")
def test_a_precision_that_the_gpu_lacks_is_refused(bench):
    with pytest.raises(InputError, match="no fp8 on the Orin"):
        bench.build(bench.network(convolution()), Typing(False, ("fp8",)))


def test_builder_settings_arrive_or_are_warned_of(bench, world):
    built = bench.build(
        bench.network(convolution()),
        workspace=1 << 31,
        optimization_level=5,
        aux_streams=0,
        timing_iterations=4,
        tf32=False,
        sparsity=True,
        profiling_verbosity="none",
        tactic_sources=("-cudnn", "-jit_convolutions"),
    )
    config, old, new = world.config, world.api.version.startswith("8.5"), world.api.major == 11
    assert (config.pools, config.avg_timing_iterations) == ({"WORKSPACE": 1 << 31}, 4)
    assert (config.named_flags, config.profiling_verbosity.name) == ({"SPARSE_WEIGHTS"}, "NONE")
    assert (config.builder_optimization_level, config.max_aux_streams) == ((3, -1) if old else (5, 0))
    assert not config.sources & 1 << world.enum("TacticSource", "JIT_CONVOLUTIONS")
    warned = [warning.split("`")[1] for warning in built.warnings]
    assert warned == ["optimization_level: 5", "aux_streams: 0"] * old + ["tactic_sources: -cudnn"] * new


@on("8.6", "10.3", "10.16", "11.4")
def test_an_engine_can_be_version_and_hardware_compatible(bench, world):
    bench.build(bench.network(convolution()), version_compatible=True, hardware_compatibility="ampere_plus")
    assert "VERSION_COMPATIBLE" in world.config.named_flags
    assert world.config.hardware_compatibility_level.name == "AMPERE_PLUS"
    assert [flag.name for flag in world.parser_flags] == ["NATIVE_INSTANCENORM"]


@pytest.mark.parametrize(
    ("world", "options", "message"),
    [
        ("8.5", {"version_compatible": True}, "no `version_compatible`"),
        ("8.5", {"hardware_compatibility": "ampere_plus"}, "no `hardware_compatibility: ampere_plus`"),
        ("10.3", {"hardware_compatibility": "same_compute_capability"}, "no `hardware_compatibility: same"),
        ("11.4", {"tactic_sources": ("+cudnn",)}, r"no `tactic_sources: \+cudnn`"),
        ("10.3", {"tactic_sources": ("cudnn",)}, "Unknown tactic source"),
        ("10.16", {"dla_core": 0}, "sees 0 DLA cores"),
        ("10.3", {"compute_capabilities": ("8.9",)}, "only for the GPU that it runs on"),
    ],
    indirect=["world"],
)
def test_a_setting_that_would_change_the_engine_and_is_lacking_is_refused(bench, world, options, message):
    with pytest.raises(InputError, match=message):
        bench.build(bench.network(convolution()), **options)
    assert not world.optimised


@on("8.5", "10.3")
def test_the_dla_takes_fp16_with_gpu_fallback(bench, world):
    world.dla_cores, network = 2, bench.network(convolution())
    bench.build(network, Typing(False, ("fp16",)), dla_core=1)
    assert (world.config.default_device_type.name, world.config.DLA_core) == ("DLA", 1)
    assert "GPU_FALLBACK" in world.config.named_flags
    with pytest.raises(InputError, match="only in FP16 and INT8"):
        bench.build(network, dla_core=1)


def test_timing_caches_are_combined_but_for_those_that_do_not_fit(bench):
    network = bench.network(convolution())
    own, other = bench.build(network), bench.build(bench.network(affine(), AFFINE_PROFILES))
    (foreign := bench.path()).write_bytes(b"timings: of another GPU\nits layer\n")
    built = bench.build(
        network, timing_cache=foreign, more_caches=(own.timing_cache, foreign, other.timing_cache)
    )
    assert (built.warm, built.refused_caches, len(built.warnings)) == (True, (0, 2), 1)
    combined, *parts = (set(each.timing_cache.read_bytes().splitlines()) for each in (built, own, other))
    assert combined == set.union(*parts)


def test_a_timing_cache_is_reused_unless_damaged_or_foreign(bench):
    network = bench.network(convolution())
    cold = bench.build(network)
    assert (cold.warm, bench.build(network, timing_cache=cold.timing_cache).warm) == (False, True)
    content = cold.timing_cache.read_bytes()
    for spoiled in (content[:3], content[:-2], content.replace(b":", b": of another GPU ", 1), b""):
        (path := bench.path()).write_bytes(spoiled)
        built = bench.build(network, timing_cache=path)
        assert not built.warm
        assert ("warning", built.warnings[0]) in bench.reporter.lines
        assert built.timing_cache.read_bytes() == content
    assert not [line for line in bench.reporter.lines if line[0] == "error"]


def test_a_failed_build_carries_tensorrts_error_and_a_remedy(bench, world):
    world.build_error = "Could not find any implementation for node conv."
    with pytest.raises(PlanforgeError, match=r"(?s)implementation for node conv.*Raise `workspace`"):
        bench.build(bench.network(convolution()))
    assert ("error", world.build_error) in bench.reporter.lines


def test_an_op_that_does_not_parse_is_named(bench):
    net = models.Builder()
    net.op("Det", net.input("x", [2, 2]), out="y")
    with pytest.raises(InputError, match="op: Det"):
        bench.build(bench.network(net.model(y=[])))
