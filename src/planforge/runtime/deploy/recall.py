"""Reading a deployment's history from its folder, for a store that did not make it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from planforge.runtime.deploy.deployment import HISTORY, LINEAGE, RELEASE_ID, RELEASES, SWITCH, live_release
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import expanded, read_or_empty
from planforge.runtime.messages import Job, Request


@dataclass(frozen=True)
class Recalled:
    live: str | None
    earlier: tuple[str, ...] | None = None
    """The releases that rollbacks would go back through, oldest first. None if the folder does not say."""
    held: bool = False
    kept: dict[str, dict[str, bytes]] | None = None
    """For each release in the folder, its lineage and the `documents` that it has. None if not asked for."""


@dataclass(frozen=True)
class Recall(Request[Recalled]):
    """Say what is live and, unless that is `expected`, all that the folder tells of how it came to be."""

    site: str
    expected: tuple[str, ...]
    documents: tuple[str, ...]

    def run(self, job: Job) -> Recalled:
        root = expanded(self.site)
        try:
            live = live_release(root)
            if live is None or live in self.expected:
                return Recalled(live)
            kept = {
                folder.name: {
                    LINEAGE: read_or_empty(root / HISTORY / folder.name / LINEAGE),
                    **{name: read_or_empty(folder / name) for name in self.documents},
                }
                for folder in (root / RELEASES).glob("*")
                if RELEASE_ID.fullmatch(folder.name) and folder.is_dir()
            }
            return Recalled(live, *_last_switch(root / HISTORY / live), kept)
        except OSError as error:
            raise PlanforgeError(f"Cannot read {root}: {error.strerror}. Check its permissions.") from error


def _last_switch(folder: Path) -> tuple[tuple[str, ...] | None, bool]:
    try:
        switch = json.loads(read_or_empty(folder / SWITCH))
        return tuple(map(str, switch["earlier"])), bool(switch["held"])
    except (ValueError, LookupError, TypeError):
        return None, False
