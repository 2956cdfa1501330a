"""Every result that the table has held.

An entry is a record, so it is written whole, never changed and never collected. An empty file of the same
name says that the record is one of the history's. Two builds that add the same entry write the same bytes.
"""

from collections.abc import Sequence
from dataclasses import fields

from planforge.reports.row import Row
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of
from planforge.store.store import Store

_COLUMNS = {column.name for column in fields(Row)}


class BenchmarkHistory:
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
