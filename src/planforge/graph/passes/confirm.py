"""Confirming on sample inputs that preparation did not change what a model computes."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from planforge.graph.analysis.ordering import reorderable_outputs
from planforge.graph.nodes import RANDOM_OPS, all_nodes, show
from planforge.graph.passes.shapes import forget_shapes
from planforge.graph.session import Session, SessionError
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.samples import Feed

_TOLERANCE = 1e-3  # of the output's largest value; fusing changes the order of roundings
_HALF_TOLERANCE = 2e-2
_NEGLIGIBLE = 1e-5
_TIES = 0.02  # the share of integer or selected results that a change in rounding may flip


def confirm_unchanged(before: ir.Model, after: ir.Model, feeds: Iterable[Feed]) -> bool:
    """Raise if the models' outputs differ. Returns False if they cannot be compared, as with a custom op."""
    if any(node.op_type in RANDOM_OPS for node in all_nodes(before)):
        return False
    try:
        original = Session(_taking_any_size(before), optimise=False)
        expected = [(feed, original.run(feed)) for feed in feeds]
    except SessionError:
        return False
    del original  # the weights may not fit in memory twice
    session, unordered = Session(after, optimise=False), reorderable_outputs(after)
    halves = (ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)
    coarse = any(value.dtype in halves for value in after.graph.initializers.values())
    for feed, references in expected:
        results = session.run(feed)
        for name, reference in references.items():
            compare = _unordered_difference if name in unordered else _difference
            if problem := compare(reference, results[name], _HALF_TOLERANCE if coarse else _TOLERANCE):
                raise PlanforgeError(
                    f"Preparing the model changed its output {name!r}: {problem}. Nothing was built from it. "
                    "Export the model with the target's opset and shapes, and report this as a fault."
                )
    return bool(expected)


def _taking_any_size(model: ir.Model) -> ir.Model:
    """A copy without fixed shapes, since the feeds may differ in size from what was exported."""
    model = model.clone()
    forget_shapes(model)
    for value in model.graph.inputs:
        value.shape = None
    return model


def _difference(reference: np.ndarray, result: np.ndarray, tolerance: float) -> str | None:
    if reference.shape != result.shape or reference.dtype != result.dtype:
        return f"{reference.dtype} {show(reference.shape)} became {result.dtype} {show(result.shape)}"
    if reference.dtype.kind != "f":
        changed = np.count_nonzero(reference != result)
        return f"{changed} of {result.size} values differ" if changed > _TIES * result.size else None
    allowed = tolerance * np.abs(reference[np.isfinite(reference)]).max(initial=0) + _NEGLIGIBLE
    wrong = ~np.isclose(result, reference, rtol=0, atol=allowed, equal_nan=True)
    return f"{reference[wrong][0]:g} became {result[wrong][0]:g}" if wrong.any() else None


def _unordered_difference(reference: np.ndarray, result: np.ndarray, tolerance: float) -> str | None:
    """Compare values regardless of order. A few may differ, since rows near a threshold come and go."""
    if abs(reference.size - result.size) > _TIES * reference.size + reference.size / max(1, *reference.shape):
        return f"{show(reference.shape)} became {show(result.shape)}"
    if not reference.size or not result.size:
        return None
    wanted, found = reference.astype(np.float64).ravel(), np.sort(result.astype(np.float64), axis=None)
    places = np.searchsorted(found, wanted)
    gaps = np.minimum(*(np.abs(found[(places - step).clip(0, found.size - 1)] - wanted) for step in (0, 1)))
    lost = np.count_nonzero(gaps > tolerance * np.abs(wanted).max() + _NEGLIGIBLE)
    return f"{lost} of {wanted.size} values are gone" if lost > _TIES * wanted.size + 1 else None
