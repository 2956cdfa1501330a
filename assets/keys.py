"""Asset keys, and the names that Dagster wants beside them."""

import re
import zlib

import dagster as dg

from planforge.steps.engine_steps import REFERENCE_VARIANT
from planforge.store.manifest import Slot

DEVICE = dg.AssetKey("device")
BENCHMARK_TABLE = dg.AssetKey("benchmark_table")
ACCURACY = "accuracy"


def key(*parts: str) -> dg.AssetKey:
    return dg.AssetKey(list(parts))


def dataset_key(name: str) -> dg.AssetKey:
    return key("datasets", name)


def key_of(slot: Slot) -> dg.AssetKey | None:
    """The asset that shows a step. Some steps have none: they are made on the way to one that has."""
    if slot.variant is None:
        return key(slot.model, slot.kind) if slot.kind in ("prepared", "calibration_cache") else None
    if slot.variant != REFERENCE_VARIANT and slot.kind in ("graph", "engine", "benchmark"):
        return key(slot.model, slot.variant, slot.kind)
    return None


def identifier(*parts: str) -> str:
    """A name for an op, a job or a group. Different parts give different names."""
    name = "__".join(parts)
    if all(re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*", part) for part in parts):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{zlib.crc32('/'.join(parts).encode()):08x}"
