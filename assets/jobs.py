"""The jobs, and the runs of them that a list of due steps comes to.

A run cannot mix two sets of partitions, so there is a job for each set of targets.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import dagster as dg
from dagster._core.definitions.unresolved_asset_job_definition import UnresolvedAssetJobDefinition

from planforge.assets.keys import DEVICE, dataset_key, identifier, key, key_of
from planforge.assets.models import calibration_targets
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus
from planforge.project.schema import Project
from planforge.project.specs import targets_of
from planforge.steps.step import Step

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
            for asset in _assets_for(planner, step):
                on_target = asset.path[1:] == ["calibration_cache"] and calibration_targets(
                    planner.model(spec.model)
                )
                groups.setdefault((spec.target, tuple(on_target or own)), {})[asset] = None
    widest_first = sorted(groups.items(), key=lambda item: -len(item[0][1]))
    return [
        Launch(_job_name(project, targets), target, list(keys)) for (target, targets), keys in widest_first
    ]


def _assets_for(planner: Planner, step: Step) -> Iterator[dg.AssetKey]:
    slot = step.slot
    yield from (dataset_key(data.dataset) for role, data in step.datasets.items() if role != "expected")
    if slot.kind == "prepared":
        yield key(slot.model, "onnx")
    if slot.kind == "statistics" and planner.model(slot.model).caches_its_statistics:
        slot = slot._replace(kind="calibration_cache")
    if slot.kind == "accuracy":  # a check runs with its asset
        slot = slot._replace(kind="engine")
    if asset := key_of(slot):
        yield asset
        if slot.kind == "engine":
            yield key(*asset.path[:-1], "timing_cache")


def _job_name(project: Project, targets: Targets) -> str:
    return "build" if targets == tuple(project.targets) else identifier("build", *targets)
