"""Releases and deployments, partitioned by target, and the scheduled audit of what is deployed."""

from collections.abc import Callable, Iterator, Sequence

import dagster as dg

from planforge.assets.automation.history import is_automatic
from planforge.assets.display import events, readings
from planforge.assets.display.events import Shown
from planforge.assets.display.metadata import table
from planforge.assets.display.readings import AUDIT, FRESH, Reading
from planforge.assets.jobs import asset_job, deploy_job
from planforge.assets.layout import deployments, sites_shown
from planforge.assets.names import Namespace, identifier, partitions, same_target
from planforge.assets.run import AssetRun, asset_op, check_op
from planforge.audit.scan import Audit
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.project.schema import ProjectSettings
from planforge.project.shipping import ReleaseSettings
from planforge.project.specs import targets_of
from planforge.releases.catalogue import release_scopes, release_targets, releases_of
from planforge.releases.deploy.rollout import DeployRequest, deploy
from planforge.releases.gates import GateError
from planforge.releases.ledger import Ledger
from planforge.releases.publish import publish
from planforge.releases.release import Release
from planforge.releases.sites import Sites
from planforge.reports.markdown import literal
from planforge.resources.internals import BACKFILL_TAG, PARTITION_TAG, AssetJob
from planforge.runtime.errors import PlanforgeError
from planforge.sources.urls.uses import model_uses

_CHECKS = {
    AUDIT: "The bytes on each host: as deployed, not revoked, and loadable there.",
    FRESH: "Whether what is built is what is live, and if not, what holds it back.",
}


def shipping_definitions(planner: Planner, names: Namespace) -> dg.Definitions:
    project = planner.project
    released = {name: release_targets(project, settings) for name, settings in releases_of(project).items()}
    assets = [
        _release(names, name, released[name], list(_engines(project, names, settings, released[name])))
        for name, settings in releases_of(project).items()
        if released[name]
    ]
    jobs: list[AssetJob] = []
    audited: dict[tuple[str, ...], list[dg.AssetCheckKey]] = {}
    for name, targets in deployments(planner).items():
        key = names.key(name, "deployment")
        assets.append(_deployment(names, name, targets, released.get(name, ())))
        assets += [_check(names, name, targets, check) for check in _CHECKS]
        told = f"Builds what is stale of {literal(name)}, releases it, deploys it and audits it."
        jobs.append(asset_job(project, names, deploy_job(names, name), [key], told))
        audited.setdefault(tuple(targets), []).append(dg.AssetCheckKey(key, AUDIT))
    schedules = []
    for group, checks in audited.items():  # a run cannot mix two sets of partitions
        what = literal(", ".join(check.asset_key.path[-2] for check in checks))
        job = asset_job(
            project,
            names,
            names.name(AUDIT, *(group if len(audited) > 1 else ())),
            dg.AssetSelection.checks(*checks),
            f"Hashes what is deployed of {what}, and says whether it should still be there. With no "
            f"partition, it does so on each of {literal(', '.join(group))}.",
        )
        jobs.append(job)
        schedules += [
            _schedule(project, job, each, what) for each in group if project.targets[each].audit_cron
        ]
    return dg.Definitions(assets=assets, jobs=jobs, schedules=schedules)


def _engines(
    project: ProjectSettings, names: Namespace, settings: ReleaseSettings, targets: Sequence[str]
) -> Iterator[dg.AssetDep]:
    for model in settings.models:
        for variant in project.models[model].variants:
            built = targets_of(project, model, variant)
            if settings.variant_of(model) in (None, variant) and set(built) & set(targets):
                for asset in ("engine", "benchmark"):
                    yield same_target(names.key(model, variant, asset), built, targets)


def _op(
    names: Namespace,
    asset: tuple[str, str],
    description: str,
    targets: Sequence[str],
    deps: list[dg.AssetDep],
    body: Callable[[AssetRun], Sequence[Shown]],
) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        names.key(*asset),
        deps=deps,
        description=description,
        partitions_def=partitions(targets),
        group_name=names.group(asset[0]),
        skippable=True,
    )
    return asset_op(names, names.name(*asset), [spec], body)


def _release(
    names: Namespace, name: str, targets: Sequence[str], engines: list[dg.AssetDep]
) -> dg.AssetsDefinition:
    def release(run: AssetRun) -> list[Shown]:
        target = run.context.partition_key
        try:
            return [events.of_release(run.planner.store, _published(run, name, target))]
        except GateError as refusal:
            if run.planner.project.targets[target].deploy_to:
                raise
            return _skipped(run, (name, "release"), f"Target {target} has no `deploy_to`, and: {refusal}")

    told = (
        f"The release {literal(name)}: the fastest engines that passed their gates, with their specs and "
        "provenance. It never changes."
    )
    return _op(names, (name, "release"), told, targets, engines, release)


def _deployment(
    names: Namespace, name: str, targets: Sequence[str], released: Sequence[str]
) -> dg.AssetsDefinition:
    def deployment(run: AssetRun) -> list[Shown]:
        planner, target = run.planner, run.context.partition_key
        sites = Sites(planner.project, Ledger(planner.store))
        if all(why := [sites.left_behind(site) for site in sites.of(target, name)]):
            return _skipped(
                run, (name, "deployment"), f"Nothing is deployed, since {next(iter(why), 'it is gone')}."
            )
        release = _published(run, name, target)
        run.show(events.of_release(planner.store, release))
        deliveries = deploy(planner, release, DeployRequest(name, target, by_hand=False, run=run.id), run.log)
        if failed := [f"{each.host or each.path}: {each.reason}" for each in deliveries if each.failed]:
            hosts = table(
                [{"host": each.host, "result": each.result, "live": each.live} for each in deliveries]
            )
            raise dg.Failure("\n".join(failed), {"hosts": hosts}, allow_retries=False)
        for each in deliveries:
            told = "; ".join(filter(None, (each.result.replace("_", " "), each.reason)))
            run.log.reporter(name).log(
                "warning" if each.reason else "info", f"{each.host or each.path}: {told}"
            )
        ledger = Ledger(planner.store)
        shown = sites_shown(planner, Sites(planner.project, ledger), target, name)
        live = events.of_deployment(planner, ledger, target, shown)
        return [live] if live else []

    told = (
        f"What is live of {literal(name)} on each host, and what it was made from. A host that was rolled "
        "back is left to `planforge deploy`."
    )
    deps = [same_target(names.key(name, "release"), released, targets)] if released else []
    return _op(names, (name, "deployment"), told, targets, deps, deployment)


def _published(run: AssetRun, name: str, target: str) -> Release:
    if not is_automatic(run.context.run):  # the sensors build by their own rules, and only settled files
        _build_what_is_stale(run, releases_of(run.planner.project)[name], target)
    return publish(run.planner, name, target, run.id, run.log.reporter(name))


def _build_what_is_stale(run: AssetRun, settings: ReleaseSettings, target: str) -> None:
    """A variant that fails is passed over, as the release then says."""
    run.download(model_uses(run.planner.project, settings.models))
    for scope in release_scopes(settings, target):
        run.planner.reassess()
        if all(status.steps and not status.due for status in engine_statuses(run.planner, scope)):
            continue
        run.device(target)
        for step in (step for status in engine_statuses(run.planner, scope) for step in status.steps):
            try:
                run.update(step)
            except PlanforgeError as error:
                run.log.reporter(str(step.slot)).log("warning", f"{step.slot}: {error}")


def _skipped(run: AssetRun, asset: tuple[str, str], why: str) -> list[Shown]:
    run.log.reporter(asset[0]).log("warning", f"Skipped. {why}")
    key = run.names.key(*asset)
    # Dagster fails a backfill, which "Materialize all" may be, if a partition is left unmaterialised.
    if BACKFILL_TAG in run.context.run.tags:
        earlier = events.latest_record(run.context.instance, key, run.target)
        return [Shown.unchanged(asset, run.target, earlier, {"skipped": why})]
    run.context.op_execution_context.log_event(dg.AssetObservation(key, None, {"skipped": why}, run.target))
    return []


def _check(names: Namespace, name: str, targets: Sequence[str], check: str) -> dg.AssetsDefinition:
    spec = dg.AssetCheckSpec(
        check,
        asset=names.key(name, "deployment"),
        description=_CHECKS[check],
        partitions_def=partitions(targets),
    )

    def read(run: AssetRun) -> list[Reading]:
        planner = run.planner
        planner.reassess()
        for target in ([run.target] if run.target else targets) if check == AUDIT else ():
            Audit(planner, run.log).target(target, name=name)
        ledger, reading = Ledger(planner.store), readings.audit if check == AUDIT else readings.liveness
        return [reading(planner, ledger, Sites(planner.project, ledger), name, target) for target in targets]

    return check_op(names, names.name(name, *["deployment"] * (check != AUDIT), check), spec, read)


def _schedule(project: ProjectSettings, job: AssetJob, target: str, what: str) -> dg.ScheduleDefinition:
    return dg.ScheduleDefinition(
        name=f"{job.name}_on_{identifier(target)}",
        job=job,
        cron_schedule=project.targets[target].audit_cron,
        execution_timezone=project.schedule.timezone if project.schedule else "UTC",
        # Dagster refuses `partition_key` for a job of checks alone. The tag is all that it would have set.
        execution_fn=lambda context: dg.RunRequest(tags={PARTITION_TAG: target}),
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Audits what is deployed of {what} on target {literal(target)}, at its `audit_cron`.",
    )
