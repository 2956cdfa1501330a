"""What the store knows of each target's device, and which devices this machine may probe."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from planforge.project.schema import ProjectSettings
from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.messages import Request
from planforge.runtime.progress import SILENT, Reporter
from planforge.sources.plugins import files_on_target
from planforge.store.store import Store
from planforge.targets.devices import KnownDevice, last_known, observe
from planforge.targets.worker import Worker

SERVES_VARIABLE = "PLANFORGE_SERVES"

Reply = TypeVar("Reply")


class NeverReachedError(PlanforgeError):
    """A target has never been probed, so nothing can be planned for it."""


class Devices:
    def __init__(self, project: ProjectSettings, store: Store) -> None:
        self._project = project
        self._store = store
        self._notes = store.notes("devices")
        self._outages = store.notes("outages")
        self._known: dict[str, KnownDevice | None] = {}

    def worker(self, target: str, reporter: Reporter = SILENT) -> Worker:
        return Worker(target, self._project.targets[target], reporter)

    def call(self, target: str, request: Request[Reply], out: Path, reporter: Reporter) -> Reply:
        return self.worker(target, reporter).call(request, out)

    def last_known(self, target: str) -> KnownDevice | None:
        """The device as it was last probed, from the store. This never contacts it."""
        if target not in self._known:
            self._known[target] = last_known(self._notes, self.worker(target))
        return self._known[target]

    def require(self, target: str) -> KnownDevice:
        if known := self.last_known(target):
            return known
        raise NeverReachedError(
            self.outage(target)
            or f"target {target} has not been asked yet with these settings; `planforge build` does that"
        )

    def outage(self, target: str) -> str | None:
        """Why the last try to reach a target failed, if it did."""
        return self._outages.read(target, str)

    def refresh(
        self, target: str, reporter: Reporter = SILENT, *, afresh: bool = False, accept_loss: bool = False
    ) -> KnownDevice:
        require_within_reach(self._project, [target])
        self._store.create()
        worker, files = self.worker(target, reporter), files_on_target(self._project, target)
        try:
            known = observe(self._notes, worker, files, afresh=afresh, accept_loss=accept_loss)
        except PlanforgeError as error:
            self._outages.put(target, str(error))
            raise
        self._outages.drop(target)
        self._known[target] = known
        return known

    def refresh_all(self, targets: Iterable[str], reporter: Reporter = SILENT) -> None:
        """Probe targets in parallel. For one that does not answer, `outage` then gives the reason."""

        def ask(target: str) -> None:
            with suppress(PlanforgeError):
                self.refresh(target, reporter)

        self._store.create()
        with ThreadPoolExecutor(max_workers=32) as pool:
            list(pool.map(ask, set(targets)))


def within_reach(project: ProjectSettings, target: str) -> bool:
    """In a fleet, a target without `ssh` is the machine that serves its queue, and no other."""
    served = os.environ.get(SERVES_VARIABLE, "").split(",")
    return not project.fleet or bool(project.targets[target].ssh) or target in served


def require_within_reach(project: ProjectSettings, targets: Iterable[str]) -> None:
    if elsewhere := sorted({target for target in targets if not within_reach(project, target)}):
        raise InputError(
            f"This project has `fleet: true`, so only the machine that serves its queue can act as target "
            f"{', '.join(elsewhere)}. Launch the run from `planforge ui`, or choose others with --target. "
            f"On that machine itself, set {SERVES_VARIABLE}={elsewhere[0]}."
        )
