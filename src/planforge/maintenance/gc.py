"""`gc`: freeing what nothing needs.

It holds the store's lock alone. Every step, release and deployment holds that lock shared from its first
write until its result is on record, so all that they need is in view. Each deletion stands by itself, so a
kill only leaves more to free.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from planforge.lineage.ancestry import Ancestry
from planforge.maintenance.downloads import unneeded_downloads
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.loader import load_project
from planforge.project.schema import ProjectSettings, Target
from planforge.project.specs import targets_of
from planforge.releases.ledger import Ledger
from planforge.releases.live import graphs_to_keep
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import TEMPORARY_PREFIX, abandoned_partials
from planforge.steps.core.step import REFERENCE_VARIANT, with_ancestors
from planforge.steps.engine import EngineStep
from planforge.steps.timing_cache import LEFT, cache_name, cache_objects
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest
from planforge.store.store import Store

_WRITTEN_UNDER_LOCK = ("objects", "records", "results", "made/*", "findings/*", "notes/heads")
_WRITTEN_ANY_TIME = ("cache", "notes/*", "history", "table", "journals/*")


@dataclass(frozen=True)
class Collected:
    objects: list[str]
    leftovers: list[str]
    """Scratch folders and partial files of steps that were killed."""
    bytes: int
    kept_objects: int
    kept_bytes: int
    notes: list[str] = field(default_factory=list)
    downloads: list[str] = field(default_factory=list)
    """Copies of URLs that the project no longer names, and downloads that were cut short."""


def collect(project: ProjectSettings, dry_run: bool = False) -> Collected:
    store = Store(project.store)
    if not store.exists:
        return Collected([], [], 0, 0, 0)
    with store.alone() if store.is_writable else store.reading(), ExitStack() as held:
        planner = Planner(load_project(project.path))  # it may have changed during the wait for the lock
        needed = for_building(planner) | _for_releases(planner)
        sizes = {digest: _size(store.objects.path(digest)) for digest in store.objects.digests()}
        unneeded, leftovers = sorted(sizes.keys() - needed), sorted(set(_leftovers(store)))
        downloads = held.enter_context(unneeded_downloads(planner))
        freed = sum(map(sizes.__getitem__, unneeded))
        found = Collected(
            unneeded,
            list(map(str, leftovers)),
            freed + sum(map(_size, (*leftovers, *downloads))),
            len(sizes) - len(unneeded),
            sum(sizes.values()) - freed,
            [
                f"Engines under names that the project no longer has were kept, since {status.spec} may be "
                f"one of them: {status.reasons[0]}"
                for status in unplanned(planner)[:1]
            ],
            list(map(str, downloads)),
        )
        for path in () if dry_run else (*map(store.objects.path, unneeded), *leftovers, *downloads):
            _remove(path)
    return found


def _for_releases(planner: Planner) -> set[str]:
    ledger = Ledger(planner.store)
    if damage := ledger.snapshot.damage:
        raise PlanforgeError(
            f"{damage}. What is deployed cannot be told, so nothing was freed. Restore the file from a "
            "backup, or run `planforge verify --accept-edits`."
        )
    releases = map(ledger.release, set(kept_releases(planner.project, ledger)) & ledger.published.keys())
    return {
        digest for release in releases for digest in (*release.objects, *graphs_to_keep(planner, release))
    }


def _leftovers(store: Store) -> Iterator[Path]:
    yield from store.scratch_root.glob("*")
    for folder in _WRITTEN_UNDER_LOCK:
        yield from store.root.glob(f"{folder}/{TEMPORARY_PREFIX}*")
    for pattern in _WRITTEN_ANY_TIME:
        for path in store.root.glob(pattern):
            yield from abandoned_partials(path)
    yield from abandoned_partials(store.root)


def _size(path: Path) -> int:
    return sum(map(_size, path.iterdir())) if _is_folder(path) else path.lstat().st_size


def _remove(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def unplanned(planner: Planner) -> list[EngineStatus]:
    """Engines with no computable key and no last result. They may have been built under another name."""
    return [status for status in engine_statuses(planner) if not (status.steps or status.engine)]


def results(planner: Planner) -> list[Manifest]:
    """Each step's current result, and its last one, which is known even where it cannot be planned."""
    store, may_be_renamed = planner.store, bool(unplanned(planner))
    named = (
        name
        for name in store.heads.names()
        if may_be_renamed or _in_project(planner.project, *name.split("+")[1:])
    )
    last = [store.readable(store.heads.get(name)) for name in named]
    steps = with_ancestors(*(step for status in engine_statuses(planner) for step in status.steps))
    return list(filter(None, [*last, *(planner.status(step).result for step in steps)]))


def for_building(planner: Planner) -> set[str]:
    """The objects that builds need: those of each result and its ancestors, and timing caches."""
    ancestry, steps = Ancestry(planner.store), list[Manifest]()
    for result in results(planner):
        try:
            steps += ancestry.line(result)
        except DamagedRecordError:
            steps.append(result)
    due = (step for status in engine_statuses(planner) for step in status.due if isinstance(step, EngineStep))
    caches = {cache_name(step.slot, step.settings) for step in due}
    caches |= {cache_name(step.slot, step.settings) for step in steps if LEFT in step.state}
    made = (digest for step in steps for digest in (*step.outputs.values(), step.state.get(LEFT)))
    return set(filter(None, made)) | cache_objects(planner.store, caches)


def kept_releases(project: ProjectSettings, ledger: Ledger) -> Iterator[str]:
    """The IDs of releases that are live, within `keep_releases` rollbacks, or among the latest made."""

    def count(target: str) -> int:
        return project.targets.get(target, Target()).keep_releases

    for site in ledger.sites:
        yield from site.kept(count(site.entries[-1].target))
    for name, target in {(entry.name, entry.target) for entry in ledger.published.values()}:
        yield from ledger.ids(name, target)[-count(target) - 1 :]


def _in_project(project: ProjectSettings, model: str, variant: str, target: str) -> bool:
    if model not in project.models:
        return False
    targets = targets_of(project, model, None if variant in ("", REFERENCE_VARIANT) else variant)
    return target in targets if target else not variant or bool(targets)
