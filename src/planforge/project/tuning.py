"""Builder settings. A target, a model, a variant and an override may each give them; later wins."""

import re
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field

from planforge.precision.formats import KeepFp32, TypingMode
from planforge.runtime.messages import TACTIC_SOURCES, BuilderOptions
from planforge.settings import AnyCase, Count, OneOrMore, Settings, Size, also_written_as


def _tactic_source(value: str) -> str:
    change = value if value.startswith(("+", "-")) else f"+{value}"
    if change[1:] not in TACTIC_SOURCES:
        raise ValueError(
            f"{value!r} is not a tactic source; put - or + before one of {', '.join(TACTIC_SOURCES)}"
        )
    return change


def _capability(value: Any) -> str:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(value).lower())
    if not match:
        raise ValueError(f"{value!r} is not a compute capability; write it like 8.9")
    return f"{match[1]}.{match[2]}"


def _large_enough(size: int) -> int:
    if size < 1 << 20:
        raise ValueError(f"{size} bytes is too small a workspace; give a unit, as in 512MiB or 4GiB")
    return size


Capability = Annotated[str, also_written_as(str | float, _capability)]
_Hardware = Annotated[Literal["ampere_plus", "same_compute_capability"], AnyCase]
TacticSource = Annotated[str, AfterValidator(_tactic_source), AnyCase]


class Tuning(Settings):
    workspace: Annotated[Size, AfterValidator(_large_enough)] | None = None
    """The most GPU memory that a layer may borrow, such as 2GiB."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    """How long the builder searches: 0 is quickest, 5 most thorough."""
    tf32: bool | None = None
    """Whether FP32 products may be rounded to TF32. TensorRT allows it by default."""
    aux_streams: Annotated[int, Field(ge=0)] | None = None
    """The most extra CUDA streams that the engine may use."""
    timing_iterations: Count | None = None
    """How many runs of each tactic the builder averages."""
    profiling_verbosity: Annotated[Literal["none", "layer_names_only", "detailed"], AnyCase] | None = None
    """How much the engine records about its layers. Reading back their precisions takes `detailed`."""
    tactic_sources: Annotated[tuple[TacticSource, ...], OneOrMore] = ()
    """Changes to the libraries that tactics come from, such as [-cublas, -cudnn]."""
    sparsity: bool = False
    """Use sparse kernels for weights that are 2:4 sparse."""
    version_compatible: bool = False
    """Let later TensorRT releases of the same major version load the engine."""
    hardware_compatibility: _Hardware | None = None
    """Let other GPUs load the engine."""
    dla_core: Annotated[int, Field(ge=0)] | None = None
    """Build for this DLA core of a Jetson."""
    gpu_fallback: bool = True
    """With `dla_core`, run on the GPU the layers that the DLA cannot."""
    compute_capabilities: Annotated[tuple[Capability, ...], OneOrMore] = Field(
        (), validation_alias=AliasChoices("compute_capability", "compute_capabilities")
    )
    """For TensorRT-RTX, the GPU generations to build for, such as 8.9."""
    typing: Annotated[TypingMode, AnyCase] = "auto"
    """Whether precision is written into the graph (strong) or given by flags (weak). TensorRT 10 has both."""
    keep_fp32: KeepFp32 = KeepFp32()
    """Nodes that stay in FP32."""

    def builder_options(self) -> BuilderOptions:
        return BuilderOptions(**{field.name: getattr(self, field.name) for field in fields(BuilderOptions)})
