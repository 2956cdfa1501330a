"""The table of precisions, and the project file's settings for them.

The planner imports this module, so it must import neither NumPy nor ONNX.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from planforge.accuracy.settings import DefaultGates
from planforge.runtime.messages import Device
from planforge.settings import OneOrMore, Settings


@dataclass(frozen=True)
class PrecisionFormat:
    """What the converter, the planner and the reports need to know about one precision."""

    onnx_type: str
    """Its name in ONNX's `TensorProto.DataType`, from which its width and its greatest value follow."""
    gates: DefaultGates
    colour: str
    """Its colour in the reports' plots."""
    least_opset: int = 13
    """A graph is raised to this opset, or as near to it as the target's parser allows."""
    uses_qdq: bool = False
    """Whether layers get it through Q/DQ nodes. Otherwise their tensors are cast to it."""
    needs_ranges: bool = False
    """Whether its activations need calibrated ranges. Q/DQ nodes without ranges quantize only weights."""
    uses_statistics: bool = False
    """Whether conversion reads the magnitudes seen on calibration data, to find what would overflow FP16."""
    from_cache: bool = False
    """Whether a weakly typed TensorRT can build it from a calibration cache, without Q/DQ nodes."""
    on_dla: bool = False
    channel_multiple: int | None = None
    """If set, its convolutions must be 2D and ungrouped, with channel counts that are multiples of this."""


# A new precision also needs its least compute capability in runtime/tensorrt/compat.py, and the engine
# inspector's name for it in runtime/builder/layers.py: the runtime ships alone and cannot import this table.
FORMATS = {
    # FP32's gates leave room for TF32, which TensorRT uses by default and which rounds as FP16 does.
    "fp32": PrecisionFormat("FLOAT", DefaultGates(35.0, 0.99, 0.005), "#64748b"),
    "fp16": PrecisionFormat(
        "FLOAT16", DefaultGates(30.0, 0.98, 0.005), "#0072b2", uses_statistics=True, on_dla=True
    ),
    "bf16": PrecisionFormat("BFLOAT16", DefaultGates(20.0, 0.95, 0.01), "#56b4e9", least_opset=22),
    "int8": PrecisionFormat(
        "INT8",
        DefaultGates(15.0, 0.90, 0.02),
        "#e69f00",
        uses_qdq=True,
        needs_ranges=True,
        uses_statistics=True,
        from_cache=True,
        on_dla=True,
    ),
    "fp8": PrecisionFormat(
        "FLOAT8E4M3FN",
        DefaultGates(15.0, 0.90, 0.02),
        "#009e73",
        least_opset=19,
        uses_qdq=True,
        needs_ranges=True,
        uses_statistics=True,
        channel_multiple=16,
    ),
}
WITH_QDQ = tuple(name for name, each in FORMATS.items() if each.uses_qdq)
WITH_RANGES = tuple(name for name, each in FORMATS.items() if each.needs_ranges)

AUTO = "auto"
"""What a variant asks for to have the fastest precision chosen on its target."""

if TYPE_CHECKING:  # a type checker cannot read a Literal out of the table
    Precision = str
    AskedPrecision = str
else:
    Precision = Literal[tuple(FORMATS)]
    AskedPrecision = Literal[(*FORMATS, AUTO)]

Quantization = Literal["qdq", "cache"]
"""How ranges reach TensorRT: as Q/DQ nodes in the graph, or as a calibration cache beside it."""

Placement = Literal["fused", "inputs"]
"""Where Q/DQ nodes go: wherever they keep the ops between two layers quantized, or only before layers."""

TypingMode = Literal["auto", "strong", "weak"]
"""Where TensorRT takes precision from: the graph's own types, or builder flags and pinned nodes."""


class KeepFp32(Settings):
    """Nodes that stay in FP32, whatever the variant's precision."""

    op_types: Annotated[tuple[str, ...], OneOrMore] = ()
    """ONNX op types, such as Softmax."""
    names: Annotated[tuple[str, ...], OneOrMore] = ()
    """Node names, in which `*` and `?` are wildcards. Each must match at least one node."""


class KeepFp16(KeepFp32):
    """Layers that are not quantized."""


def named_where(holds: Callable[[PrecisionFormat], bool]) -> str:
    """The precisions that meet a condition, for a message: "FP16 and INT8"."""
    return " and ".join(name.upper() for name, each in FORMATS.items() if holds(each))


def needs_ranges(precision: Precision, operators: dict[str, int]) -> bool:
    """Whether a model must be calibrated. One whose `operators` include Q/DQ brings its own scales."""
    return precision in WITH_RANGES and "DequantizeLinear" not in operators


def first_typing(device: Device) -> TypingMode:
    """What `typing: auto` starts with.

    Early parsers of TensorRT 10 put FP32 constants into strongly typed FP16 layers, and on an Orin even 10.16
    fails on INT8 with FP16 scales (NVIDIA/TensorRT#4832). From 10.12 on, NVIDIA deprecates weak typing.
    """
    found, abilities = device.fingerprint, device.abilities
    strong_is_risky = found.is_jetson or found.release < (10, 12) or not abilities.strong_typing
    return "weak" if abilities.weak_typing and strong_is_risky else "strong"
