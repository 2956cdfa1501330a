"""What the store knows of each target's device, and which devices this machine may probe."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from planforge.project.schema import ProjectSettings
from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.runtime.messages import Request
from planforge.runtime.progress import SILENT, Reporter
from planforge.sources.plugins import files_on_target
from planforge.store.documents import typed
from planforge.store.store import Store
from planforge.targets.devices import KnownDevice, last_known, observe, shared_name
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
        self._borrowed = store.notes("borrowed")
        self._assumed: dict[str, str] = {}
        self._known: dict[str, KnownDevice | None] = {}

    def worker(self, target: str, reporter: Reporter = SILENT) -> Worker:
        return Worker(target, self._project.targets[target], reporter)

    def call(self, target: str, request: Request[Reply], out: Path, reporter: Reporter) -> Reply:
        if target in self._assumed:  # whatever answered now might not be the device that the keys are for
            raise UnreachableError(self._assumed[target])
        return self.worker(target, reporter).call(request, out)

    def last_known(self, target: str) -> KnownDevice | None:
        """The device as it was last probed, from the store. This never contacts it."""
        if target not in self._known:
            borrowed = self._project.remote and self._borrowed.read(self.shared_name(target), KnownDevice)
            self._known[target] = borrowed or self.seen_here(target)
        return self._known[target]

    def seen_here(self, target: str) -> KnownDevice | None:
        """The same, leaving out what other machines saw."""
        return last_known(self._notes, self.worker(target))

    def shared_name(self, target: str) -> str:
        """What the remote lists the device under."""
        return shared_name(self.worker(target), self._project.path.parent)

    def borrow(self, target: str, record: bytes) -> bool:
        """Go by what another machine saw, until the device answers. Returns whether the record is sound."""
        try:
            theirs, own = typed(KnownDevice, json.loads(record)), self.seen_here(target)
        except ValueError:
            return False
        # A target without `ssh` is another device on each machine.
        if own is None or (
            self._project.targets[target].ssh and own.seen.timestamp() < theirs.seen.timestamp()
        ):
            self._borrowed.put(self.shared_name(target), theirs)
            self._known[target] = theirs
        return True

    def assume(self, target: str, outage: str, reporter: Reporter) -> KnownDevice:
        """Plan for a device that does not answer as it was last seen, and run nothing on it."""
        known = self.require(target)
        if target not in self._assumed:
            self._assumed[target] = outage
            reporter.log(
                "warning",
                f"target {target} did not answer, so it is taken to be as it was seen on "
                f"{known.seen:%Y-%m-%d}. Nothing can be built or measured on it.",
            )
        return known

    def require(self, target: str) -> KnownDevice:
        if known := self.last_known(target):
            return known
        remedy = "`planforge pull` or `planforge build`" if self._project.remote else "`planforge build`"
        raise NeverReachedError(
            self.outage(target)
            or f"target {target} has not been asked yet with these settings; {remedy} does that"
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
        self._borrowed.drop(self.shared_name(target))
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
