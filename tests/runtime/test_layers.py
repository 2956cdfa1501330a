"""The entries have the form of the inspector's JSON in TensorRT 8.5.2 and TensorRT-RTX 1.5."""

import json

import pytest

from planforge.runtime.builder.layers import read_layers
from planforge.runtime.messages import Layer

NODES = {"conv", "relu", "add", "a, b", "sigmoid", "mul"}


def read(*entries):
    return read_layers(json.dumps({"Layers": entries}), NODES)


def tensors(key, *types):
    return [{key: kind} for kind in types]


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("conv + add + relu", ("conv", "add", "relu")),
        ("weights + weights_q + conv || add", ("conv", "add")),
        ("conv + PWN(PWN(sigmoid), mul)", ("conv", "sigmoid", "mul")),
        ("{ForeignNode[sigmoid...mul]}", ("sigmoid", "mul")),
        ("a, b", ("a, b",)),
        ("Reformatting CopyNode for Input Tensor 0 to conv", ()),
    ],
)
def test_without_metadata_nodes_come_from_the_fused_name(name, nodes):
    assert read({"Name": name})[0].nodes == nodes


def test_metadata_names_the_nodes():
    entry = {
        "Name": "k",
        "Metadata": "[ONNX Layer: /stem/Conv]\x1f[ONNX Layer: x[0]]\x1e[ONNX Layer: /stem/Conv]",
    }
    assert read(entry)[0].nodes == ("/stem/Conv", "x[0]")


@pytest.mark.parametrize(
    ("entry", "precision"),
    [
        ({"Inputs": tensors("Format/Datatype", "Row major linear FP32")}, "fp32"),
        (
            {
                "Inputs": tensors(
                    "Format/Datatype", "Thirty-two wide channel vectorized row major Int8 format"
                )
            },
            "int8",
        ),
        (
            {"Inputs": tensors("Format/Datatype", "FP16 format", "Int8 format"), "Weights": {"Count": 9}},
            "fp16",
        ),
        (
            {
                "Inputs": tensors("Format/Datatype", "N/A due to dynamic shapes"),
                "Weights": {"Type": "Float", "Count": 144},
            },
            "fp32",
        ),
        ({"Inputs": tensors("Format/Datatype", "N/A due to dynamic shapes")}, None),
        ({"LayerType": "Myelin", "Inputs": tensors("Format/Datatype", "Row major linear FP32")}, None),
        ({"LayerType": "correlation", "Inputs": tensors("Datatype", "BFloat16")}, "bf16"),
        ({"LayerType": "kgen", "Name": "__myl_Mean", "Inputs": tensors("Datatype", "Half")}, "fp16"),
        ({"LayerType": "kgen", "Name": "__myl_CastMeanCast", "Inputs": tensors("Datatype", "Half")}, None),
        ({"Inputs": tensors("Datatype", "Int64")}, None),
    ],
)
def test_a_precision_is_given_only_where_it_shows(entry, precision):
    assert read(entry)[0].precision == precision


def test_without_detail_layers_are_bare_names():
    assert read("conv + relu") == (Layer("conv + relu", "", None, ("conv", "relu")),)
