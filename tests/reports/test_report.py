import csv
import re
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from planforge.reports.export import write_files
from planforge.reports.row import Row
from planforge.steps.convert import ConvertStep
from tests.reports.timings import HOSTILE, measurement, restate, tabulate, timed

COLUMNS = [column.name for column in fields(Row)]


def report(folder):
    output = folder.run("report", "--out", folder.path / "out", "--json")
    assert output.status == 0, output.stderr
    return [Path(path) for path in output.json["files"]]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_csv_and_parquet_hold_the_same_rows_history_included(built):
    for p50 in (1.0, 2.0):
        timed(built, "net/fp16/desktop", measurement(p50))
        tabulate(built)
    as_csv, as_parquet, _ = report(built)
    for frame in (pd.read_csv(as_csv), pd.read_parquet(as_parquet)):
        assert list(frame.columns) == COLUMNS
        own = frame[frame.variant == "fp16"]
        assert list(zip(own.current, own.compute_p50_ms, strict=True)) == [(True, 2.0), (False, 1.0)]
    assert "100.0% slower" in built.run("report", "--out", built.path / "out").stdout


def test_parquet_columns_have_their_types_even_when_empty(tmp_path):
    write_files([Row(model="net", status="missing")], tmp_path)
    types = {field.name: str(field.type) for field in pq.read_schema(tmp_path / "benchmarks.parquet")}
    assert "null" not in types.values()
    assert [types[name] for name in ("engine_bytes", "snr_db", "unstable", "recorded_at")] == [
        "int64",
        "double",
        "bool",
        "timestamp[us, tz=UTC]",
    ]


@pytest.mark.parametrize("text", [HOSTILE, "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "'quoted"])
def test_a_formula_is_text_in_csv_and_untouched_in_parquet(tmp_path, text):
    write_files([Row(model="net", status="failed", reason=text, change=-0.5)], tmp_path)
    (row,) = read_csv(tmp_path / "benchmarks.csv")
    assert (row["reason"], row["change"]) == (f"'{text}", "-0.5")
    assert pd.read_parquet(tmp_path / "benchmarks.parquet").reason[0] == text


def test_line_breaks_and_names_that_are_not_utf8_stay_in_their_cell(tmp_path):
    write_files([Row(model="net", status="failed", reason='a,"b"\r=1\n猫 caf\udce9.jpg')], tmp_path)
    assert [row["reason"] for row in read_csv(tmp_path / "benchmarks.csv")] == [
        'a,"b"\r=1\n猫 caf\\udce9.jpg'
    ]


def test_the_manual_describes_every_column():
    manual = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()
    described = [name.replace("*", r"\w+") for name in re.findall(r"`(\w+\*?\w*)`", manual)]
    assert [name for name in COLUMNS if not any(re.fullmatch(each, name) for each in described)] == []


def test_without_timings_the_page_plots_size_accuracy_and_build_time(built):
    for engine in built.statuses():
        restate(built, engine, "benchmark", measurements=[], reason="no GPU: no driver")
    page = report(built)[-1].read_text()
    for expected in ("engine size (MiB)", "build time (s)", "SNR against FP32", "no GPU: no driver"):
        assert expected in page
    assert "compute latency" not in page


def test_a_project_that_was_never_built_has_a_report_and_still_no_store(project):
    assert "No engine has been judged yet" in report(project)[-1].read_text()
    assert not project.planner().store.exists


def test_a_damaged_record_is_named_on_the_page(built):
    graph = built.statuses()["net/int8/desktop"].current[ConvertStep]
    built.planner().store.records.path(graph.details["summary"]).unlink()
    assert f"{graph.details['summary']} is missing or damaged" in report(built)[-1].read_text()


def test_a_file_in_place_of_the_folder_is_refused(project):
    output = project.run("report", "--out", project.file)
    assert output.status == 2
    assert "cannot be written" in output.stderr
