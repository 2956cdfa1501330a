"""`verify`: reading every byte of the store, and saying what is not as it was written."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from planforge.maintenance.gc import kept_releases, results
from planforge.planning.planner import Planner
from planforge.releases.ledger import Ledger
from planforge.releases.release import PROVENANCE_FILES
from planforge.runtime.files import sha256
from planforge.runtime.progress import SILENT, Reporter
from planforge.steps.timing_cache import cache_objects
from planforge.store.blobs import Blobs, DamagedRecordError
from planforge.store.store import Store

_REBUILD = "`planforge build` makes it again"
_PULL = "`planforge pull` fetches it again"
_RESTORE = "restore it from a backup"
_TIMINGS_LOST = "it is a timing cache, so the next build on its device will take longer"


@dataclass(frozen=True)
class Problem:
    path: str
    state: Literal["damaged", "missing", "edited"]
    remedy: str


@dataclass(frozen=True)
class Verified:
    objects: int
    records: int
    problems: list[Problem]
    harmless: list[Problem]
    """Damaged objects that no result or release rests on."""


def verify(planner: Planner, accept_edits: bool = False, reporter: Reporter = SILENT) -> Verified:
    """Hash every file again. Cached hashes of damaged objects are dropped, so that builds remake them."""
    store = planner.store
    if not store.exists:
        return Verified(0, 0, [], [])
    with store.reading():
        ledger = Ledger(store)
        journals = (ledger.journal, planner.revocations.journal)
        for journal in journals if accept_edits else ():
            journal.accept_edits()
        # What is needed is listed first: a build beside this one may add more, but only with its files.
        needed = _needed_objects(planner, ledger)
        referred = _needed_records(store, ledger)
        objects, records = _rehash(store.objects, reporter), _rehash(store.records, reporter)
    damaged = [digest for digest, whole in objects.items() if not whole]
    for digest in damaged:
        store.hashes.forget(str(store.objects.path(digest)))
    planner.sources.save()
    edited = f"{_RESTORE}, or accept it as it is with `planforge verify --accept-edits`"
    snapshots = [journal.read() for journal in journals]
    restore = _first_from_remote(planner, _RESTORE)
    problems = [
        *_problems(store.objects, objects, needed),
        *_problems(store.records, records, dict.fromkeys(referred | records.keys(), restore)),
        *(
            Problem(str(snapshot.own.path), "edited", f"{damage}; {edited}")
            for snapshot in snapshots
            if (damage := snapshot.own.damage)
        ),
        *(Problem(str(path), "edited", _PULL) for snapshot in snapshots for path in snapshot.damaged),
    ]
    caches = cache_objects(store)
    harmless = {
        digest: _TIMINGS_LOST if digest in caches else "nothing depends on it"
        for digest in set(damaged) - needed.keys()
    }
    return Verified(len(objects), len(records), problems, list(_problems(store.objects, objects, harmless)))


def _first_from_remote(planner: Planner, remedy: str) -> str:
    return f"{_PULL} if the remote has it; or else {remedy}" if planner.project.remote else remedy


def _problems(blobs: Blobs, whole: dict[str, bool], remedies: dict[str, str]) -> Iterator[Problem]:
    for digest, remedy in sorted(remedies.items()):
        if not whole.get(digest):
            yield Problem(str(blobs.path(digest)), "damaged" if digest in whole else "missing", remedy)


def _rehash(blobs: Blobs, reporter: Reporter) -> dict[str, bool]:
    digests, whole = list(blobs.digests()), {}
    with ThreadPoolExecutor(4) as pool:
        for digest, is_whole in zip(digests, pool.map(_is_whole, map(blobs.path, digests)), strict=True):
            whole[digest] = is_whole
            reporter.progress(f"reading {blobs.folder.name}", len(whole), len(digests))
    return whole


def _is_whole(path: Path) -> bool:
    try:
        return sha256(path) == path.name
    except OSError:
        return False


def _needed_objects(planner: Planner, ledger: Ledger) -> dict[str, str]:
    """The objects that results and releases need, each with the remedy for its loss."""
    needed = {
        digest: f"it is part of {result.slot}; {_first_from_remote(planner, _REBUILD)}"
        for result in results(planner)
        for digest in result.outputs.values()
    }
    # A release that another writer made or deployed may never have been fetched.
    own = {entry.release for entry in ledger.own_entries if entry.event == "release"}
    live = own & {site.live for site in ledger.sites if site.last in ledger.own_entries}
    remedy = _first_from_remote(planner, f"copy it back from a host, or {_RESTORE}")
    for release_id in kept_releases(planner.project, ledger):
        with suppress(DamagedRecordError):  # reported with the damaged records
            release = ledger.release(release_id)
            # After a rollback, older releases count as kept, though `gc` may rightly have freed them.
            held = (name for name in release.files if release.stored(planner.store, name).exists())
            for name in set(release.files if release_id in live else held) - set(PROVENANCE_FILES):
                needed[release.files[name]] = f"it is {name} of {release}; {remedy}"
    return needed


def _needed_records(store: Store, ledger: Ledger) -> set[str]:
    needed = store.manifest_ids() | {entry.record for entry in ledger.published.values() if entry.record}
    for manifest in filter(None, map(store.readable, store.manifest_ids())):
        needed.update(manifest.parents.values(), manifest.datasets.values(), manifest.details.values())
    for release_id in ledger.published:
        with suppress(DamagedRecordError):
            files = ledger.release(release_id).files
            needed.update(digest for name, digest in files.items() if name in PROVENANCE_FILES)
    return needed
