import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from planforge.reports.stored import CSV, table_folder, table_is_due
from planforge.reports.table import read_table
from planforge.runtime.progress import Reporter
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.engine import EngineStep
from tests.reports.timings import measurement, restate, tabulate, timed
from tests.support import models

FP32, FP16, INT8 = (f"net/{variant}/desktop" for variant in ("fp32", "fp16", "int8"))


def rows_of(table, variant):
    return [row for row in table.rows if row.variant == variant]


def after(folder, *measurements):
    """FP16's row once each of these has been its result in turn."""
    for each in measurements:
        timed(folder, FP16, each)
        table = tabulate(folder)
    return rows_of(table, "fp16")[0]


def go_down(folder, why):
    folder.planner().store.notes("outages").put("desktop", why)


def test_a_row_for_each_timed_shape_holds_the_measurement_and_the_engines_facts(built):
    timed(built, FP16, measurement(0.5), measurement(2.0, batch=8, unstable=True))
    one, eight = rows_of(tabulate(built), "fp16")
    made = built.statuses()[FP16].current
    assert (one.status, one.shapes, one.compute_p50_ms) == ("measured", "images:1x3x32x32", 0.5)
    assert (eight.end_to_end_p50_ms, eight.queries_per_second, eight.frames_per_second) == (2.5, 500, 4000)
    assert (one.unstable, eight.unstable) == (False, True)
    assert list(one.layers) == ["stem", "head"]
    assert (one.gpu, one.sm_clock_mhz, one.power_mode) == ("Test GPU", 1300, "MAXN")
    assert one.engine_sha256 == made[EngineStep].outputs["engine"]
    assert one.engine_bytes == built.planner().store.objects.path(one.engine_sha256).stat().st_size
    assert (one.accuracy, one.snr_db) == ("pass", made[AccuracyStep].facts["snr_db"])


def test_the_batch_is_the_first_inputs_whatever_the_others_are_called(built):
    timed(built, FP16, measurement(1.0, shapes={"images": (4, 3, 32, 32), "anchors": (900, 4)}))
    assert rows_of(tabulate(built), "fp16")[0].batch_size == 4


def test_an_engine_that_was_not_timed_keeps_its_other_figures_and_says_why(built):
    restate(built, INT8, "benchmark", measurements=[], reason="no GPU: no driver")
    (row,) = rows_of(tabulate(built), "int8")
    assert (row.status, row.reason, row.compute_p50_ms) == ("no_gpu", "no GPU: no driver", None)
    assert row.engine_bytes
    assert row.snr_db


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({"int8": 0.5, "fp32": 0.375, "unknown": 0.125}, ("engine", 0.5, 0.375, 0.125)),
        ({"unknown": 1.0}, ("planned", 1.0, 0.0, 0.0)),
        ({}, ("planned", 1.0, 0.0, 0.0)),
    ],
)
def test_shares_of_compute_are_the_engines_own_where_it_tells(built, shares, expected):
    restate(built, INT8, "engine", shares=shares)
    (row,) = rows_of(tabulate(built), "int8")
    assert (row.share_basis, row.share_int8, row.share_fp32, row.share_other) == expected


def test_int8_is_flagged_at_the_shapes_where_it_is_slower_than_fp16(built):
    timed(built, FP16, measurement(1.0), measurement(4.0, batch=8))
    timed(built, INT8, measurement(1.2), measurement(3.0, batch=8), measurement(9.0, batch=32))
    assert [row.slower_than_fp16 for row in rows_of(tabulate(built), "int8")] == [True, False, None]


def test_a_stale_engine_is_a_gap_and_its_result_moves_to_the_history(built):
    timed(built, INT8, measurement(1.0))
    tabulate(built)
    min((built.path / "images").rglob("*.*")).unlink()
    now, before = rows_of(tabulate(built), "int8")
    assert (now.current, now.status, now.compute_p50_ms) == (True, "stale", None)
    assert "photos" in now.reason
    assert (before.current, before.status, before.compute_p50_ms) == (False, "measured", 1.0)


def test_a_broken_model_is_a_gap_with_its_cause(built):
    (built.path / "net.onnx").write_bytes(b"version https://git-lfs")
    rows = tabulate(built).current
    assert [row.status for row in rows] == ["failed"] * 3
    assert "Git LFS" in rows[0].reason


def test_an_unreachable_target_keeps_its_last_figures(built):
    timed(built, FP16, measurement(1.0))
    go_down(built, "connection refused")
    (row,) = rows_of(tabulate(built), "fp16")
    assert (row.status, row.reason, row.compute_p50_ms) == ("unreachable", "connection refused", 1.0)


def test_a_project_that_was_never_built_has_only_gaps(project):
    assert [row.status for row in read_table(project.planner()).rows] == ["missing"] * 3


def test_a_graph_with_plugins_has_no_baseline(built):
    builder = models.classifier()
    builder.graph.node[-1].op_type = "Volume_TRT"
    built.write_model(builder)
    assert {row.kind for row in tabulate(built).current} == {"engine"}


@pytest.mark.parametrize(
    ("later", "regression"),
    [
        (measurement(1.1), True),
        (measurement(1.02), False),
        (measurement(0.5), False),
        (measurement(1.1, spread=0.2), False),
        (measurement(2.0, power_mode="15W"), None),
        (measurement(2.0, gpu="Another GPU"), None),
        (measurement(2.0, batch=2), None),
    ],
    ids=["slower", "within 3%", "quicker", "within its spread", "power mode", "gpu", "shape"],
)
def test_a_regression_is_a_slowdown_beyond_the_noise_in_like_conditions(built, later, regression):
    assert after(built, measurement(1.0), later).regression is regression


def test_a_result_is_compared_with_the_last_one_that_is_comparable(built):
    row = after(
        built, measurement(4.0), measurement(1.0), measurement(3.0, power_mode="15W"), measurement(1.5)
    )
    assert (row.regression, row.previous_p50_ms, row.change) == (True, 1.0, 0.5)


def test_a_regression_stays_flagged_when_only_the_accuracy_is_judged_again(built):
    after(built, measurement(1.0), measurement(2.0))
    restate(built, FP16, "accuracy", snr_db=12.0)
    tabulate(built)
    rows = rows_of(tabulate(built), "fp16")
    assert [(row.compute_p50_ms, row.regression) for row in rows] == [(2.0, True), (1.0, None)]


def test_the_history_outlives_all_that_is_disposable(built):
    after(built, measurement(1.0), measurement(2.0))
    for folder in ("notes/table", "cache", "table", "objects"):
        shutil.rmtree(built.planner().store.root / folder, ignore_errors=True)
    assert [row.compute_p50_ms for row in rows_of(tabulate(built), "fp16")] == [None, 2.0, 1.0]


def test_builds_at_once_add_each_result_once(built):
    after(built, measurement(1.0))
    timed(built, FP16, measurement(2.0))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tabulate, [built] * 4))
    assert [row.compute_p50_ms for row in rows_of(tabulate(built), "fp16")] == [2.0, 1.0]
    assert len(list((built.planner().store.root / "history").iterdir())) == 4


def test_a_damaged_entry_is_reported_and_costs_only_itself(built):
    after(built, measurement(1.0), measurement(2.0), measurement(3.0))
    store, said = built.planner().store, []
    entries = (store.records.path(path.name) for path in (store.root / "history").iterdir())
    next(path for path in entries if b'"compute_p50_ms":2.0' in path.read_bytes()).unlink()

    class Listener(Reporter):
        def log(self, level, message):
            said.append(message)

    assert [row.compute_p50_ms for row in rows_of(read_table(built.planner(), Listener()), "fp16")] == [
        3.0,
        1.0,
    ]
    assert "missing or damaged" in said[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: timed(folder, FP32, measurement(1.0)),
        lambda folder: restate(folder, FP32, "accuracy", verdict="fail"),
        lambda folder: go_down(folder, "refused"),
        lambda folder: (folder.path / "net.onnx").unlink(),
        lambda folder: (table_folder(folder.planner().store) / CSV).unlink(),
    ],
    ids=["benchmark", "accuracy", "outage", "model gone", "file gone"],
)
def test_the_table_is_due_after_a_change_and_only_until_it_is_written(built, change):
    tabulate(built)
    assert not table_is_due(built.planner())
    change(built)
    assert table_is_due(built.planner())
    tabulate(built)
    assert not table_is_due(built.planner(), list(built.statuses().values()))


def test_one_outage_in_other_words_does_not_make_the_table_due(built):
    go_down(built, "refused")
    tabulate(built)
    go_down(built, "timed out")
    assert not table_is_due(built.planner())


def test_asking_whether_it_is_due_imports_nothing_heavy():
    code = "import sys, planforge.reports.stored, planforge.cli.reporting; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "numpy", "matplotlib", "dagster"} & set(loaded)
