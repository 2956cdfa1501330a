"""Deploying and rolling back: the same checks and the same switch, host by host."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.releases.catalogue import Place, places_of, releases_of, require_known
from planforge.releases.deploy.compatibility import interface_changes, why_unloadable
from planforge.releases.deploy.hosts import on_each_host
from planforge.releases.deploy.recovery import (
    DraftLedger,
    UnreadableReleaseError,
    adopt,
    packed_lineage,
    recall,
    recover,
)
from planforge.releases.gates import GateError, require_shippable
from planforge.releases.ledger import Entry, Event, Ledger, Site
from planforge.releases.release import Release
from planforge.releases.shared_history import catch_up, fetch, share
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
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of, typed
from planforge.targets.worker import Worker

HostResult = Literal["deployed", "would_deploy", "rolled_back", "unchanged", "held", "failed", "unreachable"]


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
    dry_run: bool = False
    """Make each host's checks, and change nothing."""
    offline: bool = False
    """Leave the remote alone."""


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
    latest = _last_released(Ledger(planner.store), release)
    is_latest = latest is not None and latest.release == release.id
    pinned = request.by_hand and not is_latest
    deliveries = _on_each_host(planner, request, watcher, lambda rollout: rollout.deploy(release, pinned))
    if latest and is_latest and _last_released(ledger := Ledger(planner.store), release) != latest:
        ledger.append(latest)  # the releases that were found on the hosts came before it
    if not request.dry_run:
        share(planner, watcher.reporter(request.name), request.offline)
    return deliveries


def _last_released(ledger: Ledger, release: Release) -> Entry | None:
    return next((ledger.published[each] for each in reversed(ledger.ids(release.name, release.target))), None)


def roll_back(
    planner: Planner, request: DeployRequest, to: str | None = None, watcher: Watcher = NOBODY
) -> list[Delivery]:
    """Take each host to the earlier release whose ID starts with `to`, or else undo the latest release.

    Without `to`, a host that lacks the latest release is left alone: it was not a canary, or is already back.
    """
    catch_up(planner, watcher.reporter(request.name), request.offline)
    ledger = Ledger(planner.store)
    names = {*releases_of(planner.project), *(site.name for site in ledger.sites)}
    require_known(planner.project, request.name, sorted(names), "release")
    places = places_of(planner.project, request.target, request.hosts)
    silent = recover(
        planner, ledger, request.target, [ledger.site(place, request.name) for place in places], watcher
    )
    wanted = None if to is None else ledger.find(request.name, to).id
    latest = None if wanted else _latest([ledger.site(place, request.name) for place in places])
    deliveries = _on_each_host(planner, request, watcher, lambda each: each.roll_back(wanted, latest, silent))
    share(planner, watcher.reporter(request.name), request.offline)
    return deliveries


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


def _on_each_host(
    planner: Planner, request: DeployRequest, watcher: Watcher, act: Callable[["_HostRollout"], Delivery]
) -> list[Delivery]:
    def run(place: Place, worker: Worker) -> Delivery:
        return _HostRollout(planner, request, place, worker).run(act)

    places = places_of(planner.project, request.target, request.hosts)
    planner.store.create()
    with planner.store.scratch():
        return on_each_host(planner, request.target, places, watcher, run)


class _HostRollout:
    """One host's part of a deployment or a rollback."""

    def __init__(self, planner: Planner, request: DeployRequest, place: Place, worker: Worker) -> None:
        self._worker = worker
        self._planner, self._request, self._place = planner, request, place
        self._ledger = (DraftLedger if request.dry_run else Ledger)(planner.store)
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

    def deploy(self, release: Release, pinned: bool) -> Delivery:
        entry = self._entry = replace(self._started("deploy", release.id), pinned=pinned)
        self._settle_pending()
        return self._if_held() or self._install(release, entry)

    def _if_held(self) -> Delivery | None:
        if self._request.by_hand or not self._site.is_held:
            return None
        why = "it was rolled back or pinned; only `planforge deploy` undoes that"
        return self._delivery("held", self._site.live, why)

    def roll_back(
        self, wanted: str | None, latest: str | None, silent: Mapping[Place, PlanforgeError]
    ) -> Delivery:
        if self._place in silent and not self._site.entries:
            raise silent[self._place]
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
            require_shippable(self._planner, release, self._request.target, self._worker.reporter)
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
            live = self._worker.ask(Inspect(HostRelease(self._path, pending.release, {}), {})).live
            reason = f"interrupted; started by {pending.by} at {pending.time}"
            self._ledger.append(
                replace(pending, outcome="done" if live == pending.release else "abandoned", reason=reason)
            )

    def _install(self, release: Release, entry: Entry) -> Delivery:
        device = self._worker.ask(Probe()).fingerprint
        found = (why_unloadable(release.device, each.builder, device) for each in release.models.values())
        if reasons := dict.fromkeys(chain.from_iterable(found)):
            raise GateError(f"{release} cannot load here: {'; '.join(reasons)}. Build for this device.")
        on_host = HostRelease(self._path, release.id, release.files)
        plugins = (plugin for member in release.models.values() for plugin in member.plugins)
        state = self._worker.ask(
            Inspect(on_host, {each.library: each.sha256 for each in plugins if each.on_target})
        )
        if state.live and state.live not in self._site.kept(0):
            self._recover()
            if held := self._if_held():
                return held
        site, is_dry = self._site, self._request.dry_run
        lineage = None if state.has_lineage or is_dry else packed_lineage(self._planner.store, release)
        if state.live == site.live == release.id and not state.lacking and site.is_held == entry.holds:
            if lineage and not state.obstacle:
                self._worker.ask(Stage(on_host, {}, lineage))
            return self._delivery("unchanged", state.live)
        self._require_same_interface(state, release)
        if state.obstacle:
            raise PlanforgeError(state.obstacle)
        sources = self._sources(release, state.lacking)
        if is_dry:
            untried = "a dry run copies nothing, so the engines were not loaded on its GPU"
            return self._delivery("would_deploy", state.live, untried if device.gpu else None)
        if sources or lineage:
            self._worker.ask(Stage(on_host, sources, lineage))
        if device.gpu:
            self._worker.ask(TryLoading(on_host, tuple(release.models)))
        self._switch(on_host, entry, state.live)
        return self._delivery("deployed" if entry.event == "deploy" else "rolled_back", state.live)

    def _switch(self, on_host: HostRelease, entry: Entry, live: str | None) -> None:
        done = replace(entry, outcome="done")
        after = self._site.after(done)
        count = self._planner.project.targets[self._request.target].keep_releases
        keep = {*after.kept(count), *filter(None, [live])}
        self._ledger.append(entry)
        earlier = tuple(filter(keep.__contains__, after.stack[:-1]))
        self._worker.ask(Switch(on_host, tuple(keep), earlier, entry.holds))
        self._ledger.append(done)

    def _recover(self) -> None:
        """Without the host's history, the switch would delete the releases that it keeps for rollbacks."""
        site, reporter = self._site, self._worker.reporter
        try:
            if told := adopt(
                self._ledger, site, self._request.target, recall(self._planner, self._worker, site)
            ):
                reporter.log("info", told)
        except UnreadableReleaseError as error:
            reporter.log("warning", f"{error} There will be no rolling back to it.")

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
                self._worker.reporter.log("warning", f"{model} has new preprocessing; see its release.json")

    def _live_release(self, state: HostState) -> Release | None:
        """The live release, from the ledger or, if another store deployed it, the host's release.json."""
        with suppress(DamagedRecordError):
            return self._ledger.release(state.live) if state.live else None
        with suppress(ValueError):
            return typed(Release, json.loads(state.live_record or b""))
        return None

    def _sources(self, release: Release, lacking: Sequence[str]) -> dict[str, Path]:
        fetch(
            self._planner, release.objects & {release.files[name] for name in lacking}, self._request.offline
        )
        sources = {name: release.stored(self._planner.store, name) for name in lacking}
        if gone := [name for name, path in sources.items() if not path.is_file()]:
            raise PlanforgeError(
                f"Neither the host nor the store still has {', '.join(gone)} of {release}. Deploy a later "
                "release. `keep_releases` says how many `planforge gc` keeps."
            )
        return sources

    def _delivery(self, result: HostResult, previous: str | None, reason: str | None = None) -> Delivery:
        release = self._entry.release if self._entry else None
        return Delivery(self._place.host, f"{self._path}/{CURRENT}", result, release, previous, reason)
