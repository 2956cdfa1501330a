"""A project's commands, for Python. The command line calls these and prints what they return."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from planforge.api.logs import LogWatcher
from planforge.api.results import (
    AuditReport,
    BuildReport,
    BuiltEngine,
    DeployReport,
    EngineReport,
    RollbackReport,
    StatusReport,
)
from planforge.api.ui import has_ui, show_in_dagster
from planforge.planning.build import BuildSession
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.planning.watcher import Watcher
from planforge.project.loader import load_project
from planforge.project.specs import EVERYTHING, Scope, engine_specs
from planforge.releases.catalogue import choose_target, places_of
from planforge.reports.stored import table_is_due
from planforge.runtime.errors import InputError, PlanforgeError

if TYPE_CHECKING:
    from planforge.releases.deploy.rollout import Delivery
    from planforge.releases.diff import Diff

Names = str | Iterable[str] | None
AnyPath = str | os.PathLike[str]


class Project:
    """`path` is the project file or its folder. Default: $PLANFORGE_PROJECT, then ./planforge.yaml.

    Each call reads the project afresh. What stops a whole call is raised, as a PlanforgeError. What fails
    for one engine, host or file is in the result, whose `ok` is then False. Warnings go to the logger
    `planforge`.
    """

    def __init__(self, path: AnyPath | None = None, *, watcher: Watcher | None = None) -> None:
        self._path = load_project(None if path is None else Path(path)).path
        self._watcher = watcher or LogWatcher()

    def status(
        self,
        *,
        model: Names = None,
        variant: Names = None,
        target: Names = None,
        refresh: bool = False,
        offline: bool = False,
    ) -> StatusReport:
        """Which engines are stale, and why. Only with `refresh` is any device asked, or any URL downloaded.

        URLs are asked whether they have changed, unless `offline`.
        """
        planner, scope = self._planner(), Scope(*map(_listed, (model, variant, target)))
        specs = engine_specs(planner.project, scope)
        if refresh and offline:
            raise InputError("--refresh asks the devices and URLs, and --offline asks none. Give only one.")
        if refresh:
            planner.download((spec.model for spec in specs), self._watcher.reporter)
        elif not offline:
            planner.look_at_urls(spec.model for spec in specs)
        planner.check_sources(specs)
        if refresh:
            planner.devices.refresh_all(spec.target for spec in specs)
        report = StatusReport(
            [EngineReport.of(planner.store, each) for each in engine_statuses(planner, scope)]
        )
        planner.sources.save()
        return report

    def build(
        self,
        *,
        model: Names = None,
        variant: Names = None,
        target: Names = None,
        force: bool = False,
        parallel: bool = False,
    ) -> BuildReport:
        """Build, check and time what is stale.

        With `parallel`, each target gets a process, so a script needs `if __name__ == "__main__":`.
        """
        scope = Scope(*map(_listed, (model, variant, target)))
        job = BuildSession(load_project(self._path), scope, self._watcher, force)
        if job.has_work or _only_table_is_due(job):
            from planforge.assets.execution import execute  # Dagster takes seconds to import

            execute(job, parallel)
        return BuildReport([BuiltEngine.after(job.planner.store, result) for result in job.results()])

    def diff(self, name: str, *, target: str | None = None) -> "Diff":
        """What is built, against what is live. Nothing is released or deployed."""
        from planforge.releases.diff import diff

        planner, target = self._open(target)
        found = diff(planner, name, target, self._watcher)
        planner.sources.save()
        return found

    def deploy(
        self,
        name: str,
        *,
        target: str | None = None,
        host: Names = None,
        allow_io_change: bool = False,
        dry_run: bool = False,
        offline: bool = False,
    ) -> DeployReport:
        """Release what is built, or take the release `NAME@ID`, and make it live on the target's hosts."""
        from planforge.releases.deploy.rollout import DeployRequest, deploy
        from planforge.releases.publish import rehearse, resolve

        (planner, target), hosts, reporter = self._open(target), _listed(host), self._watcher.reporter(name)
        places_of(planner.project, target, hosts)  # a wrong call makes no release
        release = (rehearse if dry_run else resolve)(planner, name, target, reporter, offline)
        request = DeployRequest(
            release.name, target, hosts, allow_io_change, dry_run=dry_run, offline=offline
        )
        deliveries = deploy(planner, release, request, self._watcher)
        if not dry_run:
            self._follow_up(planner, release.name, target, deliveries)
        return DeployReport(deliveries, release)

    def rollback(
        self,
        name: str,
        *,
        target: str | None = None,
        host: Names = None,
        allow_io_change: bool = False,
        offline: bool = False,
    ) -> RollbackReport:
        """Take the latest release off its hosts, or go back to the earlier one `NAME@ID`."""
        from planforge.releases.deploy.rollout import DeployRequest, roll_back

        planner, target = self._open(target)
        name, has_id, prefix = name.partition("@")
        request = DeployRequest(name, target, _listed(host), allow_io_change, offline=offline)
        deliveries = roll_back(planner, request, prefix if has_id else None, self._watcher)
        self._follow_up(planner, name, target, deliveries)
        return RollbackReport(deliveries)

    def audit(
        self, *paths: AnyPath, target: str | None = None, host: Names = None, offline: bool = False
    ) -> AuditReport:
        """What each engine file is, and whether it should still be there. With no paths: a whole target."""
        from planforge.audit.scan import Audit

        planner, hosts, named = self._planner(), _listed(host), [os.fspath(path) for path in paths]
        job = Audit(planner, self._watcher, offline)
        if not named:
            findings = job.target(choose_target(planner.project, target), hosts)
        elif hosts:
            findings = job.files_on(choose_target(planner.project, target), hosts, named)
        else:
            findings = job.files(named, target and choose_target(planner.project, target))
        planner.sources.save()
        if job.latest.changed and has_ui(planner.project):
            show_in_dagster(planner.project, self._watcher)
        return AuditReport(findings, job.problems)

    def _planner(self) -> Planner:
        return Planner(load_project(self._path))

    def _open(self, target: str | None) -> tuple[Planner, str]:
        planner = self._planner()
        return planner, choose_target(planner.project, target)

    def _follow_up(self, planner: Planner, name: str, target: str, deliveries: Sequence["Delivery"]) -> None:
        """Audit the hosts that were switched, so that the UI's check is of what is live now."""
        from planforge.audit.scan import Audit

        if switched := [each for each in deliveries if each.switched]:
            with suppress(PlanforgeError):  # the check then says that it was not audited
                Audit(planner, offline=True).target(
                    target, [each.host for each in switched if each.host], name
                )
        planner.sources.save()
        if any(each.result != "unchanged" for each in deliveries):
            show_in_dagster(planner.project, self._watcher)


def _listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _only_table_is_due(job: BuildSession) -> bool:
    """Whether the table needs a run, as after a variant is removed. Not if a wrong input stops the build."""
    refused = any(status.failure for status in job.before)
    return not refused and table_is_due(job.planner, job.before if job.scope == EVERYTHING else None)
