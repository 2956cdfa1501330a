"""Counting a built engine's layers, and finding those that TensorRT chose to run in FP32."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from planforge.precision.summary import Summary
from planforge.runtime.messages import Layer, Typing

WARN_FROM = 0.05
"""Of the multiply-adds. TensorRT often finds a small layer quicker in FP32 than with reformats around it."""

_MULTIPLIES = re.compile("conv|gemm|matrix|fullyconnected", re.IGNORECASE)
_CALCULATES = re.compile("pointwise|elementwise|activation|unary|pool|reduce|softmax|norm", re.IGNORECASE)


@dataclass(frozen=True)
class Census:
    """A figure is None where the layers could not be read, or only their names."""

    layers: int | None = None
    reformats: int | None = None
    unasked_fp32: tuple[str, ...] | None = None
    warnings: tuple[str, ...] = ()


def take_census(layers: Sequence[Layer], summary: Summary, typing: Typing) -> Census:
    if not any(layer.kind for layer in layers):
        return Census(len(layers) or None)
    unasked = _unasked_fp32(layers, summary, typing)
    return Census(
        len(layers),
        sum(layer.kind == "Reformat" for layer in layers),
        tuple(layer.name for layer in unasked),
        _warnings(unasked, summary),
    )


def _unasked_fp32(layers: Sequence[Layer], summary: Summary, typing: Typing) -> list[Layer]:
    """Only precision flags leave TensorRT a choice. A layer's precision is known by what it reads."""
    if summary.effective == "fp32" or not typing.flags:
        return []
    asked = {*typing.fp32_nodes, *(lift.node for lift in summary.lifted if lift.to == "fp32")}
    floats_are_narrow = not {"fp16", "bf16"}.isdisjoint(typing.flags)
    return [
        layer
        for layer in layers
        if layer.precision == "fp32" and not layer.reads_input and asked.isdisjoint(layer.nodes)
        if _MULTIPLIES.search(layer.kind) or (floats_are_narrow and _CALCULATES.search(layer.kind))
    ]


def _warnings(unasked: Sequence[Layer], summary: Summary) -> tuple[str, ...]:
    nodes = (node for layer in unasked if _MULTIPLIES.search(layer.kind) for node in layer.nodes)
    costs = {node: summary.costs[node] for node in nodes if node in summary.costs}
    if (share := sum(costs.values())) < WARN_FROM:
        return ()
    heaviest = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
    advice = (
        "It found no quicker kernel for them on this device."
        if summary.effective in ("fp16", "bf16")
        else "Compare its latency with that of an FP16 variant, which may be quicker."
    )
    return (
        f"TensorRT runs {share:.0%} of this {summary.effective.upper()} engine's multiply-adds in FP32 "
        f"unasked, most of all in {', '.join(heaviest)}. {advice}",
    )
