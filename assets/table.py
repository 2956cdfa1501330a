"""The benchmark table, over every benchmark of the project."""

from base64 import b64encode
from collections.abc import Sequence

import dagster as dg

from planforge.assets.display.events import Shown
from planforge.assets.display.metadata import Metadata, table
from planforge.assets.jobs import asset_job, table_launch
from planforge.assets.names import TABLE, Namespace
from planforge.assets.run import AssetRun, asset_op
from planforge.planning.planner import Planner
from planforge.planning.watcher import Failure
from planforge.project.specs import targets_of
from planforge.reports import text
from planforge.reports.row import Row, grouped
from planforge.reports.stored import CSV, PARQUET, table_folder
from planforge.reports.subjects import baseline_steps
from planforge.reports.table import Table, update_table
from planforge.reports.text import size
from planforge.store.store import Store

_DESCRIPTION = (
    "Every engine's latency, accuracy and size beside an ONNX Runtime baseline, with earlier results "
    "and regressions. `planforge report` turns it into a page."
)
_PREVIEWED_ROWS = 100
_PLOTTED_TARGETS = 6


def table_definitions(planner: Planner, names: Namespace) -> dg.Definitions:
    project = planner.project
    benchmarks = [
        names.key(name, variant, "benchmark")
        for name, model in project.models.items()
        for variant in model.variants
        if targets_of(project, name, variant)
    ]
    spec = dg.AssetSpec(
        names.table,
        deps=benchmarks,
        description=_DESCRIPTION,
        group_name=names.group("reports"),
        kinds={"parquet"},
    )
    job = asset_job(
        project,
        names,
        table_launch(names).job,
        [names.table],
        "Tabulates what is built. It builds no engine.",
    )
    # An op cannot share its job's name.
    return dg.Definitions(assets=[asset_op(names, names.name("tabulate"), [spec], _tabulate)], jobs=[job])


def _tabulate(run: AssetRun) -> list[Shown]:
    for step in baseline_steps(run.planner):
        try:
            run.make(step)
        except Exception as error:  # a baseline is not worth the table: its row says what went wrong
            run.log.reporter(str(step.slot)).log("warning", Failure.of(error).message)
    made = update_table(run.planner, run.log.reporter(TABLE[0]))
    return [Shown(TABLE, None, made.version, _metadata(run.planner.store, made))]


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
