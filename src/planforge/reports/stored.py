"""The benchmark table's files and history in the store. An idle build imports this, so keep it light."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus
from planforge.reports.row import SCHEMA_VERSION, Row
from planforge.reports.subjects import Subject, subjects_of
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of
from planforge.store.store import Store

CSV = "benchmarks.csv"
PARQUET = "benchmarks.parquet"
_NOTE = "version"
_COLUMNS = {column.name for column in fields(Row)}


def table_folder(store: Store) -> Path:
    return store.root / "table"


def table_is_due(planner: Planner, statuses: Sequence[EngineStatus] | None = None) -> bool:
    """`statuses` saves planning again. Give them only if they are of every engine in the project."""
    store = planner.store
    if not all((table_folder(store) / name).exists() for name in (CSV, PARQUET)):
        return True
    return bool(store.notes("table").get(_NOTE) != version_of(subjects_of(planner, statuses)))


def note_written(store: Store, version: str) -> None:
    store.notes("table").put(_NOTE, version)


def version_of(subjects: Iterable[Subject]) -> str:
    return digest_of([SCHEMA_VERSION, *map(_identity, subjects)])


def _identity(subject: Subject) -> list[object]:
    gap = subject.gap
    # One outage is worded differently from try to try: refused, then timed out.
    said = gap and (gap.status, None if gap.status == "unreachable" else gap.reason)
    results = [result.id for result in subject.results.values()]
    return [subject.slot, subject.precision, results, said, *filter(None, [subject.due])]


class BenchmarkHistory:
    """Every result that the table has held.

    Each entry is an immutable record, which gc never frees. An empty file with the record's name lists it in
    the history. Two builds that add the same entry write the same bytes.
    """

    def __init__(self, store: Store) -> None:
        self._records = store.records
        self._index = store.root / "history"

    def add(self, rows: Sequence[Row]) -> None:
        entry = {"benchmark_rows": [vars(row) for row in rows]}
        if not (self._index / digest_of(entry)).exists():
            write_atomically(self._index / self._records.put(entry), b"")

    def rows(self, reporter: Reporter = SILENT) -> list[Row]:
        """In the order that they were added."""
        rows = []
        for path in sorted(self._index.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns):
            try:
                stored = self._records.get(path.name)["benchmark_rows"]
            except DamagedRecordError as error:
                reporter.log("warning", f"The table's history lacks a result. {error}")
                continue
            # A later planforge may have added columns.
            rows += [Row(**{name: row[name] for name in row.keys() & _COLUMNS}) for row in stored]
        return rows
