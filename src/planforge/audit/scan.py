"""What each engine file is, and whether it should still be there. It takes no GPU and no Dagster."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from planforge.audit.examiner import Examiner, Location
from planforge.audit.findings import Finding
from planforge.audit.latest import LatestAudits
from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.releases.catalogue import Place, places_of
from planforge.releases.deploy.hosts import HOSTS_AT_ONCE, worker_at
from planforge.releases.deploy.recovery import DraftLedger, recover
from planforge.releases.ledger import FOUND, Site
from planforge.releases.release import Release
from planforge.releases.shared_history import catch_up
from planforge.releases.sites import Sites
from planforge.remote.sync import RemoteError
from planforge.runtime.deploy.inventory import Inventory, Scan
from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.runtime.messages import Fingerprint, Probe
from planforge.store.blobs import DamagedRecordError


@dataclass(frozen=True)
class _Expected:
    """The release that a folder should hold."""

    release: Release
    shown: str
    target: str | None


@dataclass(frozen=True)
class _Survey:
    place: Place
    inventory: Inventory
    device: Fingerprint | str | None
    """The host's device, or why TensorRT does not start there."""


class Audit:
    def __init__(self, planner: Planner, watcher: Watcher = NOBODY, offline: bool = False) -> None:
        unread = None
        try:
            catch_up(planner, watcher.reporter("remote"), offline)
        except RemoteError as error:
            unread = str(error)
        self._planner = planner
        self._project = planner.project
        self._watcher = watcher
        self._ledger = DraftLedger(planner.store)
        self._sites = Sites(planner.project, self._ledger)
        self.latest = LatestAudits(planner.store)
        self.problems = list(
            filter(None, (unread, self._ledger.snapshot.damage, planner.revocations.snapshot.damage))
        )
        """Why the ledger or the revocations cannot be trusted. While there is any, no file is `current`."""
        self._examiner = Examiner(planner, self.problems)

    def files(self, paths: Sequence[str], target: str | None = None) -> list[Finding]:
        """Audit local files and folders. With a target, they must load on its device as last seen."""
        sites = [site for site in self._ledger.sites if site.place.host is None]
        inventory = Scan(tuple(paths), tuple(map(self._path, sites))).here()
        return self._named(_Survey(Place(None, ""), inventory, None), sites, target)

    def files_on(self, target: str, hosts: Sequence[str], paths: Sequence[str]) -> list[Finding]:
        """Audit files and folders on a target's hosts."""
        findings = []
        for place in places_of(self._project, target, hosts):
            sites = [site for site in self._ledger.sites if site.place.host == place.host]
            survey = self._survey(target, place, paths, sites)
            findings += [survey] if isinstance(survey, Finding) else self._named(survey, sites, target)
        return findings

    def target(self, target: str, hosts: Sequence[str] = (), name: str | None = None) -> list[Finding]:
        """Audit each host's deployment folder or, with `name`, that release name's part of it.

        What is still live in a folder that `deploy_to` named earlier is audited too.
        """
        own = self._own(target, hosts, name)
        has_only_former = own and not self._project.targets[target].deploy_to
        places = [] if has_only_former else places_of(self._project, target, hosts)
        sites: dict[Place, list[Site]] = {place: [] for place in places}
        for site in own:
            sites.setdefault(site.place, []).append(site)

        def survey(place: Place) -> _Survey | Finding:
            whole = [place.path(self._project, name or "")] if place in places else []
            each = (
                path for site in sites[place] for path in (self._path(site), site.live_path(self._project))
            )
            return self._survey(target, place, [*whole, *each], sites[place])

        with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
            surveys = list(pool.map(survey, sites))
        findings: list[Finding] = []
        for place, found in zip(sites, surveys, strict=True):
            if isinstance(found, Finding):
                findings.append(found)
                for site in sites[place]:
                    self.latest.put(site, [found])
            else:
                findings += self._findings(found, sites[place], target)
        return findings

    def _own(self, target: str, hosts: Sequence[str], name: str | None) -> list[Site]:
        """A folder is believed only where the ledger has nothing to hold it to."""

        def sites() -> list[Site]:
            return [site for site in self._sites.of(target, name) if not hosts or site.place.host in hosts]

        if unknown := [site for site in sites() if not site.entries]:
            recover(
                self._planner, self._ledger, target, unknown, self._watcher
            )  # the survey tells who is silent
        return sites()

    def _survey(
        self, target: str, place: Place, paths: Sequence[str], sites: Sequence[Site]
    ) -> _Survey | Finding:
        worker = worker_at(self._planner, target, place, self._watcher)
        inventory = None
        try:
            inventory = worker.ask(Scan(tuple(paths), tuple(map(self._path, sites))))
            return _Survey(place, inventory, worker.ask(Probe()).fingerprint if inventory.files else None)
        except PlanforgeError as error:
            if inventory is None or isinstance(error, UnreachableError):
                return Finding(paths[0], place.host, "unreachable", [str(error)])
            return _Survey(place, inventory, str(error))

    def _named(self, survey: _Survey, sites: Sequence[Site], target: str | None) -> list[Finding]:
        """Audit paths that the user named. An absent one is an error, unless something was deployed there."""
        findings, inventory = self._findings(survey, sites, target), survey.inventory
        expected = [
            f"{folder}/{name}"
            for folder, each in self._expectations(inventory, sites).items()
            for name in each.release.files
        ]
        for path in inventory.absent:
            if not any(PurePosixPath(file).is_relative_to(inventory.roots[path]) for file in expected):
                where = f" on {survey.place.host}" if survey.place.host else ""
                raise InputError(f"There is no file or folder {path}{where}, and nothing was deployed there.")
        return findings

    def _findings(self, survey: _Survey, sites: Sequence[Site], target: str | None) -> list[Finding]:
        """Judge the files, and keep the verdicts of each site that was wholly looked at."""
        inventory = survey.inventory
        left = {self._path(site): why for site in sites if (why := self._sites.left_behind(site))}
        # Deleting what was left behind retires it, so it is not missed.
        expected = [
            site
            for site in sites
            if self._path(site) not in left or site.live_path(self._project) not in inventory.absent
        ]
        found = dict(self._judge(survey, expected, target))
        for site in sites:
            path, live = self._path(site), inventory.sites[self._path(site)].folder
            folders = (f"{live}/", f"{inventory.roots.get(path, live)}/")
            own = [real for real in found if real.startswith(folders)]
            for real in own if path in left else ():
                found[real] = found[real].noting(f"{left[path]}; delete {path} once nothing loads from it")
            if switched := _switched_elsewhere(site, inventory.sites[path].release):
                found |= {real: found[real].noting(switched) for real in own}
            if inventory.covers(live):
                self.latest.put(site, [found[real] for real in own])
        return list(found.values())

    def _judge(
        self, survey: _Survey, sites: Sequence[Site], target: str | None
    ) -> Iterator[tuple[str, Finding]]:
        """Each file's real path, and its finding."""
        inventory, host = survey.inventory, survey.place.host
        expectations = self._expectations(inventory, sites)
        for real, file in inventory.files.items():
            path = PurePosixPath(real)
            expected = expectations.get(str(path.parent))
            own = target or (expected.target if expected else None)
            release = expected.release if expected and path.name in expected.release.files else None
            if release and not release.model_of(path.name):  # its runtime cache may start as a plan does
                is_listed = release.files[path.name] != file.sha256 or real in inventory.roots.values()
            else:
                is_listed = bool(release) or file.is_engine
            if is_listed:
                is_found = release is not None and self._ledger.published[release.id].reason == FOUND
                location = Location(host, own, survey.device or self._last_seen(own), release, is_found)
                yield real, self._examiner.examine(file, location)
        for folder, expected in expectations.items():
            for name in expected.release.files:
                if (real := f"{folder}/{name}") not in inventory.files and inventory.covers(real):
                    yield real, self._examiner.missing(f"{expected.shown}/{name}", host, expected.release)

    def _expectations(self, inventory: Inventory, sites: Sequence[Site]) -> dict[str, _Expected]:
        """The release that each real folder should hold: by the ledger, or else by its own release.json."""
        found = {}
        for folder, claimed in inventory.claims.items():
            with suppress(DamagedRecordError):  # it may be another store's
                found[folder] = _Expected(self._ledger.release(claimed), folder, None)
        for site in sites:
            live = inventory.sites[self._path(site)]
            looked = inventory.covers(live.folder) or any(
                root.startswith(f"{live.folder}/") for root in inventory.roots.values()
            )
            if looked and (release := site.expected(live.release)):
                target = site.entries[-1].target
                shown = site.live_path(self._project)
                known = target if target in self._project.targets else None
                try:
                    found[live.folder] = _Expected(self._ledger.release(release), shown, known)
                except DamagedRecordError as error:
                    self.problems += {str(error)} - set(self.problems)
        return found

    def _last_seen(self, target: str | None) -> Fingerprint | None:
        known = self._planner.devices.last_known(target) if target else None
        return known.device.fingerprint if known else None

    def _path(self, site: Site) -> str:
        return site.path(self._project)


def _switched_elsewhere(site: Site, live: str | None) -> str | None:
    if live is None or site.expected(live) in (None, live):
        return None
    return (
        f"the folder was switched to {site.name}@{live}, and not by this store. If a colleague did that, "
        f"`planforge deploy {site.name}@{live}` accepts it; a `remote` shares such switches"
    )
