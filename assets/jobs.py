"""Dagster's jobs, and grouping due steps into runs of them.

A run cannot mix two sets of partitions, so there is a job for each set of targets.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import dagster as dg

from planforge.assets.layout import assets_to_select, targets_shown
from planforge.assets.names import TABLE, Namespace
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus
from planforge.project.schema import ProjectSettings
from planforge.project.specs import targets_of
from planforge.reports.markdown import literal
from planforge.resources.internals import AssetJob
from planforge.resources.store import project_tag
from planforge.steps.core.step import DEVICE, Step

Targets = tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    """One run. Those of a target are listed upstream first."""

    job: str
    target: str | None
    assets: list[dg.AssetKey]


def asset_job(
    project: ProjectSettings,
    names: Namespace,
    name: str,
    selection: Sequence[dg.AssetKey] | dg.AssetSelection,
    description: str,
) -> AssetJob:
    # Steps are short or run in a worker. A process for each would cost seconds of imports.
    executor = dg.in_process_executor
    return dg.define_asset_job(
        name,
        selection,
        description=description,
        run_tags=project_tag(project, names.tag),
        executor_def=executor,
    )


def table_launch(names: Namespace) -> Launch:
    return Launch(names.name(*TABLE), None, [names.table])


def deploy_job(names: Namespace, release: str) -> str:
    return names.name("deploy", release)


def build_jobs(
    project: ProjectSettings, names: Namespace, assets: Iterable[dg.AssetsDefinition]
) -> list[AssetJob]:
    keys: dict[Targets, list[dg.AssetKey]] = {(): []}
    for spec in (spec for definition in assets for spec in definition.specs):
        targets = tuple(spec.partitions_def.get_partition_keys()) if spec.partitions_def else ()
        keys.setdefault(targets, []).append(spec.key)
    shared = keys.pop(())
    return [
        asset_job(
            project,
            names,
            _job_name(project, names, targets),
            [*shared, *partitioned],
            f"Builds, checks and times the engines that are made for {literal(', '.join(targets))} and no "
            "other target. What is fresh is reused.",
        )
        for targets, partitioned in keys.items()
    ]


def launches(
    planner: Planner, names: Namespace, visits: Iterable[tuple[EngineStatus, list[Step]]]
) -> list[Launch]:
    """`visits` gives the steps to visit for each engine. An unreachable target gets a run that says so."""
    project = planner.project
    groups: dict[tuple[str, Targets], dict[dg.AssetKey, None]] = {}
    for status, steps in visits:
        if not (steps or status.outage):
            continue
        spec = status.spec
        own = tuple(targets_of(project, spec.model, spec.variant))
        groups.setdefault((spec.target, tuple(project.targets)), {})[names.device] = None
        for step in steps:
            sources = [names.key(*parts) for parts in step.source_assets() if parts != DEVICE]
            groups.setdefault((spec.target, own), {}).update(dict.fromkeys(sources))
            targets = tuple(targets_shown(step.shown_with)) or own
            for asset in assets_to_select(step.shown_with):
                groups.setdefault((spec.target, targets), {})[names.key(*asset)] = None
    widest_first = sorted(groups.items(), key=lambda item: -len(item[0][1]))
    return [
        Launch(_job_name(project, names, targets), target, list(keys))
        for (target, targets), keys in widest_first
        if keys
    ]


def _job_name(project: ProjectSettings, names: Namespace, targets: Targets) -> str:
    return names.name("build", *(() if targets == tuple(project.targets) else targets))
