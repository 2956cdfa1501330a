"""Which deployments the schedule and the sensor should launch."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile

from planforge.planning.planner import Planner
from planforge.releases.catalogue import places_of, release_targets, releases_of
from planforge.releases.draft import draft
from planforge.releases.ledger import Ledger, Site
from planforge.runtime.errors import PlanforgeError
from planforge.store.documents import digest_of

FIRST_PAUSE = timedelta(minutes=15)
MOST_TRIES = 8  # with pauses that double, a host has about 32 hours to come back


@dataclass(frozen=True)
class Due:
    name: str
    target: str
    key: str
    """The same until a try has left its mark in the ledger, so that a run that cannot is launched once."""


def due_deployments(planner: Planner, now: datetime | None = None) -> list[Due]:
    """Starts nothing and waits on no device."""
    project, ledger, found = planner.project, Ledger(planner.store), []
    for name, settings in releases_of(project).items():
        opted_in = [target for target, section in project.targets.items() if section.auto_deploy]
        for target in (target for target in opted_in if target in release_targets(project, settings)):
            with suppress(PlanforgeError):  # not built yet, or stopped by a gate
                release = draft(planner, ledger, name, target).release.id
                sites = [ledger.site(place, name) for place in places_of(project, target)]
                if any(_wants(site, release, now or datetime.now(UTC)) for site in sites):
                    state = digest_of([(site.place, len(site.entries)) for site in sites])[:12]
                    found.append(Due(name, target, f"deploy/{name}/{target}/{release}/{state}"))
    return found


def _wants(site: Site, release: str, now: datetime) -> bool:
    if site.is_held or (site.live == release and not site.pending):
        return False
    since = takewhile(
        lambda entry: entry.release == release and entry is not site.last, reversed(site.entries)
    )
    tries = [entry for entry in since if entry.outcome in ("failed", "unreachable", "abandoned")]
    if not tries:
        return True
    if tries[0].outcome == "failed" or len(tries) >= MOST_TRIES:
        return False
    return bool(now - datetime.fromisoformat(tries[0].time) >= FIRST_PAUSE * 2 ** (len(tries) - 1))
