"""What `planforge release` would choose today. Nothing is run or written."""

from collections.abc import Iterator
from dataclasses import dataclass

from planforge.planning.planner import Planner
from planforge.releases.catalogue import release_targets, releases_of
from planforge.releases.draft import draft
from planforge.releases.ledger import Ledger
from planforge.releases.live import RescoreDue
from planforge.runtime.errors import PlanforgeError


@dataclass(frozen=True)
class Outlook:
    """For one model of one release, on one target."""

    release: str
    model: str
    target: str
    variant: str | None
    """None if the release would be refused, or cannot be told without running something."""
    why: str
    undecided: bool = False


def outlooks(planner: Planner) -> Iterator[Outlook]:
    ledger = Ledger(planner.store)
    for name, settings in releases_of(planner.project).items():
        for target in release_targets(planner.project, settings):
            try:
                members = draft(planner, ledger, name, target).release.models
            except PlanforgeError as error:
                for model in settings.models:
                    yield Outlook(name, model, target, None, str(error), isinstance(error, RescoreDue))
            else:
                for model, member in members.items():
                    yield Outlook(name, model, target, member.variant, member.chosen_because)
