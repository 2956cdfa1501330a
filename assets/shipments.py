"""Releases and deployments as Dagster events, including those made from the command line."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from planforge.assets.keys import key
from planforge.assets.metadata import table
from planforge.releases.deploy.rollout import Delivery
from planforge.releases.release import Release
from planforge.resources.instance import open_instance
from planforge.store.store import Store


def release_key(name: str) -> dg.AssetKey:
    return key(name, "release")


def deployment_key(name: str) -> dg.AssetKey:
    return key(name, "deployment")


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
    return _event(release_key(release.name), release.target, release.id, release_metadata(release))


def deployment_event(name: str, target: str, deliveries: Sequence[Delivery]) -> dg.AssetMaterialization:
    metadata = deployment_metadata(deliveries)
    return _event(deployment_key(name), target, metadata["live"], metadata)


def report(store: Store, events: Sequence[dg.AssetMaterialization]) -> None:
    """Record events that happened outside any Dagster run."""
    with open_instance(store) as instance:
        for event in events:
            instance.report_runless_asset_event(event)


def _event(
    asset: dg.AssetKey, target: str, version: str, metadata: dict[str, Any]
) -> dg.AssetMaterialization:
    return dg.AssetMaterialization(
        asset, metadata=metadata, partition=target, tags={"dagster/data_version": version}
    )
