"""`gc`: freeing what nothing needs.

It holds the store's lock alone. Every step, release and deployment holds that lock shared from its first
write until its result is on record, so all that they need is in view. Each deletion stands by itself, so a
kill only leaves more to free.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from planforge.maintenance.retention import for_building, kept_releases, unplanned
from planforge.planning.planner import Planner
from planforge.project.loader import load_project
from planforge.project.schema import Project
from planforge.releases.ledger import Ledger
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import TEMPORARY_PREFIX, abandoned_partials
from planforge.store.store import Store

_WRITTEN_UNDER_LOCK = ("objects", "records", "results", "made/*", "findings/*", "notes/heads")
_WRITTEN_ANY_TIME = ("cache", "notes/*", "history", "table")


@dataclass(frozen=True)
class Collected:
    objects: list[str]
    leftovers: list[str]
    """Scratch folders and partial files of steps that were killed."""
    bytes: int
    kept_objects: int
    kept_bytes: int
    notes: list[str] = field(default_factory=list)


def collect(project: Project, dry_run: bool = False) -> Collected:
    store = Store(project.store)
    if not store.exists:
        return Collected([], [], 0, 0, 0)
    with store.alone() if store.is_writable else store.reading():
        planner = Planner(load_project(project.path))  # it may have changed during the wait for the lock
        needed = for_building(planner) | _for_releases(planner)
        sizes = {digest: _size(store.objects.path(digest)) for digest in store.objects.digests()}
        unneeded, leftovers = sorted(sizes.keys() - needed), sorted(set(_leftovers(store)))
        freed = sum(map(sizes.__getitem__, unneeded))
        found = Collected(
            unneeded,
            list(map(str, leftovers)),
            freed + sum(map(_size, leftovers)),
            len(sizes) - len(unneeded),
            sum(sizes.values()) - freed,
            [
                f"Engines under names that the project no longer has were kept, since {status.spec} may be "
                f"one of them: {status.reasons[0]}"
                for status in unplanned(planner)[:1]
            ],
        )
        for path in () if dry_run else (*map(store.objects.path, unneeded), *leftovers):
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
    return {digest for release in releases for digest in release.objects}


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
