"""Releases and deployments, partitioned by target, and the scheduled audit of what is deployed."""

from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg
from dagster._core.storage.tags import PARTITION_NAME_TAG

from planforge.assets.history import task_tags
from planforge.assets.keys import identifier, key, partitions, same_target
from planforge.assets.metadata import materialization, plain_failures, table
from planforge.audit.findings import FAILING
from planforge.audit.scan import Audit
from planforge.planning.planner import Planner
from planforge.project.schema import Project
from planforge.project.shipping import ReleaseSettings
from planforge.project.specs import targets_of
from planforge.releases.catalogue import release_targets, releases_of
from planforge.releases.deploy.rollout import Delivery, DeployRequest, deploy
from planforge.releases.publish import publish
from planforge.releases.release import Release
from planforge.resources.instance import open_instance
from planforge.resources.store import StoreResource
from planforge.scheduling.agenda import DueDeployment
from planforge.store.store import Store

AUDIT = "audit"


def shipping_definitions(planner: Planner) -> dg.Definitions:
    project = planner.project
    assets: list[dg.AssetsDefinition] = []
    jobs: list[Any] = []
    audited: dict[tuple[str, ...], list[dg.AssetCheckKey]] = {}
    for name, settings in releases_of(project).items():
        if targets := release_targets(project, settings):
            assets.append(_release(name, targets, list(_engines(project, settings, targets))))
        if deployed := tuple(target for target in targets if project.targets[target].deploy_to):
            assets += [_deployment(name, deployed), _audit(name, deployed)]
            description = f"Releases what is built of {name}, deploys it and audits it."
            jobs.append(
                dg.define_asset_job(_deploy_job(name), [key(name, "deployment")], description=description)
            )
            audited.setdefault(deployed, []).append(dg.AssetCheckKey(key(name, "deployment"), AUDIT))
    schedules = []
    for group, checks in audited.items():  # a run cannot mix two sets of partitions
        job = dg.define_asset_job(
            AUDIT if len(audited) == 1 else identifier(AUDIT, *group),
            dg.AssetSelection.checks(*checks),
            description="Hashes what is on a target's hosts, and says whether it should still be there.",
        )
        jobs.append(job)
        schedules += [
            _schedule(project, job, target) for target in group if project.targets[target].audit_cron
        ]
    return dg.Definitions(assets=assets, jobs=jobs, schedules=schedules)


def deploy_request(due: DueDeployment) -> dg.RunRequest:
    """It has no run key: with one, Dagster would silently drop the retry of a run that died."""
    return dg.RunRequest(job_name=_deploy_job(due.name), partition_key=due.target, tags=task_tags([due.task]))


def _deploy_job(name: str) -> str:
    return identifier("deploy", name)


def _engines(project: Project, settings: ReleaseSettings, targets: Sequence[str]) -> Iterator[dg.AssetDep]:
    for model in settings.models:
        for variant in project.models[model].variants:
            shared_targets = set(targets_of(project, model, variant)) & set(targets)
            if settings.variant_of(model) in (None, variant) and shared_targets:
                yield from (same_target(key(model, variant, asset)) for asset in ("engine", "benchmark"))


def _spec(
    asset: dg.AssetKey, description: str, targets: Sequence[str], deps: list[dg.AssetDep]
) -> dg.AssetSpec:
    return dg.AssetSpec(
        asset,
        deps=deps,
        description=description,
        partitions_def=partitions(targets),
        group_name=identifier(asset.path[0]),
    )


def _published(context: dg.AssetExecutionContext, store: StoreResource, name: str) -> Release:
    reporter = store.reporter(context, name)
    return publish(store.project.planner, name, context.partition_key, context.run.run_id, reporter)


def _release(name: str, targets: Sequence[str], engines: list[dg.AssetDep]) -> dg.AssetsDefinition:
    description = (
        "The fastest engines that passed their gates, with their specs and provenance. It never changes."
    )

    @dg.multi_asset(
        name=identifier(name, "release"), specs=[_spec(key(name, "release"), description, targets, engines)]
    )
    def release(context: dg.AssetExecutionContext, store: StoreResource) -> dg.MaterializeResult[None]:
        with plain_failures():
            made = _published(context, store, name)
        return dg.MaterializeResult(data_version=dg.DataVersion(made.id), metadata=release_metadata(made))

    return release


def _deployment(name: str, targets: Sequence[str]) -> dg.AssetsDefinition:
    description = "The release, live on each host. A host that was rolled back is left to `planforge deploy`."
    spec = _spec(key(name, "deployment"), description, targets, [same_target(key(name, "release"))])

    @dg.multi_asset(name=identifier(name, "deployment"), specs=[spec])
    def deployment(context: dg.AssetExecutionContext, store: StoreResource) -> dg.MaterializeResult[None]:
        with plain_failures():
            release = _published(context, store, name)
            if key(name, "release") not in context.job_def.asset_layer.executable_asset_keys:
                context.log_event(release_event(release))
            request = DeployRequest(name, context.partition_key, by_hand=False, run=context.run.run_id)
            deliveries = deploy(store.project.planner, release, request, store.log(context))
        metadata = deployment_metadata(deliveries)
        if failed := [f"{each.host or each.path}: {each.reason}" for each in deliveries if each.failed]:
            raise dg.Failure("\n".join(failed), metadata, allow_retries=False)
        return dg.MaterializeResult(data_version=dg.DataVersion(metadata["live"]), metadata=metadata)

    return deployment


def _audit(name: str, targets: Sequence[str]) -> dg.AssetsDefinition:
    spec = dg.AssetCheckSpec(
        AUDIT,
        asset=key(name, "deployment"),
        description="The bytes on each host: as deployed, not revoked, and loadable there.",
        partitions_def=partitions(targets),
    )

    @dg.multi_asset_check(name=identifier(name, AUDIT), specs=[spec])
    def check(context: dg.AssetCheckExecutionContext, store: StoreResource) -> Iterator[dg.AssetCheckResult]:
        with plain_failures():
            audit = Audit(store.project.planner, store.log(context))
            chosen = [context.partition_key] if context.has_partition_key else targets
            findings = [each for target in chosen for each in audit.target(target, name=name)]
        rows = [
            {"host": one.host, "file": one.path, "verdict": one.verdict, "reasons": "; ".join(one.reasons)}
            for one in findings
        ]
        found = [f"{each.host or 'here'}: {each.verdict}" for each in findings if each.verdict != "current"]
        grave = audit.problems or any(each.verdict in FAILING for each in findings)
        yield dg.AssetCheckResult(
            passed=not grave,
            description="; ".join(dict.fromkeys([*audit.problems, *found]))
            or (None if rows else "nothing is deployed"),
            metadata={"files": table(rows)} if rows else {},
        )

    return check


def _schedule(project: Project, job: Any, target: str) -> dg.ScheduleDefinition:
    return dg.ScheduleDefinition(
        name=f"{job.name}_on_{identifier(target)}",
        job=job,
        cron_schedule=project.targets[target].audit_cron,
        execution_timezone=project.schedule.timezone if project.schedule else "UTC",
        # Dagster refuses `partition_key` for a job of checks alone. The tag is all that it would have set.
        execution_fn=lambda context: dg.RunRequest(tags={PARTITION_NAME_TAG: target}),
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Audits what is deployed on {target}.",
    )


def release_metadata(release: Release) -> dict[str, Any]:
    rows = [
        {
            "model": model,
            "variant": member.variant,
            "because": member.chosen_because,
            "accuracy": f"{member.check.basis}, on {member.check.data} data",
            "latency_ms": member.latency.p50 if member.latency else None,
            "sha256": member.sha256,
        }
        for model, member in release.models.items()
    ]
    return {"id": release.id, "engines": table(rows), "signed_by": release.signed_by}


def deployment_metadata(deliveries: Sequence[Delivery]) -> dict[str, Any]:
    columns = ("host", "path", "result", "live", "reason")
    rows = [{column: getattr(each, column) for column in columns} for each in deliveries]
    return {"live": ", ".join(sorted({each.live or "none" for each in deliveries})), "hosts": table(rows)}


def release_event(release: Release) -> dg.AssetMaterialization:
    asset = key(release.name, "release")
    return materialization(asset, release.target, release.id, release_metadata(release))


def report(store: Store, name: str, target: str, made: Release | None, deployed: Sequence[Delivery]) -> None:
    """Record a release and a deployment that were made from the command line, outside any Dagster run."""
    with open_instance(store) as instance:
        if made:
            instance.report_runless_asset_event(release_event(made))
        if deployed:
            metadata = deployment_metadata(deployed)
            event = materialization(key(name, "deployment"), target, metadata["live"], metadata)
            instance.report_runless_asset_event(event)
