"""What each engine file is, and whether it should still be there. It takes no GPU and no Dagster."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from planforge.audit.examiner import Examiner, Location
from planforge.audit.findings import Finding
from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.releases.catalogue import Place, places_of
from planforge.releases.deploy.rollout import HOSTS_AT_ONCE, worker_at
from planforge.releases.ledger import Ledger, Site
from planforge.releases.release import Release
from planforge.runtime.deploy.deployment import CURRENT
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
    def __init__(self, planner: Planner, watcher: Watcher = NOBODY) -> None:
        self._planner = planner
        self._project = planner.project
        self._watcher = watcher
        self._ledger = Ledger(planner.store)
        self.problems = list(
            filter(None, (self._ledger.snapshot.damage, planner.revocations.snapshot.damage))
        )
        """Damage to the ledger or the revocations. While there is any, no file is `current`."""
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
        """Audit each host's deployment folder or, with `name`, that release name's part of it."""
        places = places_of(self._project, target, hosts)
        sites = {
            place: [site for site in self._ledger.sites if site.place == place and name in (None, site.name)]
            for place in places
        }

        def survey(place: Place) -> _Survey | Finding:
            live = (f"{self._path(site)}/{CURRENT}" for site in sites[place])
            return self._survey(target, place, [place.path(self._project, name or ""), *live], sites[place])

        with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
            surveys = list(pool.map(survey, places))
        findings: list[Finding] = []
        for each in surveys:
            findings += [each] if isinstance(each, Finding) else self._judge(each, sites[each.place], target)
        return findings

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
        findings, inventory = list(self._judge(survey, sites, target)), survey.inventory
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

    def _judge(self, survey: _Survey, sites: Sequence[Site], target: str | None) -> Iterator[Finding]:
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
                yield self._examiner.examine(
                    file, Location(host, own, survey.device or self._last_seen(own), release)
                )
        for folder, expected in expectations.items():
            for name in expected.release.files:
                if f"{folder}/{name}" not in inventory.files and inventory.covers(f"{folder}/{name}"):
                    yield self._examiner.missing(f"{expected.shown}/{name}", host, expected.release)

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
                shown = f"{self._path(site)}/{CURRENT}"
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
        return site.place.path(self._project, site.name)
