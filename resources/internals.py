"""All that planforge takes from Dagster beyond its public API. Check it with each new minor version."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as CheckTarget,
)
from dagster._core.definitions.unresolved_asset_job_definition import (
    UnresolvedAssetJobDefinition as AssetJob,
)
from dagster._core.event_api import PartitionKeyFilter
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus, PartitionBackfill
from dagster._core.instance.ref import InstanceRef
from dagster._core.launcher import LaunchRunContext
from dagster._core.remote_origin import GrpcServerCodeLocationOrigin
from dagster._core.scheduler.instigation import InstigatorState, InstigatorTick
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecord as CheckRecord
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage

__all__ = ["AssetJob", "CheckRecord", "InstigatorState", "InstigatorTick", "LaunchRunContext"]

PARTITION_TAG = "dagster/partition"
BACKFILL_TAG = "dagster/backfill"
DATA_VERSION_TAG = "dagster/data_version"


def instance_with(home: Path, overrides: Mapping[str, object]) -> dg.DagsterInstance:
    """An instance for runs in several threads, with some of its dagster.yaml replaced."""
    instance = dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(home), overrides=dict(overrides)))
    # Each run would call `logging.config.dictConfig` for these, which deadlocks with a run that is logging
    # in another thread.
    handlers = instance.get_yaml_python_handlers()
    instance.get_yaml_python_handlers = lambda: handlers  # type: ignore[method-assign]
    return instance


def latest_checks(
    instance: dg.DagsterInstance, keys: Sequence[dg.AssetCheckKey], partition: str | None = None
) -> Mapping[dg.AssetCheckKey, CheckRecord]:
    """Each check's latest execution: on one partition or, as its Overview shows it, on any."""
    narrowed = PartitionKeyFilter(key=partition) if partition else None
    return instance.event_log_storage.get_latest_asset_check_execution_by_key(keys, narrowed)


def checked_materialisation(record: dg.EventLogRecord | None) -> CheckTarget | None:
    if record is None:
        return None
    return CheckTarget(storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp)


def report_check(instance: dg.DagsterInstance, evaluation: dg.AssetCheckEvaluation) -> None:
    """Record a result outside any run.

    Dagster's index allows one such result for each partition, and raises at the next. So the earlier one
    gives up its partition, and stays in the check's history.
    """
    if isinstance(storage := instance.event_log_storage, SqlEventLogStorage):
        earlier = AssetCheckExecutionsTable.update().filter_by(
            asset_key=evaluation.asset_key.to_string(),
            check_name=evaluation.check_name,
            partition=evaluation.partition,
            run_id="",
        )
        with storage.index_connection() as connection:
            connection.execute(earlier.values(partition=None))
    instance.report_runless_asset_event(evaluation)


def failed_backfills(instance: dg.DagsterInstance, limit: int) -> Sequence[PartitionBackfill]:
    return instance.get_backfills(
        BulkActionsFilter(statuses=[BulkActionStatus.COMPLETED_FAILED]), limit=limit
    )


def refresh_provenance(context: dg.AssetExecutionContext, keys: Iterable[dg.AssetKey]) -> None:
    """Dagster reads an asset's inputs' versions before its op starts. Have it read these again."""
    for key in keys:
        context.get_step_execution_context().wipe_input_asset_version_info(key)


def location_of(context: dg.SensorEvaluationContext) -> str | None:
    return context.code_location_origin.location_name if context.code_location_origin else None


def reload_location(context: dg.SensorEvaluationContext) -> None:
    """Reload the code location, as the UI's button does. A daemon on its own does so every minute."""
    if isinstance(origin := context.code_location_origin, GrpcServerCodeLocationOrigin):
        origin.create_client().reload_code(timeout=context.instance.code_server_reload_timeout)
