"""Seeded random networks through every conversion, and converted graphs through real TensorRT-RTX."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.graph.io.files import save, to_bytes
from planforge.precision.convert import convert
from planforge.precision.formats import KeepFp32
from planforge.precision.recipe import Recipe
from planforge.runtime.messages import Network
from tests.precision.helpers import (
    WEAK,
    branching,
    calibrated,
    fidelity,
    interface,
    layer_norm,
    mobile,
    profile_of,
    random_network,
    specialised,
)
from tests.runtime.requests import Bench
from tests.support import models

LEAST_DB = {"fp16": 45, "bf16": 28, "int8": 15, "fp8": 15}
NETWORKS = {
    "classifier": models.classifier,
    "detector": models.detector,
    "tokens": lambda: models.token_classifier(masked=-1e12),
    "top_k": lambda: models.extractor(top_k=8),
    "layer_norm": layer_norm,
    "mobile": mobile,
    "branching": branching,
    **{f"random{seed}": lambda seed=seed: random_network(seed) for seed in range(3)},
}


@pytest.mark.parametrize("seed", range(12))
def test_every_conversion_is_valid_faithful_and_repeatable(seed):
    model = specialised(random_network(seed))
    before = to_bytes(model)
    names = [node.name for node in model.graph]
    kept = np.random.default_rng(seed).choice(names, 2).tolist()
    strong = calibrated(model, keep_fp32=KeepFp32(names=kept))
    recipes = [replace(strong, precision=precision) for precision in LEAST_DB]
    recipes += [
        replace(strong, abilities=WEAK, quantization=way, fp16=bool(seed % 2)) for way in ("qdq", "cache")
    ]
    for recipe in recipes:
        converted = convert(model, recipe)
        onnx.checker.check_model(ir.to_proto(converted.model), full_check=True)
        assert interface(converted.model) == interface(model)
        assert sum(converted.summary.shares.values()) == pytest.approx(1, abs=1e-5)
        assert {lift.node for lift in converted.summary.lifted if lift.to == "fp32"} >= set(kept)
        assert fidelity(model, converted) > LEAST_DB[recipe.precision]
        assert to_bytes(converted.model) == to_bytes(convert(model, recipe).model)
        for node in converted.model.graph:
            if node.op_type == "DequantizeLinear":
                assert "Cast" not in {user.op_type for user in node.successors()}
    assert to_bytes(model) == before


@pytest.fixture
def rtx(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    return Bench(tmp_path, "rtx")


def build(rtx, model, converted):
    network = Network(save(converted.model, rtx.path()), (profile_of(model),))
    built = rtx.build(network, converted.typing, compute_capabilities=rtx_capability(rtx))
    assert [(spec.name, spec.dtype) for spec in built.inputs + built.outputs] == [
        (name, dtype.numpy().name) for name, dtype in interface(model)
    ]


def rtx_capability(rtx):
    """Without a GPU, one generation that has every type."""
    return () if rtx.device.fingerprint.gpu else ("8.9",)


@pytest.mark.parametrize("precision", LEAST_DB)
@pytest.mark.parametrize("network", NETWORKS)
def test_tensorrt_builds_it(rtx, network, precision):
    if precision not in rtx.device.abilities.precisions:
        pytest.skip(f"this TensorRT-RTX has no {precision}")
    model = specialised(NETWORKS[network]())
    build(rtx, model, convert(model, calibrated(model, precision, rtx.device.abilities)))


def test_tensorrt_builds_a_model_with_its_own_qdq_in_fp16(rtx):
    if "int8" not in rtx.device.abilities.precisions:
        pytest.skip("this TensorRT-RTX has no int8")
    model = specialised(models.classifier())
    trained = convert(model, calibrated(model, abilities=WEAK)).model
    build(rtx, model, convert(trained, Recipe("int8", rtx.device.abilities)))
