"""Whether the stored table still says what is so. An idle build asks, so this imports nothing heavy."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus
from planforge.reports.row import SCHEMA_VERSION
from planforge.reports.subjects import Subject, subjects_of
from planforge.store.documents import digest_of
from planforge.store.store import Store

CSV = "benchmarks.csv"
PARQUET = "benchmarks.parquet"
_NOTE = "version"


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
    return [subject.slot, subject.precision, [result.id for result in subject.results.values()], said]
