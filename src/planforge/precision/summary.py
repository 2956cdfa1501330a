"""The record of a conversion, as stored in manifests. The planner reads it, so it must not import ONNX."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from planforge.runtime.messages import Layer

UNKNOWN = "unknown"
_MULTIPLIES = re.compile("conv|correlation|gemm|matrix", re.IGNORECASE)


@dataclass(frozen=True)
class Lift:
    """A node that runs in a higher precision than its variant's."""

    node: str
    op_type: str
    to: str
    why: str
    share: float
    """The node's share of the model's compute."""


@dataclass(frozen=True)
class Summary:
    asked: str
    effective: str
    """The lowest precision that still does some of the compute, which need not be the one asked for."""
    shares: dict[str, float]
    """Each precision's share of the compute, as planned."""
    lifted: tuple[Lift, ...] = ()
    costs: dict[str, float] = field(default_factory=dict)
    """Each node's share of the compute: multiply-adds of convolutions and matrix products."""
    warnings: tuple[str, ...] = ()


def engine_shares(summary: Summary, layers: Iterable[Layer]) -> dict[str, float]:
    """Each precision's share of the compute in a built engine; empty if its layers could not be read.

    A node that no layer lists counts as `unknown`: TensorRT's compiler hides the nodes that it fuses.
    """
    layers = tuple(layers)
    if not layers:
        return {}
    working = (layer for layer in layers if layer.precision and layer.computes)
    # Neighbouring kernels may list a convolution's node too, so convolutions come last and override them.
    ordered = sorted(working, key=lambda layer: bool(_MULTIPLIES.search(layer.kind)))
    ran_in = {node: layer.precision for layer in ordered for node in layer.nodes}
    return total_shares((ran_in.get(node) or UNKNOWN, cost) for node, cost in summary.costs.items())


def total_shares(parts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Add up (precision, share) pairs, largest first."""
    totals: dict[str, float] = {}
    for precision, share in parts:
        totals[precision] = totals.get(precision, 0.0) + share
    return {name: round(share, 6) for name, share in sorted(totals.items(), key=lambda item: -item[1])}
