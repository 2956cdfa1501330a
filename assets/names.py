"""Asset keys, partitions, and the names that Dagster wants beside them."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import dagster as dg

from planforge.resources.store import PROJECT_TAG
from planforge.runtime.errors import InputError
from planforge.steps.core.step import DEVICE

TABLE = ("benchmark_table",)
_static_partitions = cache(dg.StaticPartitionsDefinition)


@dataclass(frozen=True)
class Namespace:
    """One project's names. With a prefix, none of them meets another project's or the team's own."""

    prefix: tuple[str, ...] = ()

    @classmethod
    def of(cls, key_prefix: str | Sequence[str] | None) -> "Namespace":
        parts = [key_prefix] if isinstance(key_prefix, str) else key_prefix or ()
        prefix = tuple(part for each in parts if each for part in each.split("/"))
        if prefix and not re.fullmatch(r"[A-Za-z][\w.-]*(/[\w.-]+)*", "/".join(prefix), re.ASCII):
            raise InputError(
                f"The key_prefix {key_prefix!r} cannot start an asset key. Use a letter and then letters, "
                "digits, _, - and ., as in vision or team/vision."
            )
        return cls(prefix)

    def key(self, *parts: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, *parts])

    def name(self, *parts: str) -> str:
        """Of an op, a job, a schedule, a sensor or a resource."""
        return identifier(*self.prefix, *parts)

    def group(self, *parts: str) -> str:
        """Groups nest as the keys do, since a node in the graph shows only its key's last part."""
        return "/".join(map(identifier, (*self.prefix, *parts)))

    @property
    def tag(self) -> str:
        """The run tag that names the project. Each has its own, since one run may cover several."""
        return (
            f"{PROJECT_TAG}-{zlib.crc32('/'.join(self.prefix).encode()):08x}" if self.prefix else PROJECT_TAG
        )

    @property
    def device(self) -> dg.AssetKey:
        return self.key(*DEVICE)

    @property
    def table(self) -> dg.AssetKey:
        return self.key(*TABLE)


UNPREFIXED = Namespace()


def partitions(targets: Iterable[str]) -> dg.StaticPartitionsDefinition:
    """Each asset has just the targets that it is built for."""
    return _static_partitions(tuple(targets))


def same_target(key: dg.AssetKey, its_targets: Sequence[str], own_targets: Sequence[str]) -> dg.AssetDep:
    """Depend on the same target's partition, where there is one. A backfill refuses any that is missing."""
    if set(own_targets) <= set(its_targets):
        return dg.AssetDep(key, partition_mapping=dg.IdentityPartitionMapping())
    shared = {target: target for target in own_targets if target in its_targets}
    return dg.AssetDep(key, partition_mapping=dg.StaticPartitionMapping(shared))


def identifier(*parts: str) -> str:
    """Different parts give different names."""
    name = "__".join(parts)
    if all(re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*", part) for part in parts):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{zlib.crc32('/'.join(parts).encode()):08x}"
