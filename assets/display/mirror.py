"""Bringing Dagster's record of assets and checks up to date with the store, whoever changed that.

It writes an event only where the latest one is no longer true, so it can be called at any time.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from typing import TypeVar

import dagster as dg
from filelock import FileLock

from planforge.assets.display import events, readings
from planforge.assets.display.events import Shown, latest_record
from planforge.assets.display.readings import AUDIT, FRESH, Reading, worst_last
from planforge.assets.layout import assets_of, deployments, sites_shown
from planforge.assets.names import Namespace
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.specs import engine_specs
from planforge.releases.catalogue import release_targets, releases_of
from planforge.releases.ledger import Ledger
from planforge.releases.sites import Sites
from planforge.resources.internals import CheckRecord, latest_checks, report_check
from planforge.runtime.errors import PlanforgeError
from planforge.steps.core.step import DEVICE, Step, with_ancestors
from planforge.steps.engine import EngineStep
from planforge.steps.registry import VARIANT_STEPS

Item = TypeVar("Item")
Checks = dict[dg.AssetCheckKey, list[Reading]]
Verified = dict[dg.AssetKey, tuple[int, list[str]]]
"""The steps' assets that were found to be true: the ID of the latest event then, and of the manifests."""


class Mirror:
    """The planner must be new. The run `ended` counts as finished. After `seconds`, it stops."""

    def __init__(
        self,
        planner: Planner,
        names: Namespace,
        instance: dg.DagsterInstance,
        ended: str | None = None,
        seconds: float = math.inf,
    ) -> None:
        self._planner, self._names, self._instance = planner, names, instance
        self._ended, self._deadline = ended, time.monotonic() + seconds
        self._is_running: Callable[[str | None], bool] = cache(self._look_up_run)

    def everything(self, verified: Verified | None = None) -> None:
        """With `verified`, also the steps' results, which may have been made outside this instance."""
        self.sources()
        if verified is not None:
            self._steps(verified)
        self.engine_checks()
        self.shipping()
        self._planner.sources.save()

    def sources(self) -> None:
        project = self._planner.project
        sources = [((model, "onnx"), None) for model in project.models]
        sources += [(("datasets", name), None) for name in project.datasets]
        for asset, target in [*sources, *((DEVICE, target) for target in project.targets)]:
            with suppress(PlanforgeError, OSError):  # the check `fresh` says what is wrong
                self._show(events.of_source(self._planner, asset, target))

    def engine_checks(self) -> None:
        checks: Checks = defaultdict(list)
        for status in self._statuses:
            engine = self._names.key(status.spec.model, status.spec.variant, EngineStep.kind)
            checks[dg.AssetCheckKey(engine, FRESH)].append(readings.freshness(status))
            for kind in VARIANT_STEPS:
                if kind.asset and kind.asset.check_of:
                    checked = self._names.key(
                        status.spec.model, status.spec.variant, kind.asset.check_of.kind
                    )
                    with suppress(PlanforgeError):  # a damaged record, which `verify` reports
                        found = readings.verdict(self._planner.store, status, kind)
                        checks[dg.AssetCheckKey(checked, kind.kind)].append(found)
        self._check(checks)

    def shipping(self) -> None:
        planner, project, ledger = self._planner, self._planner.project, Ledger(self._planner.store)
        sites, checks = Sites(project, ledger), Checks()
        for name, settings in releases_of(project).items():
            for latest in (ledger.ids(name, target)[-1:] for target in release_targets(project, settings)):
                with suppress(PlanforgeError):
                    self._show(*(events.of_release(planner.store, ledger.release(each)) for each in latest))
        for name, targets in deployments(planner).items():
            for target in targets:
                with suppress(PlanforgeError):  # a damaged record, which the check `audit` reports
                    if live := events.of_deployment(
                        planner, ledger, target, sites_shown(planner, sites, target, name)
                    ):
                        self._show(live)
            for check, read in ((AUDIT, readings.audit), (FRESH, readings.liveness)):
                key = dg.AssetCheckKey(self._names.key(name, "deployment"), check)
                checks[key] = [read(planner, ledger, sites, name, target) for target in targets]
        self._check(checks)

    def unreadable(self, problem: str) -> None:
        """While the project file has a mistake, no engine of its last good version is known to be fresh."""
        checks: Checks = defaultdict(list)
        for spec in engine_specs(self._planner.project):
            key = dg.AssetCheckKey(self._names.key(spec.model, spec.variant, EngineStep.kind), FRESH)
            checks[key].append(Reading(spec.target, "failed", f"The project file cannot be read.\n{problem}"))
        self._check(checks)

    @cached_property
    def _statuses(self) -> list[EngineStatus]:
        return engine_statuses(self._planner)

    def _steps(self, verified: Verified) -> None:
        by_key: dict[dg.AssetKey, list[Step]] = defaultdict(list)
        for step in with_ancestors(*(step for status in self._statuses for step in status.steps)):
            if (assets := assets_of(step)) and not self._planner.is_due(step):
                by_key[self._names.key(*assets[0])].append(step)
        last = self._last_events(by_key)
        for key, steps in self._in_time(by_key.items()):
            results = [result for step in steps if (result := self._planner.status(step).result)]
            state = (last[key].storage_id if key in last else 0, [result.id for result in results])
            if verified.get(key) != state and not any(self._is_running(result.run) for result in results):
                for step, result in zip(steps, results, strict=True):
                    with suppress(PlanforgeError):
                        self._show(*events.of_step(self._planner, step, result))
                verified[key] = state

    def _show(self, *wanted: Shown) -> None:
        for shown in self._in_time(wanted):
            with self._lock():
                earlier = latest_record(self._instance, self._names.key(*shown.asset), shown.target)
                if not shown.is_in(self._names, earlier):
                    self._instance.report_runless_asset_event(shown.event(self._names))

    def _check(self, checks: Checks) -> None:
        with self._lock():
            latest = latest_checks(self._instance, list(checks))
            made = self._last_events({key.asset_key for key in checks})
            for key, found in self._in_time(checks.items()):
                *others, worst = worst_last(found)
                record, event = latest.get(key), made.get(key.asset_key)
                if self._is_under_way(record) or (record is None and worst.is_vacuous):
                    continue
                # The worst result tells of all targets, so if it stands, the others do.
                if not _says(record, worst.evaluation(key), event):
                    self._correct(key, others, worst)

    def _correct(self, key: dg.AssetCheckKey, others: Sequence[Reading], worst: Reading) -> None:
        is_last = False
        for reading in (*others, worst):
            record = latest_checks(self._instance, [key], reading.target).get(key)
            event = latest_record(self._instance, key.asset_key, reading.target)
            if self._is_under_way(record) or (record is None and reading.is_vacuous and reading is not worst):
                continue
            if not _says(record, evaluation := reading.evaluation(key, event), event):
                report_check(self._instance, evaluation)
                is_last = reading is worst
        latest = latest_checks(self._instance, [key]).get(key)
        if not is_last and not _says(latest, worst.evaluation(key), None):
            made = latest_record(self._instance, key.asset_key, worst.target)
            report_check(self._instance, worst.evaluation(key, made))

    def _lock(self) -> FileLock:
        self._planner.store.create()  # in a team's deployment, a tick may come before any build
        return self._planner.store.lock("mirror")

    def _last_events(self, keys: Iterable[dg.AssetKey]) -> dict[dg.AssetKey, dg.EventLogRecord]:
        entries = (record.asset_entry for record in self._instance.get_asset_records(list(keys)))
        return {each.asset_key: last for each in entries if (last := each.last_materialization_record)}

    def _is_under_way(self, record: CheckRecord | None) -> bool:
        return bool(record and record.status.name == "PLANNED" and self._is_running(record.run_id))

    def _look_up_run(self, run_id: str | None) -> bool:
        run = self._instance.get_run_by_id(run_id) if run_id and run_id != self._ended else None
        return bool(run and not run.is_finished)

    def _in_time(self, items: Iterable[Item]) -> Iterator[Item]:
        return takewhile(lambda _: time.monotonic() < self._deadline, items)


def _says(
    record: CheckRecord | None, wanted: dg.AssetCheckEvaluation, made: dg.EventLogRecord | None
) -> bool:
    """Whether the UI shows a result. It hides one from before the asset's latest materialisation."""
    if not (record and record.event and isinstance(found := record.evaluation, dg.AssetCheckEvaluation)):
        return False
    is_hidden = made and made.timestamp > record.event.timestamp
    said = (
        (each.partition, each.passed, each.severity, each.description, each.metadata)
        for each in (found, wanted)
    )
    return not is_hidden and next(said) == next(said)
