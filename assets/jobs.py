"""Dagster's jobs, and grouping due steps into runs of them.

A run cannot mix two sets of partitions, so there is a job for each set of targets.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import dagster as dg
from dagster._core.definitions.unresolved_asset_job_definition import UnresolvedAssetJobDefinition

from planforge.assets.keys import DEVICE, identifier, key
from planforge.assets.steps import keys_shown, targets_shown
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus
from planforge.project.schema import Project
from planforge.project.specs import targets_of
from planforge.steps.core.step import Step

Targets = tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    """One run. Those of a target are listed upstream first."""

    job: str
    target: str | None
    assets: list[dg.AssetKey]


def build_jobs(project: Project, assets: Iterable[dg.AssetsDefinition]) -> list[UnresolvedAssetJobDefinition]:
    keys: dict[Targets, list[dg.AssetKey]] = {(): []}
    for spec in (spec for definition in assets for spec in definition.specs):
        targets = tuple(spec.partitions_def.get_partition_keys()) if spec.partitions_def else ()
        keys.setdefault(targets, []).append(spec.key)
    shared = keys.pop(())
    return [
        dg.define_asset_job(
            _job_name(project, targets),
            selection=[*shared, *partitioned],
            description="Builds a target's engines, checks and times them. What is fresh is reused.",
        )
        for targets, partitioned in keys.items()
    ]


def launches(planner: Planner, visits: Iterable[tuple[EngineStatus, list[Step]]]) -> list[Launch]:
    """`visits` gives the steps to visit for each engine. An unreachable target gets a run that says so."""
    project = planner.project
    groups: dict[tuple[str, Targets], dict[dg.AssetKey, None]] = {}
    for status, steps in visits:
        if not (steps or status.outage):
            continue
        spec = status.spec
        own = tuple(targets_of(project, spec.model, spec.variant))
        groups.setdefault((spec.target, tuple(project.targets)), {})[DEVICE] = None
        for step in steps:
            sources = [asset for parts in step.source_assets() if (asset := key(*parts)) != DEVICE]
            groups.setdefault((spec.target, own), {}).update(dict.fromkeys(sources))
            targets = tuple(targets_shown(step.shown_with)) or own
            for asset in keys_shown(step.shown_with):
                groups.setdefault((spec.target, targets), {})[asset] = None
    widest_first = sorted(groups.items(), key=lambda item: -len(item[0][1]))
    return [
        Launch(_job_name(project, targets), target, list(keys))
        for (target, targets), keys in widest_first
        if keys
    ]


def _job_name(project: Project, targets: Targets) -> str:
    return "build" if targets == tuple(project.targets) else identifier("build", *targets)
