"""Describing a device: what identifies it, and what it can build."""

from __future__ import annotations

import platform
from dataclasses import replace

from planforge.runtime.device import host
from planforge.runtime.messages import Abilities, Device, Fingerprint, Probe
from planforge.runtime.tensorrt.toolkit import Toolkit


def probe(request: Probe, toolkit: Toolkit) -> Device:
    if toolkit.gpu and not _runs_here(toolkit, toolkit.gpu.info.compute_capability):
        info = toolkit.gpu.info
        reason = (
            f"{toolkit.trt} does not run on the {info.name} (compute capability {info.compute_capability}); "
            "install TensorRT for this GPU and set `runtime: tensorrt`"
        )
        toolkit = replace(toolkit, gpu=None, no_gpu_reason=reason)
    return Device(
        fingerprint(toolkit),
        _abilities(toolkit),
        python=platform.python_version(),
        cuda_binding=toolkit.gpu.binding if toolkit.gpu else None,
        power_mode=host.power_mode(),
        no_gpu_reason=toolkit.no_gpu_reason,
    )


def fingerprint(toolkit: Toolkit) -> Fingerprint:
    software = Fingerprint(toolkit.trt.runtime, toolkit.trt.version)
    if toolkit.gpu is None:
        return software
    info = toolkit.gpu.info
    return replace(
        software,
        cuda=f"{info.cuda // 1000}.{info.cuda % 1000 // 10}",
        gpu=info.name,
        compute_capability=info.compute_capability,
        jetson=host.jetson_model(),
        l4t=host.l4t_release(),
    )


def _abilities(toolkit: Toolkit) -> Abilities:
    trt = toolkit.trt
    builder = toolkit.create_builder()
    network = trt.create_network(builder, strong=not trt.weak_typing)
    parser = trt.api.OnnxParser(network, trt.log.logger)
    return Abilities(
        weak_typing=trt.weak_typing,
        strong_typing=trt.strong_typing,
        precisions=trt.precisions(toolkit.gpu.info.capability if toolkit.gpu else None),
        max_opset=trt.max_opset,
        dla_cores=builder.num_DLA_cores,
        operators=tuple(sorted(trt.operators(parser))),
        plugin_creators=tuple(sorted({creator.name for creator in trt.creators()})),
    )


def _runs_here(toolkit: Toolkit, capability: str) -> bool:
    """Some releases of TensorRT-RTX run on GPUs that they do not list. A one-layer engine settles it."""
    trt = toolkit.trt
    if not trt.is_rtx or capability in trt.rtx_capabilities():
        return True
    builder = toolkit.create_builder()
    network = trt.create_network(builder, strong=True)
    source = network.add_input("x", trt.api.float32, (1,))
    network.mark_output(network.add_activation(source, trt.api.ActivationType.RELU).get_output(0))
    with trt.log.muted():
        plan = builder.build_serialized_network(network, builder.create_builder_config())
        runtime = trt.create_runtime()
        engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
        return engine is not None and engine.create_execution_context() is not None
