"""Steps' results and errors, as Dagster shows them."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from planforge.assets.keys import key_of
from planforge.assets.metadata import metadata_of
from planforge.resources.run_log import Context
from planforge.resources.store import StoreResource
from planforge.runtime.errors import PlanforgeError
from planforge.steps.core.step import Step
from planforge.store.documents import digest_of
from planforge.store.manifest import Manifest

_DATA_VERSION_TAG = "dagster/data_version"


@contextmanager
def plain_failures() -> Iterator[None]:
    """Fail with the message alone where it already says what to do."""
    try:
        yield
    except PlanforgeError as error:
        raise dg.Failure(str(error), allow_retries=False) from None


def data_version(manifest: Manifest) -> dg.DataVersion:
    return dg.DataVersion(digest_of(manifest.outputs) if manifest.outputs else manifest.id)


def ensure(context: Context, store: StoreResource, step: Step) -> Manifest:
    """Make a step. If that made a stale asset upstream which was not selected, say so too."""
    try:
        return store.ensure(context, step)
    finally:
        made = store.log(context).unreported
        made.pop(step.slot, None)
        while made:
            slot, manifest = made.popitem()
            if key := key_of(slot):
                metadata = metadata_of(store.project.planner.store, manifest)
                tags = {_DATA_VERSION_TAG: data_version(manifest).value}
                event = dg.AssetMaterialization(key, metadata=metadata, partition=slot.target, tags=tags)
                context.op_execution_context.log_event(event)


def materialised(
    context: Context, store: StoreResource, manifest: Manifest, key: dg.AssetKey | None = None
) -> dg.MaterializeResult[None]:
    return dg.MaterializeResult(
        asset_key=key,
        data_version=data_version(manifest),
        metadata={
            **metadata_of(store.project.planner.store, manifest),
            "reused": manifest.run != context.run.run_id,
        },
    )
