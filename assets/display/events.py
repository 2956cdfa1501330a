"""The materialisation that each asset should have, by what the store and the user's files hold now."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import dagster as dg

from planforge.assets.display.metadata import (
    Metadata,
    metadata_of,
    origin,
    sized,
    state_metadata,
    table,
    tensors,
    verdict_line,
)
from planforge.assets.layout import assets_of, checks_of
from planforge.assets.names import Namespace
from planforge.lineage.ancestry import sample_title
from planforge.planning.planner import Planner
from planforge.releases.descent import lacks_lineage
from planforge.releases.ledger import Ledger, Site
from planforge.releases.release import Release
from planforge.resources.internals import DATA_VERSION_TAG
from planforge.runtime.errors import PlanforgeError
from planforge.sources.files import Selection
from planforge.steps.core.step import DEVICE, AssetKey, Step
from planforge.store.documents import digest_of
from planforge.store.manifest import Manifest
from planforge.store.store import Store
from planforge.targets.devices import KnownDevice


@dataclass(frozen=True)
class Shown:
    """What one partition of an asset shows."""

    asset: AssetKey
    target: str | None
    version: str
    metadata: Metadata
    identity: Sequence[str] | None = None
    """The metadata that tells it from an earlier one with the same version. Default: all of it."""

    @classmethod
    def unchanged(
        cls, asset: AssetKey, target: str | None, record: dg.EventLogRecord | None, remark: Metadata
    ) -> "Shown":
        """What a record shows, if there is one, under a remark."""
        if not (record and (earlier := record.asset_materialization)):
            return cls(asset, target, "none", remark)
        version = (earlier.tags or {}).get(DATA_VERSION_TAG, "none")
        return cls(asset, target, version, remark | dict(earlier.metadata) | remark)

    def result(self, names: Namespace) -> dg.MaterializeResult[None]:
        """For the asset's own op."""
        version = dg.DataVersion(self.version)
        return dg.MaterializeResult(
            asset_key=names.key(*self.asset), data_version=version, metadata=self.metadata
        )

    def event(self, names: Namespace) -> dg.AssetMaterialization:
        """For anywhere else."""
        key, tags = names.key(*self.asset), {DATA_VERSION_TAG: self.version}
        return dg.AssetMaterialization(key, metadata=self.metadata, partition=self.target, tags=tags)

    def is_in(self, names: Namespace, record: dg.EventLogRecord | None) -> bool:
        if not (record and (earlier := record.asset_materialization)):
            return False
        own = self.event(names).metadata
        return (earlier.tags or {}).get(DATA_VERSION_TAG) == self.version and all(
            earlier.metadata.get(name) == own.get(name)
            for name in (own if self.identity is None else self.identity)
        )


def latest_record(
    instance: dg.DagsterInstance, key: dg.AssetKey, target: str | None
) -> dg.EventLogRecord | None:
    wanted = dg.AssetRecordsFilter(key, asset_partitions=[target] if target else None)
    return next(iter(instance.fetch_materializations(wanted, limit=1).records), None)


def of_source(planner: Planner, asset: AssetKey, target: str | None) -> Shown:
    """A source that a step names. It raises what the step would."""
    if asset == DEVICE:
        return of_device(str(target), planner.devices.require(str(target)))
    return of_dataset(planner, asset[1]) if asset[0] == "datasets" else of_onnx(planner, asset[0])


def of_onnx(planner: Planner, model: str) -> Shown:
    source = planner.sources.model(model)
    metadata = {
        "path": dg.MetadataValue.path(source.files["onnx"].path),
        **({"url": url} if (url := planner.sources.origins.get(source.files["onnx"].path)) else {}),
        "sha256": source.files["onnx"].sha256,
        **sized(sum(Path(file.path).stat().st_size for file in source.files.values())),
        "opset": source.signature.opset,
        "inputs": tensors(source.signature.inputs),
        "outputs": tensors(source.signature.outputs),
        "operators": dg.MetadataValue.json(source.signature.operators),
    }
    version = digest_of({role: file.sha256 for role, file in source.files.items()})
    return Shown((model, "onnx"), None, version, metadata, ["path"])


def of_dataset(planner: Planner, name: str) -> Shown:
    whole, uses = planner.sources.dataset(name), list(_uses(planner, name))
    purposes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for model, purpose, part in uses:
        for sample in part.listing["samples"]:
            purposes[sample["name"]][purpose].append(
                f"{model} (row {sample['row']})" if "row" in sample else model
            )
    samples = [
        {
            "name": sample_title(sample),
            "used for": "; ".join(
                f"{why}: {', '.join(who)}" for why, who in purposes[sample["name"]].items()
            ),
            "sha256": ", ".join(sample["files"].values()),
        }
        for sample in whole.listing["samples"]
    ]
    parts = [
        {"model": model, "used for": purpose, "samples": len(part.samples), "digest": part.digest}
        for model, purpose, part in uses
    ]
    metadata = {"digest": whole.digest, "samples": len(samples), "every sample": table(samples)}
    return Shown(
        ("datasets", name), None, whole.digest, metadata | ({"parts": table(parts)} if parts else {})
    )


def _uses(planner: Planner, dataset: str) -> Iterator[tuple[str, str, Selection]]:
    """Each model that reads a dataset, what for, and the part that it reads."""
    for model in map(planner.model, planner.project.models):
        validation = model.section.validation
        with suppress(PlanforgeError):  # the model's own assets say what is wrong
            if model.calibration_dataset == dataset and (kept := model.calibration_data()):
                yield model.name, "calibration", kept
            if (validation.dataset if validation else model.calibration_dataset) == dataset:
                kind, judged = model.validation_data()
                if judged:
                    yield (
                        model.name,
                        "held out for validation" if kind == "held_out" else "validation",
                        judged,
                    )


def of_device(target: str, known: KnownDevice) -> Shown:
    found = known.device
    facts = {**asdict(found.fingerprint), "power_mode": found.power_mode, "no_gpu": found.no_gpu_reason}
    metadata = {name: value for name, value in facts.items() if value}
    metadata["precisions"] = ", ".join(found.abilities.precisions)
    return Shown(DEVICE, target, digest_of(found.fingerprint), metadata, ["power_mode"])


def of_step(planner: Planner, step: Step, result: Manifest, run: str | None = None) -> list[Shown]:
    """For each of a step's assets, led by its checks' verdicts. `run` is the run that reports them."""
    if not (assets := assets_of(step)):
        return []
    store, target = planner.store, step.slot.target
    version = digest_of(result.outputs) if result.outputs else result.id
    verdicts = {check.kind: verdict_line(planner.status(check).result) for check in checks_of(step)}
    metadata = verdicts | metadata_of(store, result) | ({"reused": result.run != run} if run else {})
    return [Shown(assets[0], target, version, metadata, ["manifest", *verdicts])] + [
        Shown(own, target, result.state.get(own[-1], "none"), state_metadata(store, result, own[-1]), [])
        for own in assets[1:]
    ]


def of_release(store: Store, release: Release) -> Shown:
    metadata = {"id": release.id, "engines": table(list(_engine_rows(store, release)))}
    metadata |= {"signed_by": release.signed_by} if release.signed_by else {}
    return Shown((release.name, "release"), release.target, release.id, metadata, ["engines", "skipped"])


def of_deployment(planner: Planner, ledger: Ledger, target: str, sites: Sequence[Site]) -> Shown | None:
    """What the ledger says is live on each host, and what that was made from."""
    if not (live := sorted({site.live for site in sites if site.live})):
        return None
    hosts = [
        {
            "host": site.place.host or "here",
            "path": site.live_path(planner.project),
            "live": site.live or "none",
            "held": site.is_held,
            "by": site.last and f"{site.last.event}, {site.last.by}, {site.last.time[:19]}Z",
        }
        for site in sites
    ]
    engines = [
        {"release": each, **row} for each in live for row in _engine_rows(planner.store, ledger.release(each))
    ]
    version = ", ".join(sorted({site.live or "none" for site in sites}))
    metadata = {"live": version, "hosts": table(hosts), "engines": table(engines)}
    return Shown(
        (sites[0].name, "deployment"),
        target,
        digest_of(live) if "," in version else version,
        metadata,
        ["hosts", "skipped"],
    )


def _engine_rows(store: Store, release: Release) -> Iterator[Metadata]:
    for model, member in release.models.items():
        yield {
            "model": model,
            "variant": member.variant,
            "because": member.chosen_because,
            "accuracy": f"{member.check.outcome}; {member.check.basis}, on {member.check.data} data",
            "latency_ms": member.latency.p50 if member.latency else None,
            "sha256": member.sha256,
            **(
                {} if lacks_lineage(store, release) else origin(store, store.manifest(member.engine_manifest))
            ),
        }
