"""A device's timing cache, which all its variants and models start from and add to.

Only a worker can combine caches, so the store keeps a list of parts. A build reads them all, and what it
leaves takes their place. Builds that run side by side leave a part each, which the next one combines.

On TensorRT-RTX the cache holds an engine's compiled kernels and ships with it, so each has its own.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from planforge.runtime.messages import Build, Built, Fingerprint
from planforge.steps.core.context import StepContext
from planforge.steps.core.keys import canonical
from planforge.steps.core.records import Facts
from planforge.store.documents import digest_of, typed
from planforge.store.manifest import Manifest, Slot
from planforge.store.store import Store

LEFT, READ = "timing_cache", "timing_cache_read"
"""Roles in an engine's state. Further caches that it read are `timing_cache_read:2` and so on."""

_CACHES, _OFFERS = "timing-caches", "offered"
_MERGES_REMEMBERED = 256


class CacheFacts(Facts, frozen=True):
    """What an engine's facts say of the cache that it left."""

    cache_clear_of: tuple[str, ...] = ()
    """Revoked digests whose tactics it cannot hold. A time would not do: machines' clocks differ."""


@dataclass(frozen=True)
class CachePart:
    digest: str
    clear_of: tuple[str, ...] = ()

    @classmethod
    def left_by(cls, engine: Manifest) -> "CachePart | None":
        digest = engine.state.get(LEFT)
        return cls(digest, CacheFacts.of(engine).cache_clear_of) if digest else None


@dataclass(frozen=True)
class _CacheNote:
    parts: tuple[CachePart, ...] = ()
    merged: tuple[str, ...] = ()
    """Caches that need not be read again. Both lists have the newest first."""


@dataclass(frozen=True)
class CachedBuild:
    built: Built
    state: dict[str, Path]
    clear_of: tuple[str, ...]


def cache_name(slot: Slot, settings: Mapping[str, Any]) -> str:
    """Engines with these settings share the cache of this name.

    Timings are valid only for the builder settings that decide which kernels a layer may use.
    """
    device, options = typed(Fingerprint, settings["device"]), canonical(settings["options"])
    if device.runtime == "rtx":
        return digest_of([slot, settings["device"]])
    level = options["optimization_level"] if device.release >= (8, 6) else None
    return digest_of([settings["device"], options["tf32"], options["hardware_compatibility"], level])


@dataclass(frozen=True)
class TimingCache:
    """The cache of the engine with this slot and these settings."""

    store: Store
    slot: Slot
    settings: Mapping[str, Any]
    revoked: Mapping[str, Sequence[str]]
    """Each revoked digest, with the manifests that had made it."""

    @cached_property
    def name(self) -> str:
        return cache_name(self.slot, self.settings)

    @property
    def is_shared(self) -> bool:
        return bool(self.settings["device"]["runtime"] != "rtx")

    def build(self, context: StepContext, request: Build) -> CachedBuild:
        """Build from the cache, and add what the build timed."""
        with self._turn(context):
            parts = self.parts()
            whole = [part.digest for part in parts if self.store.holds(part.digest)]
            if len(whole) < len(parts):
                outcome = "goes without it" if whole else "starts cold"
                context.warn([f"a timing cache is missing or damaged, so this build {outcome}"])
            paths = list(map(self.store.objects.path, whole if self.is_shared else whole[:1]))
            first, others = next(iter(paths), None), tuple(paths[1:])
            built = context.call(replace(request, timing_cache=first, more_timing_caches=others))
            read = [path for index, path in enumerate(paths) if index not in built.refused_caches]
            state = dict(zip(_read_roles(len(read)), read, strict=True)) if built.warm else {}
            clear_of = tuple(sorted(self._discarding.union(filter(self.revoked.get, self.revoked))))
            if built.timing_cache:
                left = CachePart(self.store.objects.take(built.timing_cache), clear_of)
                self.add(left, replacing=[part.digest for part in parts])
                state[LEFT] = self.store.objects.path(left.digest)
        return CachedBuild(built, state, clear_of)

    def parts(self) -> list[CachePart]:
        """What the next build is to read."""
        note = _note(self.store, self.name)
        new = (part for part in (*self._left_by_heads(), *self._offers()) if part.digest not in note.merged)
        return list({part.digest: part for part in (*note.parts, *new) if self.admits(part)}.values())

    def suits(self, engine: Manifest) -> bool:
        return self._is_on_device(engine) and cache_name(self.slot, engine.settings) == self.name

    def admits(self, part: CachePart) -> bool:
        """False if it may hold the tactics of a revoked engine, which may be what was wrong with it."""
        return part.digest not in self.revoked and self._discarding.issubset(part.clear_of)

    def has_merged(self, part: CachePart) -> bool:
        return part.digest in _note(self.store, self.name).merged

    def add(self, part: CachePart, replacing: Collection[str] = ()) -> None:
        """Parts that others added meanwhile stay."""
        with self.store.lock(f"timing-cache-{self.name}"):
            note, gone = _note(self.store, self.name), {part.digest, *replacing}
            kept = (each for each in note.parts if each.digest not in gone and self.admits(each))
            merged = [each for each in dict.fromkeys((*replacing, *note.merged)) if each != part.digest]
            note = _CacheNote((part, *kept), tuple(merged[:_MERGES_REMEMBERED]))
            self.store.notes(_CACHES).put(self.name, note)

    def _turn(self, context: StepContext) -> AbstractContextManager[None]:
        """A GPU times one build at a time. Waiting here instead lets each start from the one before it."""
        waiting = "waiting for another build on this target, whose timings this one will reuse"
        name = f"timing-cache-{digest_of([self.name, self.slot.target])}"
        return self.store.turn(name, lambda: context.reporter.log("info", waiting))

    @cached_property
    def _discarding(self) -> frozenset[str]:
        """The revoked engines and caches of this device. One whose maker is unknown here may be such."""

        def may_be_own(step: Manifest | None) -> bool:
            return step is None or self._is_on_device(step)

        return frozenset(
            digest
            for digest, steps in self.revoked.items()
            if any(map(may_be_own, map(self.store.readable, {*steps, *self.store.maker_ids(digest)})))
        )

    def _is_on_device(self, step: Manifest) -> bool:
        return step.slot.kind == self.slot.kind and step.settings["device"] == self.settings["device"]

    def _left_by_heads(self) -> Iterator[CachePart]:
        """An engine may have come from the remote, or from a planforge that kept a cache for each."""
        heads, prefix = self.store.heads, f"{self.slot.kind}+"
        for name in heads.names() if self.is_shared else [self.slot.note_name]:
            engine = self.store.readable(heads.get(name)) if name.startswith(prefix) else None
            if engine and self.suits(engine):
                part = CachePart.left_by(engine)
                if part and self.store.objects.path(part.digest).exists():
                    yield part

    def _offers(self) -> Iterator[CachePart]:
        offers, suffix = self.store.notes(_OFFERS), f"+{self.slot.target}"
        for name in offers.names() if self.is_shared else [self.slot.note_name]:
            if name.endswith(suffix) and (digest := offers.read(name, str)):
                yield CachePart(digest)


def offer_timing_cache(store: Store, slot: Slot, cache: bytes) -> None:
    """Add a cache from elsewhere to that of the slot's target or, on TensorRT-RTX, of the slot alone."""
    store.notes(_OFFERS).put(slot.note_name, store.objects.put_bytes(cache))


def caches_read(engine: Manifest) -> list[str]:
    return [digest for role, digest in engine.state.items() if role.startswith(READ)]


def cache_objects(store: Store, names: Collection[str] | None = None) -> set[str]:
    """The parts of the caches with these names, or of all, and the caches on offer."""
    offers = store.notes(_OFFERS)
    notes = (_note(store, name) for name in (store.notes(_CACHES).names() if names is None else names))
    offered = filter(None, (offers.read(name, str) for name in offers.names()))
    return {*offered, *(part.digest for note in notes for part in note.parts)}


def _note(store: Store, name: str) -> _CacheNote:
    return store.notes(_CACHES).read(name, _CacheNote) or _CacheNote()


def _read_roles(count: int) -> list[str]:
    return [f"{READ}:{number}" if number > 1 else READ for number in range(1, count + 1)]
