"""The latest audit of each deployment, kept so that the UI can show it without contacting a host."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from planforge.audit.findings import Finding, Verdict
from planforge.planning.planner import Planner
from planforge.releases.descent import revoked
from planforge.releases.ledger import Ledger, Site
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of
from planforge.store.manifest import timestamp
from planforge.store.store import Store


@dataclass(frozen=True)
class FileVerdict:
    path: str
    verdict: Verdict
    reasons: list[str]


@dataclass(frozen=True)
class SiteAudit:
    time: str
    release: str | None
    """What the ledger said was live."""
    files: list[FileVerdict]


class LatestAudits:
    def __init__(self, store: Store) -> None:
        self._store, self._notes = store, store.notes("audits")
        self.changed = False
        """Whether an audit that was put found anything other than the one before."""

    def get(self, site: Site) -> SiteAudit | None:
        """None if the site has not been audited since its release went live."""
        found = self._notes.read(_note_name(site), SiteAudit)
        return found if found and found.release == site.live else None

    def put(self, site: Site, findings: Iterable[Finding]) -> None:
        files = [FileVerdict(each.path, each.verdict, each.reasons) for each in findings]
        earlier = self.get(site)
        if self._store.exists and (files or earlier or site.live):
            with suppress(OSError):  # a read-only store can be audited too
                self._notes.put(_note_name(site), SiteAudit(timestamp(), site.live, files))
                self.changed |= earlier is None or earlier.files != files

    def is_empty(self, site: Site) -> bool:
        """Whether the latest audit found nothing there, and missed nothing."""
        return bool((found := self.get(site)) and not found.files)


def revoked_files(planner: Planner, ledger: Ledger, site: Site) -> Iterator[FileVerdict]:
    """The live engines that are revoked. The store alone tells that."""
    if not (site.live and planner.revocations.by_digest):
        return
    with suppress(DamagedRecordError):  # which an audit reports
        release = ledger.release(site.live)
        for model, member in release.models.items():
            if behind := revoked(planner.store, planner.revocations, release, model):
                yield FileVerdict(f"{site.live_path(planner.project)}/{member.engine}", "revoked", behind)


def _note_name(site: Site) -> str:
    return digest_of([site.place, site.name])
