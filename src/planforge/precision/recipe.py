"""The settings of one conversion, and the check that the target supports them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from planforge.precision.formats import (
    FORMATS,
    KeepFp16,
    KeepFp32,
    Placement,
    Precision,
    PrecisionFormat,
    Quantization,
    TypingMode,
    named_where,
)
from planforge.precision.summary import Lift
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Abilities, Shape


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    abilities: Abilities
    keep_fp32: KeepFp32 = field(default_factory=KeepFp32)
    quantization: Quantization = "qdq"
    fp16: bool = True
    """Whether nodes that are not quantized may run in FP16."""
    dla: bool = False
    ranges: Mapping[str, float] | None = None
    """The magnitude at which each tensor is clipped when it is quantized."""
    observed: Mapping[str, float] | None = None
    """The greatest magnitude that each tensor reached on the calibration data."""
    lifted: tuple[Lift, ...] = ()
    shapes: Mapping[str, Shape] | None = None
    """Typical shapes of dynamic inputs, for counting each layer's compute."""
    typing: TypingMode = "auto"
    """`auto` means strong typing wherever the target and the other settings allow it."""
    placement: Placement = "fused"
    keep_fp16: KeepFp16 = field(default_factory=KeepFp16)

    @property
    def format(self) -> PrecisionFormat:
        return FORMATS[self.precision]

    @property
    def by_cache(self) -> bool:
        """Whether ranges go in a calibration cache. Before TensorRT 11, DLA cannot read Q/DQ nodes."""
        return self.format.from_cache and (self.quantization == "cache" or self._dla_by_flags)

    @property
    def _dla_by_flags(self) -> bool:
        return self.dla and self.abilities.weak_typing

    @property
    def strong(self) -> bool:
        needs_flags = self.typing == "weak" or self.by_cache or self._dla_by_flags
        return self.abilities.strong_typing and not needs_flags

    @property
    def floats(self) -> Precision:
        """The precision of the nodes that are neither quantized nor lifted."""
        if self.format.uses_qdq:
            return "fp16" if self.fp16 else "fp32"
        return self.precision

    def require_supported(self) -> None:
        self.require(self.precision, "Choose one of those, or build this variant for other targets only.")
        self.require(self.floats, "Turn `fp16` off for this variant.")
        asked = self.precision.upper()
        if self.dla and not self.format.on_dla:
            able = named_where(lambda each: each.on_dla)
            raise InputError(f"DLA runs {able}, not {asked}. Choose one of those.")
        if self.quantization == "cache" and self.format.uses_qdq and not self.format.from_cache:
            able = named_where(lambda each: each.from_cache)
            raise InputError(f"A calibration cache gives {able} only. Use `quantization: qdq` for {asked}.")
        if not self.strong and not self.abilities.weak_typing:
            raise InputError(
                "INT8 from a calibration cache needs precision flags, which TensorRT 11 and TensorRT-RTX do "
                "not have. Use `quantization: qdq`, which writes the same ranges into the graph."
            )

    def require(self, precision: str, remedy: str) -> None:
        if precision != "fp32" and precision not in self.abilities.precisions:
            has = ", ".join(name.upper() for name in self.abilities.precisions)
            raise InputError(f"The target cannot build {precision.upper()}; it has {has}. {remedy}")
