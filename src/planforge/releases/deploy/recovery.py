"""Learning from a deploy folder what another store deployed there, as a fresh checkout must.

The folder's records are kept for lineage alone. None becomes a step's result, so no build trusts a host.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from planforge.lineage.ancestry import Ancestry
from planforge.planning.planner import Planner
from planforge.planning.watcher import Watcher
from planforge.releases.catalogue import Place, places_of
from planforge.releases.deploy.hosts import on_each_host
from planforge.releases.ledger import FOUND, Entry, Ledger, Site
from planforge.releases.release import PROVENANCE_FILES, Release
from planforge.runtime.deploy.deployment import LINEAGE
from planforge.runtime.deploy.recall import Recall, Recalled
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.inference.release import RECORD
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import typed
from planforge.store.store import Store
from planforge.targets.worker import Worker


class UnreadableReleaseError(PlanforgeError):
    """What is live on a host is not a release that can be read."""


class DraftLedger(Ledger):
    """For commands that change nothing: what is appended lasts only as long as this object."""

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        for stale in ("published", "sites"):
            self.__dict__.pop(stale, None)


def packed_lineage(store: Store, release: Release) -> bytes | None:
    """The records of all the steps behind a release, as a ZIP file. None if the store lacks any."""
    ancestry, packed = Ancestry(store), io.BytesIO()
    try:
        steps = [
            step
            for member in release.models.values()
            for manifest in member.manifests.values()
            for step in ancestry.line(ancestry.manifest(manifest))
        ]
        records = {
            each for step in steps for each in (step.id, *step.datasets.values(), *step.details.values())
        }
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for digest in sorted(records):
                archive.writestr(digest, store.records.path(digest).read_bytes())
    except (DamagedRecordError, FileNotFoundError):
        return None
    return packed.getvalue()


def recover(
    planner: Planner, ledger: Ledger, target: str, wanted: Sequence[Site], watcher: Watcher
) -> dict[Place, PlanforgeError]:
    """Bring the ledger up to date with some sites. Returns why, for each host that could not tell."""

    def ask(place: Place, worker: Worker) -> list[tuple[Site, Recalled]] | PlanforgeError:
        try:
            return [(site, recall(planner, worker, site)) for site in wanted if site.place == place]
        except PlanforgeError as error:
            return error

    places, silent = list(dict.fromkeys(site.place for site in wanted)), {}
    for place, answer in zip(places, on_each_host(planner, target, places, watcher, ask), strict=True):
        if isinstance(answer, PlanforgeError):
            silent[place] = answer
            continue
        for site, recalled in answer:
            try:
                if told := adopt(ledger, site, target, recalled):
                    watcher.reporter(place.host or target).log("info", told)
            except UnreadableReleaseError as error:
                silent[place] = error
    return silent


def recover_or_warn(planner: Planner, ledger: Ledger, name: str, target: str, watcher: Watcher) -> None:
    if planner.project.targets[target].deploy_to:
        sites = [ledger.site(place, name) for place in places_of(planner.project, target)]
        for place, error in recover(planner, ledger, target, sites, watcher).items():
            watcher.reporter(name).log("warning", f"{place} cannot tell what is live: {error}")


def recall(planner: Planner, worker: Worker, site: Site) -> Recalled:
    return worker.ask(Recall(site.path(planner.project), tuple(site.kept(0)), PROVENANCE_FILES))


def adopt(ledger: Ledger, site: Site, target: str, recalled: Recalled) -> str | None:
    """Enter in the ledger what a host has that it lacks. Returns a sentence about that, if there was any."""
    if recalled.kept is None or (live := recalled.live) is None:
        return None
    store, where = ledger.store, f"{site.place}/{site.name}"
    if store.exists and not store.is_writable:
        raise UnreadableReleaseError(f"{where} has a release that the read-only store cannot take in.")
    store.create()
    found = {
        each: release
        for each, files in recalled.kept.items()
        if (release := _taken_in(store, files)) and (release.id, release.name) == (each, site.name)
    }
    if live not in found:
        raise UnreadableReleaseError(
            f"What is live at {where} is unknown to this store, and its {RECORD} is missing or damaged."
        )
    stack = _stack(found, recalled.earlier, live)
    for release in (found[each] for each in stack if each not in ledger.published):
        record = store.records.put(release)
        ledger.append(Entry("release", "done", site.name, release.target, release.id, record, reason=FOUND))
    switch = Entry("deploy", "done", site.name, target, live, host=site.place.host, folder=site.place.folder)
    switch = replace(switch, reason=FOUND)
    if recalled.held and live in site.stack and site.live not in stack:
        ledger.append(replace(switch, event="rollback"))
    else:
        for each in stack[stack.index(site.live) + 1 :] if site.live in stack else stack:
            ledger.append(replace(switch, release=each, pinned=recalled.held and each == live))
    return f"{found[live]} is live at {where}, which this store did not know; its history was read there"


def _stack(found: Mapping[str, Release], earlier: Sequence[str] | None, live: str) -> list[str]:
    """Where the folder does not give the order of its releases, it is taken to be that of their making."""
    if earlier is None:
        older = (each for each in found if found[each].created < found[live].created)
        earlier = sorted(older, key=lambda each: found[each].created)
    return [*filter(found.__contains__, earlier), live]


def _taken_in(store: Store, files: Mapping[str, bytes]) -> Release | None:
    """Store a release's documents and lineage. Each goes under the digest of its own bytes."""
    try:
        release = typed(Release, json.loads(files[RECORD]))
    except ValueError:
        return None
    with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(io.BytesIO(files[LINEAGE])) as archive:
        for name in archive.namelist():
            store.records.put_bytes(archive.read(name))
    documents = {name: store.records.put_bytes(files[name]) for name in PROVENANCE_FILES if files[name]}
    return replace(release, files=release.files | documents)
