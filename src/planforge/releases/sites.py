"""The deployments that each target answers for, among them those that the project file has left behind."""

from contextlib import suppress

from planforge.project.schema import ProjectSettings
from planforge.releases.catalogue import Place, places_of, release_targets, releases_of
from planforge.releases.ledger import Ledger, Site
from planforge.runtime.errors import InputError


class Sites:
    """A host or a target that has left the project file is never contacted, so it has none."""

    def __init__(self, project: ProjectSettings, ledger: Ledger) -> None:
        self._project, self._ledger = project, ledger
        self._places = {target: _places(project, target) for target in project.targets}
        self._named = {place for places in self._places.values() for place in places}
        self._released = {name: release_targets(project, each) for name, each in releases_of(project).items()}

    def of(self, target: str, name: str | None = None) -> list[Site]:
        """Those that the project file names, whether or not anything was deployed there, then the others."""
        section, places = self._project.targets[target], self._places[target]
        names = [own for own, targets in self._released.items() if target in targets and name in (None, own)]
        wanted = [self._ledger.site(place, own) for place in places for own in names]
        return wanted + [
            site
            for site in self._ledger.sites
            if name in (None, site.name) and site.furthest
            if (site.place in places and site.name not in names)
            or (
                site.place not in self._named
                and site.entries[-1].target == target
                and site.place.host in (section.hosts or (section.ssh,))
            )
        ]

    def left_behind(self, site: Site) -> str | None:
        """Why nothing is deployed to a site any more, if that is so."""
        if site.place not in self._named:
            return "`deploy_to` no longer names this folder"
        if not any(site.place in self._places[target] for target in self._released.get(site.name, ())):
            return f"the project no longer releases {site.name} here"
        return None


def _places(project: ProjectSettings, target: str) -> list[Place]:
    with suppress(InputError):  # it has no `deploy_to`, or one that a deployment refuses
        return places_of(project, target)
    return []
