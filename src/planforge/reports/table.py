"""The benchmark table: today's rows, and the earlier ones that it keeps."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from planforge.planning.planner import Planner
from planforge.reports.columns import rows_of
from planforge.reports.flags import with_regressions, with_slow_quantization
from planforge.reports.row import Row
from planforge.reports.stored import BenchmarkHistory, note_written, table_folder, version_of
from planforge.reports.subjects import Subject, subjects_of
from planforge.runtime.progress import SILENT, Reporter


@dataclass(frozen=True)
class Table:
    subjects: list[Subject]
    current: list[Row]
    """In the project's order."""
    earlier: list[Row]
    """Newest first."""

    @property
    def rows(self) -> list[Row]:
        return [*self.current, *self.earlier]

    @property
    def version(self) -> str:
        return version_of(self.subjects)


def read_table(planner: Planner, reporter: Reporter = SILENT) -> Table:
    """The table as it stands now. Nothing is run or written."""
    subjects = subjects_of(planner)
    current = with_slow_quantization([row for subject in subjects for row in _with_gap(subject)])
    # A timing is in the history again each time that its engine's accuracy was judged anew. The last counts.
    kept = {_timing(row): row for row in BenchmarkHistory(planner.store).rows(reporter)}
    for row in current:
        kept.pop(_timing(row), None)
    earlier = sorted(kept.values(), key=lambda row: row.recorded_at or "", reverse=True)
    rows = with_regressions([*current, *(replace(row, current=False) for row in earlier)])
    return Table(subjects, rows[: len(current)], rows[len(current) :])


def update_table(planner: Planner, reporter: Reporter = SILENT) -> Table:
    """Add today's results to the history, and write the store's copy of the table."""
    from planforge.reports.export import write_files  # every run loads this module, and few need pandas

    store = planner.store
    store.create()
    with store.lock("table"), store.scratch():  # which keeps gc from the records being written
        planner.reassess()
        table = read_table(planner, reporter)
        for subject in table.subjects:
            if subject.timed:
                BenchmarkHistory(store).add(rows_of(subject))
        write_files(table.rows, table_folder(store))
        note_written(store, table.version)
    return table


def _with_gap(subject: Subject) -> list[Row]:
    gap, rows = subject.gap, [replace(row, due=subject.due) for row in rows_of(subject)]
    return [replace(row, status=gap.status, reason=gap.reason) if gap else row for row in rows]


def _timing(row: Row) -> Hashable:
    return row.place, row.manifest, row.shapes
