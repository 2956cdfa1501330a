"""Asset keys, partitions, and the names that Dagster wants beside them."""

import re
import zlib
from collections.abc import Iterable
from functools import cache

import dagster as dg

from planforge.steps.core import step
from planforge.steps.registry import STEPS
from planforge.store.manifest import Slot

DEVICE = dg.AssetKey(step.DEVICE)
BENCHMARK_TABLE = dg.AssetKey("benchmark_table")
_static_partitions = cache(dg.StaticPartitionsDefinition)


def key(*parts: str) -> dg.AssetKey:
    return dg.AssetKey(list(parts))


def key_of(slot: Slot) -> dg.AssetKey | None:
    """The asset that shows a step, if it has one."""
    parts = STEPS[slot.kind].asset_key(slot)
    return key(*parts) if parts else None


def partitions(targets: Iterable[str]) -> dg.StaticPartitionsDefinition:
    """Each asset has just the targets that it is built for."""
    return _static_partitions(tuple(targets))


def same_target(key: dg.AssetKey) -> dg.AssetDep:
    """Depend on the same target's partition. Where the sets of targets differ, the default is all."""
    return dg.AssetDep(key, partition_mapping=dg.IdentityPartitionMapping())


def identifier(*parts: str) -> str:
    """A name for an op, a job or a group. Different parts give different names."""
    name = "__".join(parts)
    if all(re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*", part) for part in parts):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{zlib.crc32('/'.join(parts).encode()):08x}"
