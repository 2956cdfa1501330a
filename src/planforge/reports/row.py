"""A row of the benchmark table. Its fields are the columns, which docs/benchmarks.md describes."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from planforge.precision.formats import FORMATS, WITH_QDQ
from planforge.steps.accuracy import TaskFacts
from planforge.tasks.metric import Against

Key = TypeVar("Key")

SCHEMA_VERSION = 1
"""Raised when a column is removed or changes its meaning. Adding one, with a default, leaves it alone."""

Status = Literal["measured", "no_gpu", "unreachable", "failed", "stale", "missing"]


def _with_share_columns(row: type[Key]) -> type[Key]:
    """Add a column such as `share_int8` for each precision, before `share_other`."""
    columns = list(row.__annotations__.items())
    at = list(row.__annotations__).index("share_other")
    shares = [(f"share_{name}", float | None) for name in FORMATS]
    row.__annotations__ = dict(columns[:at] + shares + columns[at:])
    for name, _ in shares:
        setattr(row, name, None)
    return row


@dataclass(frozen=True, kw_only=True)
@_with_share_columns
class Row:
    """An engine, or a model's ONNX Runtime baseline, at one set of input shapes."""

    schema_version: int = SCHEMA_VERSION
    current: bool = True
    kind: Literal["engine", "baseline"] = "engine"
    model: str
    variant: str | None = None
    target: str | None = None
    status: Status
    reason: str | None = None

    runtime: str | None = None
    asked_precision: str | None = None
    precision: str | None = None
    share_basis: Literal["engine", "planned"] | None = None
    share_other: float | None = None
    lifted_layers: int | None = None
    engine_layers: int | None = None
    reformats: int | None = None
    unasked_fp32_layers: int | None = None
    engine_bytes: int | None = None
    build_seconds: float | None = None
    warm_build: bool | None = None

    accuracy: Literal["pass", "fail"] | None = None
    accuracy_basis: str | None = None
    accuracy_data: str | None = None
    accuracy_samples: int | None = None
    accuracy_failures: str | None = None
    accuracy_notes: str | None = None
    task_metric: str | None = None
    task_against: Against | None = None
    task_value: float | None = None
    task_reference: float | None = None
    task_drop: float | None = None
    task_drop_low: float | None = None
    task_drop_high: float | None = None
    task_samples: int | None = None
    lost_boxes: float | None = None
    cosine: float | None = None
    snr_db: float | None = None
    top1_agreement: float | None = None
    top1: float | None = None
    top1_drop: float | None = None

    shapes: str | None = None
    batch_size: int | None = None
    compute_min_ms: float | None = None
    compute_mean_ms: float | None = None
    compute_std_ms: float | None = None
    compute_p50_ms: float | None = None
    compute_p90_ms: float | None = None
    compute_p95_ms: float | None = None
    compute_p99_ms: float | None = None
    compute_max_ms: float | None = None
    end_to_end_min_ms: float | None = None
    end_to_end_mean_ms: float | None = None
    end_to_end_std_ms: float | None = None
    end_to_end_p50_ms: float | None = None
    end_to_end_p90_ms: float | None = None
    end_to_end_p95_ms: float | None = None
    end_to_end_p99_ms: float | None = None
    end_to_end_max_ms: float | None = None
    queries_per_second: float | None = None
    frames_per_second: float | None = None
    iterations: int | None = None
    load_seconds: float | None = None
    device_memory_bytes: int | None = None
    slowest_layers: str | None = None
    method: str | None = None
    timed_data: str | None = None
    gpu: str | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_mode: str | None = None

    unstable: bool | None = None
    slower_than_fp16: bool | None = None
    regression: bool | None = None
    previous_p50_ms: float | None = None
    change: float | None = None
    noise: float | None = None

    recorded_at: str | None = None
    engine_sha256: str | None = None
    manifest: str | None = None
    due: str | None = None

    @property
    def place(self) -> tuple[str, str | None, str | None]:
        return self.model, self.variant, self.target

    @property
    def name(self) -> str:
        return f"{self.model}/{self.variant} for {self.target}" if self.variant else f"{self.model} baseline"

    @property
    def fell_back_to(self) -> str | None:
        """The precision that it has instead, if no compute is left in the lower one that was asked for."""
        asked = self.asked_precision
        if asked == "fp32" or asked not in FORMATS or not self.precision:
            return None
        if self.precision != asked:
            return None if self.precision in WITH_QDQ else self.precision  # a model may bring its own Q/DQ
        # The graph has such layers, but TensorRT is free to build them wider.
        if self.share_basis != "engine" or self.share_other or getattr(self, f"share_{asked}"):
            return None
        return max(FORMATS, key=lambda name: getattr(self, f"share_{name}") or 0)

    @property
    def task(self) -> TaskFacts | None:
        """The task's columns, with their wording. An estimate's absent `value` and `reference` are NaN."""
        if not (self.task_metric and self.task_against):
            return None
        low, high = self.task_drop_low, self.task_drop_high
        return TaskFacts(
            metric=self.task_metric,
            against=self.task_against,
            reference=math.nan if self.task_reference is None else self.task_reference,
            value=math.nan if self.task_value is None else self.task_value,
            drop=self.task_drop or 0,
            interval=None if low is None or high is None else (low, high),
            samples=self.task_samples or 0,
            lost_boxes=self.lost_boxes,
        )

    @property
    def layers(self) -> dict[str, float]:
        """The slowest layers, with their times in milliseconds."""
        return dict(json.loads(self.slowest_layers or "{}"))


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """Groups, and the rows within each, keep the order that they came in."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups
