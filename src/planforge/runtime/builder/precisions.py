"""Telling a weakly typed builder which precisions it may use, and holding named nodes to theirs."""

from __future__ import annotations

from typing import Any, Iterable

from planforge.runtime.builder.network import ParsedNetwork, node_of
from planforge.runtime.builder.options import target_capabilities
from planforge.runtime.errors import InputError
from planforge.runtime.messages import BuilderOptions, Layer, Typing
from planforge.runtime.tensorrt.logs import Log

_UNNAMED = "(Unnamed Layer*"
_NO_ARITHMETIC = {"SHAPE", "QUANTIZE", "DEQUANTIZE", "ASSERTION", "CONDITION", "TRIP_LIMIT"}


def apply_typing(parsed: ParsedNetwork, typing: Typing, options: BuilderOptions) -> None:
    if typing.strong:
        if parsed.toolkit.trt.is_rtx and not parsed.config.num_compute_capabilities:
            _leave_out_gpus_without_fp8(parsed)
        return
    trt, gpu = parsed.toolkit.trt, parsed.toolkit.require_gpu("build with precision flags")
    offered = trt.precisions(gpu.info.capability)
    for flag in typing.flags:
        if flag not in offered:
            raise InputError(f"{trt} has no {flag} on the {gpu.info.name}. Choose from {', '.join(offered)}.")
        parsed.config.set_flag(trt.member("BuilderFlag", flag))
    if options.dla_core is not None and not {"fp16", "int8"} & set(typing.flags):
        raise InputError("The DLA computes only in FP16 and INT8. Choose one of them, or remove `dla_core`.")
    if typing.flags and (typing.fp32_nodes or typing.fp16_nodes):
        _pin(parsed, typing)


def warn_of_lost_pins(typing: Typing, layers: Iterable[Layer], log: Log) -> None:
    """Warn of FP32 nodes that ended up in INT8. In a Q/DQ network, a fusion can override a precision."""
    in_int8 = {
        node for layer in layers if layer.computes and layer.precision == "int8" for node in layer.nodes
    }
    if lost := [node for node in typing.fp32_nodes if node in in_int8]:
        log.warn(
            f"TensorRT fused {', '.join(lost)} into INT8 layers, although held to FP32. "
            "Name the layers before them in `keep_fp32` too."
        )


def _leave_out_gpus_without_fp8(parsed: ParsedNetwork) -> None:
    """By default TensorRT-RTX builds for every GPU since Ampere, and fails if one of them lacks a type."""
    trt = parsed.toolkit.trt
    if any(tensor.dtype.name == "FP8" for layer in parsed.layers for tensor in _outputs(layer)):
        able = [name for name in trt.rtx_capabilities() if float(name) >= 8.9]
        target_capabilities(trt, parsed.config, able)
        trt.log.warn(f"FP8 limits this engine to compute capability {', '.join(able)}.")


def _pin(parsed: ParsedNetwork, typing: Typing) -> None:
    api = parsed.toolkit.trt.api
    half = api.float16 if "fp16" in typing.flags else api.float32
    wanted = {**dict.fromkeys(typing.fp16_nodes, half), **dict.fromkeys(typing.fp32_nodes, api.float32)}
    layers = parsed.layers
    constants = {layer.get_output(0).name: layer for layer in layers if layer.type.name == "CONSTANT"}
    owners = _owners(parsed, layers)
    for layer, node in zip(layers, owners):
        if node in wanted:
            _hold(layer, wanted[node])
            if wanted[node] == api.float32:  # or a constant beyond FP16's range could be rounded
                for name in {tensor.name for tensor in _inputs(layer)} & set(constants):
                    _hold(constants[name], api.float32)
    # Told to obey, 8.5 fails an assertion on any quantized convolution that writes floats, pinned or not.
    quantized = any(layer.type.name == "DEQUANTIZE" for layer in layers)
    flags = api.BuilderFlag
    parsed.config.set_flag(
        flags.PREFER_PRECISION_CONSTRAINTS if quantized else flags.OBEY_PRECISION_CONSTRAINTS
    )
    if absent := sorted(set(wanted) - set(owners)):
        parsed.toolkit.trt.log.warn(f"No layer to hold to its precision was found for: {', '.join(absent)}.")


def _owners(parsed: ParsedNetwork, layers: list[Any]) -> list[str]:
    """The ONNX node that each layer came from.

    A node may become several layers. 8.5 names only one of them, and the rest follow it through tensors
    that have no name either.
    """
    owners = []
    made_by: dict[str, str] = {}
    for layer in layers:
        owner = node_of(parsed.toolkit.trt, layer)
        if owner.startswith(_UNNAMED):
            owner = next((made_by[tensor.name] for tensor in _inputs(layer) if tensor.name in made_by), owner)
        if not owner.startswith(_UNNAMED):
            made_by.update(
                {tensor.name: owner for tensor in _outputs(layer) if tensor.name.startswith(_UNNAMED)}
            )
        owners.append(owner)
    return owners


def _hold(layer: Any, precision: Any) -> None:
    """Set a layer's precision, unless it works on indices, shapes or booleans: that fails the build."""
    outputs = _outputs(layer)
    computes_on = [*_inputs(layer), *outputs] if layer.type.name in ("IDENTITY", "CAST") else outputs[:1]
    if layer.type.name in _NO_ARITHMETIC or not computes_on or not all(map(_is_float, computes_on)):
        return
    layer.precision = precision
    for index, tensor in enumerate(outputs):
        if tensor.dtype == precision:
            layer.set_output_type(index, precision)


def _is_float(tensor: Any) -> bool:
    return tensor.dtype.name in ("FLOAT", "HALF")


def _inputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]
