"""What only shows when rows are compared: regressions, and quantising that did not pay."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from planforge.precision.formats import WITH_QDQ
from planforge.reports.row import Row

LEAST_NOISE = 0.03
"""Two benchmarks of one engine may differ by this much, however steady each was."""


def series_of(row: Row) -> Hashable:
    """A key shared by comparable timings. It omits the engine and TensorRT, whose changes are under test."""
    return row.place, row.shapes, row.gpu, row.power_mode, row.method, row.timed_data


def with_regressions(rows: Sequence[Row]) -> list[Row]:
    """Compare each timing with the one before it in its series."""
    last: dict[Hashable, Row] = {}
    flagged = list(rows)
    for index, row in sorted(enumerate(rows), key=lambda item: item[1].recorded_at or ""):
        if row.compute_p50_ms:
            if previous := last.get(series_of(row)):
                flagged[index] = _compared(row, previous)
            last[series_of(row)] = row
    return flagged


def with_slow_quantization(rows: Sequence[Row]) -> list[Row]:
    """Compare each INT8 or FP8 timing with the quickest FP16 one of its model, target and shapes."""
    quickest: dict[Hashable, float] = {}
    for row in rows:
        if row.asked_precision == "fp16" and row.compute_p50_ms:
            quickest[_race(row)] = min(row.compute_p50_ms, quickest.get(_race(row), row.compute_p50_ms))
    return [
        replace(row, slower_than_fp16=row.compute_p50_ms > quickest[_race(row)])
        if row.asked_precision in WITH_QDQ and row.compute_p50_ms and _race(row) in quickest
        else row
        for row in rows
    ]


def _race(row: Row) -> Hashable:
    return row.model, row.target, row.shapes


def _compared(row: Row, previous: Row) -> Row:
    assert row.compute_p50_ms
    assert previous.compute_p50_ms
    change = row.compute_p50_ms / previous.compute_p50_ms - 1
    noise = max(LEAST_NOISE, (_spread(row) + _spread(previous)) / previous.compute_p50_ms)
    return replace(
        row, previous_p50_ms=previous.compute_p50_ms, change=change, noise=noise, regression=change > noise
    )


def _spread(row: Row) -> float:
    """p90 minus p50. A single stall would inflate the standard deviation until it hid any regression."""
    return (row.compute_p90_ms or 0) - (row.compute_p50_ms or 0)
