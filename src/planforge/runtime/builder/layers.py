"""Reading an engine's layers, their precision and their ONNX nodes out of the inspector's JSON."""

from __future__ import annotations

import json
import re
from typing import Any, Collection

from planforge.runtime.messages import Layer

SIDE_BY_SIDE = " || "
"""Joins the names of convolutions that TensorRT has merged, or that planforge has."""

_METADATA_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x00-\x1f]|\[ONNX Layer: |$)")
_FUSION = re.compile(r" \+ | \|\| |, |PWN\(|\{ForeignNode\[|\.\.\.|\]\}$|\)+(?=$|, | \+ )")
_PRECISIONS = {  # narrowest first
    "fp8": re.compile(r"fp8|e4m3"),
    "int8": re.compile(r"int8"),
    "bf16": re.compile(r"bf16|bfloat16"),
    "fp16": re.compile(r"fp16|half"),
    "fp32": re.compile(r"fp32|float"),
}


def nodes_in_metadata(metadata: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_METADATA_NODE.findall(metadata)))


def read_layers(
    information: str, node_names: Collection[str], inputs: Collection[str] = ()
) -> tuple[Layer, ...]:
    """Parse the inspector's JSON. Without detailed profiling verbosity, it has only the layers' names."""
    try:
        entries = json.loads(information, strict=False).get("Layers", [])
    except ValueError:  # the inspector does not escape every name
        return ()
    known = set(_unmerged(node_names))
    return tuple(
        _layer({"Name": entry} if isinstance(entry, str) else entry, known, inputs) for entry in entries
    )


def _unmerged(names: Collection[str]) -> tuple[str, ...]:
    return tuple(part for name in names for part in name.split(SIDE_BY_SIDE))


def _layer(entry: dict[str, Any], node_names: Collection[str], inputs: Collection[str]) -> Layer:
    name = entry.get("Name", "")
    nodes = _unmerged(nodes_in_metadata(entry.get("Metadata", "")))
    if not nodes:  # 8.5 has no metadata, but joins the names of the layers that it fuses
        nodes = tuple(dict.fromkeys(part for part in (name, *_FUSION.split(name)) if part in node_names))
    reads_input = any(tensor.get("Name") in inputs for tensor in entry.get("Inputs", []))
    return Layer(name, entry.get("LayerType", ""), _precision(entry), nodes, reads_input)


def _precision(entry: dict[str, Any]) -> str | None:
    """The narrowest type among a layer's inputs. With dynamic shapes, 8.x gives only that of its weights."""
    kind = entry.get("LayerType")
    # Myelin and DLA nodes hold many layers, and a generated kernel with a cast mixes types.
    if kind in ("Myelin", "DLA") or (kind == "kgen" and re.search("Cast|Etc", entry.get("Name", ""))):
        return None
    inputs = [
        tensor.get("Format/Datatype") or tensor.get("Datatype", "") for tensor in entry.get("Inputs", [])
    ]
    weights = entry.get("Weights")
    if isinstance(weights, dict) and weights.get("Count"):  # a second input is then only a residual
        return _narrowest(inputs[:1]) or _narrowest([weights.get("Type", "")])
    return _narrowest(inputs)


def _narrowest(types: list[str]) -> str | None:
    text = " ".join(types).lower()
    return next((precision for precision, sign in _PRECISIONS.items() if sign.search(text)), None)


def why_not_on_dla(layers: Collection[Layer]) -> str | None:
    """None if any layer runs on the DLA. Those show as foreign nodes, as do the GPU's Myelin layers."""
    on_dla = (
        "DLA" in layer.kind.upper() or ("{ForeignNode" in layer.name and layer.kind != "Myelin")
        for layer in layers
    )
    if any(on_dla) or not any(layer.name for layer in layers):
        return None
    return "`dla_core` is set, but TensorRT put every layer on the GPU"
