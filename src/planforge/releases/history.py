"""A name's releases for a target, and where they went."""

from collections import defaultdict
from dataclasses import dataclass

from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.releases.catalogue import places_of, releases_of, require_known
from planforge.releases.deploy.recovery import DraftLedger, recover_or_warn
from planforge.releases.descent import revoked
from planforge.releases.ledger import Entry, Ledger, Site
from planforge.releases.shared_history import catch_up_if_possible
from planforge.store.blobs import DamagedRecordError


@dataclass(frozen=True)
class ListedRelease:
    id: str
    target: str
    created: str
    by: str
    variants: dict[str, str]
    signed_by: str | None
    revoked: list[str]
    in_store: bool
    """False once `gc` has freed its files, or if another store made them."""
    live_at: list[str]


@dataclass(frozen=True)
class ReleaseHistory:
    releases: list[ListedRelease]
    deployments: list[Entry]
    """How each attempt ended. One that is only `started` was interrupted."""
    problems: list[str]


def history(planner: Planner, name: str, target: str, watcher: Watcher = NOBODY) -> ReleaseHistory:
    """A name's releases and deployments, including those from when a host belonged to another target."""
    catch_up_if_possible(planner, watcher.reporter(name))
    project, ledger = planner.project, DraftLedger(planner.store)
    require_known(
        project, name, {*releases_of(project), *(entry.name for entry in ledger.entries)}, "release"
    )
    if not (project.remote and ledger.ids(name, target)):  # or the remote has told of others' deployments
        recover_or_warn(planner, ledger, name, target, watcher)
    places = places_of(project, target) if project.targets[target].deploy_to else []
    hosts = {place.host for place in places} - {None}

    def is_relevant(site: Site) -> bool:
        was_in_target = any(each.target == target for each in site.entries)
        return site.place in places or site.place.host in hosts or was_in_target

    sites = [site for site in ledger.sites if site.name == name and is_relevant(site)]
    told = [
        each for site in sites for each in site.entries if each.outcome != "started" or each is site.pending
    ]
    wanted = {*ledger.ids(name, target), *(entry.release for entry in told)}
    releases, problems = [], list(filter(None, (ledger.snapshot.damage, planner.revocations.snapshot.damage)))
    live_at = defaultdict(list)
    for site in sites:
        live_at[site.live].append(str(site.place))
    for release_id in filter(wanted.__contains__, ledger.published):
        try:
            releases.append(_listed(planner, ledger, release_id, live_at[release_id]))
        except DamagedRecordError as error:
            problems.append(f"release {release_id}: {error}")
    return ReleaseHistory(releases, sorted(told, key=lambda entry: entry.time), problems)


def _listed(planner: Planner, ledger: Ledger, release_id: str, live_at: list[str]) -> ListedRelease:
    release, store = ledger.release(release_id), planner.store
    return ListedRelease(
        id=release.id,
        target=release.target,
        created=release.created,
        by=ledger.published[release_id].by,
        variants={model: member.variant for model, member in release.models.items()},
        signed_by=release.signed_by,
        revoked=[
            each for model in release.models for each in revoked(store, planner.revocations, release, model)
        ],
        in_store=all(store.objects.path(digest).exists() for digest in release.objects),
        live_at=live_at,
    )
