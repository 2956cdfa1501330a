"""The benchmark table, over every benchmark of the project."""

from base64 import b64encode
from collections.abc import Sequence

import dagster as dg

from planforge.assets.jobs import Launch
from planforge.assets.keys import BENCHMARK_TABLE, key
from planforge.assets.metadata import Metadata, plain_failures, table
from planforge.planning.planner import Planner
from planforge.planning.watcher import Failure
from planforge.project.specs import targets_of
from planforge.reports import text
from planforge.reports.row import Row, grouped
from planforge.reports.stored import CSV, PARQUET, table_folder
from planforge.reports.subjects import baseline_steps
from planforge.reports.table import Table, update_table
from planforge.reports.text import size
from planforge.resources.store import StoreResource
from planforge.store.store import Store

TABLE = Launch("benchmark_table", None, [BENCHMARK_TABLE])

_DESCRIPTION = (
    "Every engine's latency, accuracy and size beside an ONNX Runtime baseline, with earlier results "
    "and regressions. `planforge report` turns it into a page."
)
_PREVIEWED_ROWS = 100
_PLOTTED_TARGETS = 6


def table_definitions(planner: Planner) -> dg.Definitions:
    project = planner.project
    benchmarks = [
        key(name, variant, "benchmark")
        for name, model in project.models.items()
        for variant in model.variants
        if targets_of(project, name, variant)
    ]
    spec = dg.AssetSpec(
        BENCHMARK_TABLE, deps=benchmarks, description=_DESCRIPTION, group_name="reports", kinds={"parquet"}
    )

    # An op cannot share its job's name.
    @dg.multi_asset(name="tabulate", specs=[spec])
    def tabulate(context: dg.AssetExecutionContext, store: StoreResource) -> dg.MaterializeResult[None]:
        with plain_failures():
            _time_baselines(context, store)
            made = update_table(store.project.planner, store.reporter(context, TABLE.job))
        metadata = _metadata(store.project.planner.store, made)
        return dg.MaterializeResult(data_version=dg.DataVersion(made.version), metadata=metadata)

    job = dg.define_asset_job(
        TABLE.job, selection=[BENCHMARK_TABLE], description="Tabulates what is built. It builds no engine."
    )
    return dg.Definitions(assets=[tabulate], jobs=[job])


def _time_baselines(context: dg.AssetExecutionContext, store: StoreResource) -> None:
    for step in baseline_steps(store.project.planner):
        try:
            store.ensure(context, step)
        except Exception as error:  # a baseline is not worth the table: its row says what went wrong
            store.reporter(context, str(step.slot)).log("warning", Failure.of(error).message)


def _metadata(store: Store, made: Table) -> Metadata:
    return {
        "plot": _plot(made.current),
        "preview": _preview(made.current[:_PREVIEWED_ROWS]),
        "dagster/row_count": len(made.current),
        "earlier_rows": len(made.earlier),
        "regressions": sum(bool(row.regression) for row in made.current),
        "csv": dg.MetadataValue.path(table_folder(store) / CSV),
        "parquet": dg.MetadataValue.path(table_folder(store) / PARQUET),
    }


def _plot(rows: Sequence[Row]) -> dg.MarkdownMetadataValue:
    """The plot is an image, so none of the user's names reaches the Markdown as text."""
    from planforge.reports import plots  # Matplotlib takes a second to import, and few runs need it

    judged = grouped(
        (row for own in plots.accuracy_panels(rows).values() for row in own), lambda row: row.target
    )
    shown = [row for own in list(judged.values())[:_PLOTTED_TARGETS] for row in own]
    image = plots.render(plots.accuracy, shown, "png")
    if image is None:
        return dg.MetadataValue.md("No engine has been judged yet.")
    markdown = f"![Accuracy against latency or size](data:image/png;base64,{b64encode(image).decode()})"
    if len(judged) > _PLOTTED_TARGETS:
        markdown += f"\n\n{_PLOTTED_TARGETS} of {len(judged)} targets. `planforge report` shows them all."
    return dg.MetadataValue.md(markdown)


def _preview(rows: Sequence[Row]) -> dg.TableMetadataValue:
    lines = [
        {
            "engine": row.name if row.variant else f"{row.name} (ONNX Runtime, CPU)",
            "status": text.status(row),
            "metric": row.task and row.task.headline,
            "drop, 95% interval": row.task and row.task.drop_range,
            "accuracy": row.accuracy and f"{row.accuracy} ({row.accuracy_basis})",
            "SNR": not row.task and row.snr_db and f"{row.snr_db:.1f} dB",
            "size": row.engine_bytes and size(row.engine_bytes),
            "batch": row.batch_size,
            "compute p50": row.compute_p50_ms and f"{text.milliseconds(row.compute_p50_ms)} ms",
            "end to end": row.end_to_end_p50_ms and f"{text.milliseconds(row.end_to_end_p50_ms)} ms",
            "flags": ", ".join(word for word, _ in text.concerns(row) if word != text.status(row)),
        }
        for row in rows
    ]
    used = [name for name in lines[0] if any(line[name] for line in lines)]
    return table([{name: str(line[name] or "") for name in used} for line in lines])
