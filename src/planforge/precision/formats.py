"""What the project file says about precision."""

from typing import Annotated, Literal

from planforge.runtime.messages import Device
from planforge.settings import OneOrMore, Settings

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
Quantization = Literal["qdq", "cache"]
"""How ranges reach TensorRT: as Q/DQ nodes in the graph, or as a calibration cache beside it."""

TypingMode = Literal["auto", "strong", "weak"]
"""Where TensorRT takes precision from: the graph's own types, or builder flags and pinned nodes."""

QUANTIZED: tuple[Precision, ...] = ("int8", "fp8")


class KeepFp32(Settings):
    """Nodes that stay in FP32, whatever the variant's precision."""

    op_types: Annotated[tuple[str, ...], OneOrMore] = ()
    """ONNX op types, such as Softmax."""
    names: Annotated[tuple[str, ...], OneOrMore] = ()
    """Node names, in which `*` and `?` are wildcards. Each must match at least one node."""


def needs_ranges(precision: Precision, operators: dict[str, int]) -> bool:
    """Whether a model with these `Signature.operators` must be calibrated. One with Q/DQ has its scales."""
    return precision in QUANTIZED and "DequantizeLinear" not in operators


def first_typing(device: Device) -> TypingMode:
    """What `typing: auto` starts with.

    Early parsers of TensorRT 10 put FP32 constants into strongly typed FP16 layers, and on an Orin even 10.16
    fails on INT8 with FP16 scales (NVIDIA/TensorRT#4832). From 10.12 on, NVIDIA deprecates weak typing.
    """
    found, abilities = device.fingerprint, device.abilities
    doubtful = found.is_jetson or found.release < (10, 12) or not abilities.strong_typing
    return "weak" if abilities.weak_typing and doubtful else "strong"
