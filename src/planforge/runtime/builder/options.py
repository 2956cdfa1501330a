"""Applying the user's builder settings. One that this TensorRT lacks is refused, or warned of if harmless."""

from __future__ import annotations

from typing import Any, Iterable

from planforge.runtime.errors import InputError
from planforge.runtime.messages import TACTIC_SOURCES, BuilderOptions
from planforge.runtime.tensorrt.compat import TensorRT
from planforge.runtime.tensorrt.toolkit import Toolkit


def apply_options(toolkit: Toolkit, builder: Any, config: Any, options: BuilderOptions) -> None:
    trt = toolkit.trt
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, options.workspace)
    # Detailed by default: only then does an engine say which precision each of its layers got.
    verbosity = options.profiling_verbosity or "detailed"
    config.profiling_verbosity = _require(
        trt, "ProfilingVerbosity", verbosity, f"profiling_verbosity: {verbosity}"
    )
    _tune_search(trt, config, options)
    _set_flags(trt, config, options)
    _choose_tactics(trt, config, options.tactic_sources)
    _choose_dla(trt, builder, config, options)
    _choose_gpus(toolkit, config, options.compute_capabilities)


def _lacking(trt: TensorRT, setting: str) -> InputError:
    return InputError(
        f"{trt} has no `{setting}`. Remove the setting for this target, or use a TensorRT that has it."
    )


def _require(trt: TensorRT, enum: str, name: str, setting: str) -> Any:
    member = trt.member(enum, name)
    if member is None:
        raise _lacking(trt, setting)
    return member


def _tune_search(trt: TensorRT, config: Any, options: BuilderOptions) -> None:
    """Apply the settings that affect only speed, and so merely warn where this TensorRT lacks one."""
    for setting, attribute, value in (
        ("optimization_level", "builder_optimization_level", options.optimization_level),
        ("aux_streams", "max_aux_streams", options.aux_streams),
        ("timing_iterations", "avg_timing_iterations", options.timing_iterations),
    ):
        if value is None:
            continue
        if not hasattr(config, attribute) or (trt.is_rtx and setting == "timing_iterations"):
            trt.log.warn(f"`{setting}: {value}` has no effect on {trt}.")
            continue
        setattr(config, attribute, value)
        if getattr(config, attribute) != value:
            raise InputError(
                f"{trt} refuses `{setting}: {value}`:{trt.log.take_errors()}Choose another value."
            )


def _set_flags(trt: TensorRT, config: Any, options: BuilderOptions) -> None:
    if options.tf32 is not None:
        (config.set_flag if options.tf32 else config.clear_flag)(_require(trt, "BuilderFlag", "TF32", "tf32"))
    if options.sparsity:
        config.set_flag(_require(trt, "BuilderFlag", "SPARSE_WEIGHTS", "sparsity"))
    level = options.hardware_compatibility
    if trt.is_rtx and (options.version_compatible or level):  # RTX defines these flags and ignores them
        raise _lacking(trt, "version_compatible" if options.version_compatible else "hardware_compatibility")
    if options.version_compatible:
        config.set_flag(_require(trt, "BuilderFlag", "VERSION_COMPATIBLE", "version_compatible"))
    if level:
        member = _require(trt, "HardwareCompatibilityLevel", level, f"hardware_compatibility: {level}")
        config.hardware_compatibility_level = member


def _choose_tactics(trt: TensorRT, config: Any, changes: tuple[str, ...]) -> None:
    if not changes:
        return
    sources = config.get_tactic_sources()
    for change in changes:
        sign, name = change[:1], change[1:].lower()
        if sign not in ("+", "-") or name not in TACTIC_SOURCES:
            raise InputError(
                f"Unknown tactic source {change!r}. Put + or - before: {', '.join(TACTIC_SOURCES)}."
            )
        if sign == "+":
            sources |= 1 << int(_require(trt, "TacticSource", name, f"tactic_sources: {change}"))
        elif (source := trt.member("TacticSource", name)) is not None:
            sources &= ~(1 << int(source))
        else:
            trt.log.warn(f"`tactic_sources: {change}` has no effect on {trt}, which never uses it.")
    if not config.set_tactic_sources(sources):
        raise _lacking(trt, f"tactic_sources: {', '.join(changes)}")


def _choose_dla(trt: TensorRT, builder: Any, config: Any, options: BuilderOptions) -> None:
    if options.dla_core is None:
        if not options.gpu_fallback:
            trt.log.warn("`gpu_fallback: false` has no effect without `dla_core`.")
        return
    require_dla_core(trt, options.dla_core, builder.num_DLA_cores)
    config.default_device_type = trt.api.DeviceType.DLA
    config.DLA_core = options.dla_core
    if options.gpu_fallback:
        config.set_flag(trt.api.BuilderFlag.GPU_FALLBACK)


def require_dla_core(trt: TensorRT, core: int, cores: int) -> None:
    if not 0 <= core < cores:
        raise InputError(
            f"`dla_core: {core}` was asked for, but {trt} sees {cores} DLA cores on this device. Xavier, "
            "AGX Orin and Orin NX have them, with TensorRT up to 10.7 or from 11.4.1. "
            "Choose another core, or the GPU."
        )


def _choose_gpus(toolkit: Toolkit, config: Any, capabilities: tuple[str, ...]) -> None:
    trt = toolkit.trt
    here = toolkit.gpu.info.compute_capability if toolkit.gpu else None
    if not trt.is_rtx:
        if set(capabilities) - {here}:
            raise InputError(
                f"{trt} builds only for the GPU that it runs on (compute capability {here}). "
                "Remove `compute_capability`, or see `hardware_compatibility`."
            )
    elif capabilities:
        target_capabilities(trt, config, capabilities)
    elif here and here in trt.rtx_capabilities():  # the default leaves out Turing, and FP8
        target_capabilities(trt, config, [here])


def target_capabilities(trt: TensorRT, config: Any, capabilities: Iterable[str]) -> None:
    known, wanted = trt.rtx_capabilities(), list(dict.fromkeys(capabilities))
    if unknown := [capability for capability in wanted if capability not in known]:
        raise InputError(
            f"{trt} cannot build for compute capability {', '.join(unknown)}. Choose from {', '.join(known)}."
        )
    config.num_compute_capabilities = len(wanted)
    for index, capability in enumerate(wanted):
        if not config.set_compute_capability(known[capability], index):
            raise _lacking(trt, f"compute_capability: {capability}")
