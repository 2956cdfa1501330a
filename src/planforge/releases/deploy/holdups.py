"""Whether what is built is what is live and, if not, why. The store alone tells: no host is contacted."""

from dataclasses import dataclass

from planforge.planning.planner import Planner
from planforge.releases.catalogue import places_of
from planforge.releases.draft import draft
from planforge.releases.ledger import Ledger, Site
from planforge.releases.live import RescoreDue
from planforge.runtime.errors import PlanforgeError


@dataclass(frozen=True)
class Prospect:
    """What a deployment of one release name to one target would do now."""

    release: str | None
    """The ID of what is built or, while its gate waits for the live model's score, that step's key."""
    sites: list[Site]
    refusal: str | None = None
    """Why nothing that is built may be released."""

    @classmethod
    def of(cls, planner: Planner, ledger: Ledger, name: str, target: str) -> "Prospect":
        sites: list[Site] = []
        try:
            sites = [ledger.site(place, name) for place in places_of(planner.project, target)]
            return cls(draft(planner, ledger, name, target).release.id, sites)
        except RescoreDue as due:  # a deployment does that, and then meets the gate
            return cls(due.key, sites)
        except PlanforgeError as error:
            return cls(None, sites, str(error))

    @property
    def behind(self) -> list[Site]:
        """The sites that lack what is built."""
        return [site for site in self.sites if site.live != self.release or site.pending]

    @property
    def holdups(self) -> list[str]:
        """Why what is built does not go live by itself."""
        if self.refusal:
            return [self.refusal]
        return [f"{site.place}: {why}" for site in self.behind if (why := self._holdup(site))]

    def _holdup(self, site: Site) -> str | None:
        if site.is_held:
            return (
                f"it is held at {site.name}@{site.live} after a rollback, or a deployment by ID. "
                f"`planforge deploy {site.name}` ends that"
            )
        last = site.entries[-1] if site.entries else None
        if last and last.release == self.release and last.outcome in ("failed", "unreachable"):
            return last.reason
        return None
