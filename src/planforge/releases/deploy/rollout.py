"""Deploying and rolling back: the same checks and the same switch, host by host."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.releases.catalogue import Place, places_of, releases_of, require_known
from planforge.releases.deploy.compatibility import interface_changes, why_unloadable
from planforge.releases.gates import GateError, require_shippable
from planforge.releases.ledger import Entry, Event, Ledger, Site
from planforge.releases.release import Release
from planforge.runtime.deploy.deployment import (
    CURRENT,
    HostRelease,
    HostState,
    Inspect,
    Stage,
    Switch,
    TryLoading,
)
from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.runtime.messages import Probe
from planforge.sources.devices import require_within_reach
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of, typed
from planforge.targets.worker import Worker

HostResult = Literal["deployed", "rolled_back", "unchanged", "held", "failed", "unreachable"]

HOSTS_AT_ONCE = 16


@dataclass(frozen=True)
class DeployRequest:
    name: str
    target: str
    hosts: Sequence[str] = ()
    """Default: all of the target's."""
    allow_io_change: bool = False
    by_hand: bool = True
    """False for automatic deployments, which leave a held host alone."""
    run: str | None = None


@dataclass(frozen=True)
class Delivery:
    """The result of a deployment or a rollback on one host."""

    host: str | None
    path: str
    result: HostResult
    release: str | None
    previous: str | None = None
    reason: str | None = None

    @property
    def failed(self) -> bool:
        return self.result in ("failed", "unreachable")

    @property
    def switched(self) -> bool:
        return self.result in ("deployed", "rolled_back")

    @property
    def live(self) -> str | None:
        return self.release if self.switched else self.previous


def deploy(
    planner: Planner, release: Release, request: DeployRequest, watcher: Watcher = NOBODY
) -> list[Delivery]:
    """Make a release live on each host. Take it from `publish` or `resolve`, which check its gates."""
    return _on_each_host(planner, request, watcher, lambda rollout: rollout.deploy(release))


def roll_back(
    planner: Planner, request: DeployRequest, to: str | None = None, watcher: Watcher = NOBODY
) -> list[Delivery]:
    """Take each host to the earlier release whose ID starts with `to`, or else undo the latest release.

    Without `to`, a host that lacks the latest release is left alone: it was not a canary, or is already back.
    """
    ledger = Ledger(planner.store)
    names = {*releases_of(planner.project), *(site.name for site in ledger.sites)}
    require_known(planner.project, request.name, sorted(names), "release")
    wanted = None if to is None else ledger.find(request.name, to).id
    places = places_of(planner.project, request.target, request.hosts)
    latest = None if wanted else _latest([ledger.site(place, request.name) for place in places])
    return _on_each_host(planner, request, watcher, lambda rollout: rollout.roll_back(wanted, latest))


def _latest(sites: Sequence[Site]) -> str | None:
    """The release to undo: the one whose hosts would go back to what all other hosts already have."""
    stacks = [stack for site in sites if (stack := site.furthest)]
    live = {stack[-1] for stack in stacks}
    ahead = [
        release
        for release in live
        if live - {release} <= {before for stack in stacks if stack[-1] == release for before in stack[-2:-1]}
    ]
    if live and len(ahead) != 1:
        raise InputError(
            f"The hosts have different releases ({', '.join(sorted(live))}), and none is plainly the one "
            f"to undo. Name hosts with --host, or where to go with {sites[0].name}@ID."
        )
    return next(iter(ahead), None)


def worker_at(planner: Planner, target: str, place: Place, watcher: Watcher = NOBODY) -> Worker:
    if place.host is None:
        require_within_reach(planner.project, [target])
    return planner.devices.worker(target, watcher.reporter(place.host or target)).on(place.host)


def _on_each_host(
    planner: Planner, request: DeployRequest, watcher: Watcher, act: Callable[["_HostRollout"], Delivery]
) -> list[Delivery]:
    places = places_of(planner.project, request.target, request.hosts)
    rollouts = [
        _HostRollout(planner, request, place, worker_at(planner, request.target, place, watcher))
        for place in places
    ]
    planner.store.create()
    with planner.store.scratch(), ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
        try:
            return list(pool.map(lambda rollout: rollout.run(act), rollouts))
        except BaseException:  # Ctrl-C reaches only this thread
            for rollout in rollouts:
                rollout.worker.cancel()
            raise


class _HostRollout:
    """One host's part of a deployment or a rollback."""

    def __init__(self, planner: Planner, request: DeployRequest, place: Place, worker: Worker) -> None:
        self.worker = worker
        self._planner, self._request, self._place = planner, request, place
        self._ledger = Ledger(planner.store)
        self._path = place.path(planner.project, request.name)
        self._entry: Entry | None = None

    def run(self, act: Callable[["_HostRollout"], Delivery]) -> Delivery:
        """Run `act` under the host's lock. An error becomes a result, so that other hosts go on."""
        with self._planner.store.lock(f"deploy-{digest_of([self._place, self._request.name])}"):
            try:
                return act(self)
            except PlanforgeError as error:
                result: Literal["failed", "unreachable"]
                result = "unreachable" if isinstance(error, UnreachableError) else "failed"
                if self._entry:
                    self._ledger.append(replace(self._entry, outcome=result, reason=str(error)))
                return self._delivery(result, self._site.live, str(error))

    def deploy(self, release: Release) -> Delivery:
        pinned = self._request.by_hand and self._ledger.ids(release.name, release.target)[-1:] != [release.id]
        entry = self._entry = replace(self._started("deploy", release.id), pinned=pinned)
        self._settle_pending()
        if self._site.is_held and not self._request.by_hand:
            return self._delivery(
                "held", self._site.live, "it was rolled back or pinned; only `planforge deploy` undoes that"
            )
        return self._install(release, entry)

    def roll_back(self, wanted: str | None, latest: str | None) -> Delivery:
        previous, pending = self._site.live, self._site.pending
        self._settle_pending()
        resumed = pending.release if pending and pending.event == "rollback" else None
        if resumed and self._site.live == (wanted or resumed) != previous:
            self._entry = pending  # the same command again finishes it, and does not go back twice
            return self._delivery("rolled_back", previous)
        live = self._site.live
        if live == wanted if wanted else live != latest:
            if live and not self._site.is_held:  # or `auto_deploy` would bring it what was just undone
                self._ledger.append(replace(self._started("rollback", live), outcome="done"))
            return self._delivery("unchanged", live)
        earlier = self._site.stack[:-1]
        if not earlier or wanted not in (None, *earlier):
            raise GateError(
                f"There is no earlier release {f'{wanted} ' if wanted else ''}here to go back to. "
                f"See `planforge history {self._request.name}`."
            )
        release = self._ledger.release(wanted or earlier[-1])
        entry = self._entry = self._started("rollback", release.id)
        try:
            require_shippable(self._planner, release, self._request.target)
        except GateError as error:
            further = f"`planforge rollback {release.name}@ID` goes further back"
            raise GateError(f"{error}\n{further if earlier[1:] else 'Deploy a new one'}.") from None
        return self._install(release, entry)

    @property
    def _site(self) -> Site:
        return self._ledger.site(self._place, self._request.name)

    def _started(self, event: Event, release: str) -> Entry:
        request, place = self._request, self._place
        entry = Entry(event, "started", request.name, request.target, release, run=request.run)
        return replace(entry, host=place.host, folder=place.folder)

    def _settle_pending(self) -> None:
        if pending := self._site.pending:
            live = self.worker.ask(Inspect(HostRelease(self._path, pending.release, {}), {})).live
            reason = f"interrupted; started by {pending.by} at {pending.time}"
            self._ledger.append(
                replace(pending, outcome="done" if live == pending.release else "abandoned", reason=reason)
            )

    def _install(self, release: Release, entry: Entry) -> Delivery:
        device = self.worker.ask(Probe()).fingerprint
        found = (why_unloadable(release.device, each.builder, device) for each in release.models.values())
        if reasons := dict.fromkeys(chain.from_iterable(found)):
            raise GateError(f"{release} cannot load here: {'; '.join(reasons)}. Build for this device.")
        on_host = HostRelease(self._path, release.id, release.files)
        plugins = (plugin for member in release.models.values() for plugin in member.plugins)
        state = self.worker.ask(
            Inspect(on_host, {each.library: each.sha256 for each in plugins if each.on_target})
        )
        site = self._site
        if state.live == site.live == release.id and not state.lacking and site.is_held == entry.holds:
            return self._delivery("unchanged", state.live)
        self._require_same_interface(state, release)
        if state.lacking:
            self._stage(release, on_host, state.lacking)
        if device.gpu:
            self.worker.ask(TryLoading(on_host, tuple(release.models)))
        self._ledger.append(entry)
        done = replace(entry, outcome="done")
        kept = site.after(done).kept(self._planner.project.targets[self._request.target].keep_releases)
        self.worker.ask(Switch(on_host, tuple({*kept, *filter(None, [state.live])})))
        self._ledger.append(done)
        return self._delivery("deployed" if entry.event == "deploy" else "rolled_back", state.live)

    def _require_same_interface(self, state: HostState, release: Release) -> None:
        if not (live := self._live_release(state)):
            return
        if (changes := list(interface_changes(live, release))) and not self._request.allow_io_change:
            raise GateError(
                f"{release} differs from the live {live} in its inputs or outputs: {'; '.join(changes)}. "
                "Once the programs that call it are ready, add --allow-io-change."
            )
        for model in live.models.keys() & release.models.keys():
            if live.models[model].preprocessing != release.models[model].preprocessing:
                self.worker.reporter.log("warning", f"{model} has new preprocessing; see its release.json")

    def _live_release(self, state: HostState) -> Release | None:
        """The live release, from the ledger or, if another store deployed it, the host's release.json."""
        with suppress(DamagedRecordError):
            return self._ledger.release(state.live) if state.live else None
        with suppress(ValueError):
            return typed(Release, json.loads(state.live_record or b""))
        return None

    def _stage(self, release: Release, on_host: HostRelease, lacking: Sequence[str]) -> None:
        sources = {name: release.stored(self._planner.store, name) for name in lacking}
        if gone := [name for name, path in sources.items() if not path.is_file()]:
            raise PlanforgeError(
                f"Neither the host nor the store still has {', '.join(gone)} of {release}. Deploy a later "
                "release. `keep_releases` says how many `planforge gc` keeps."
            )
        self.worker.ask(Stage(on_host, sources))

    def _delivery(self, result: HostResult, previous: str | None, reason: str | None = None) -> Delivery:
        release = self._entry.release if self._entry else None
        return Delivery(self._place.host, f"{self._path}/{CURRENT}", result, release, previous, reason)
