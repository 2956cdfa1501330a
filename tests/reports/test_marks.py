"""The report marks what would ship, what is due, and what is not in the precision that was asked for."""

import re
import shutil

import pytest

from planforge.releases.live import RescoreDue
from planforge.reports.row import Row
from planforge.reports.table import read_table
from tests.reports.timings import measurement, restate, timed


def page_of(folder):
    output = folder.run("report", "--out", folder.path / "out")
    assert output.status == 0, output.stderr
    return (folder.path / "out" / "report.html").read_text()


def marked(page, badge):
    """The variants whose rows have this badge."""
    cells = re.findall(r'<td class="name"><span>(\w+)</span>(.*?)</td>', page, re.DOTALL)
    return [variant for variant, flags in cells if f">{badge}</span>" in flags]


@pytest.fixture
def shippable(built):
    built.content["targets"]["desktop"]["accept_simulated"] = True
    built.save()
    for variant, p50 in {"fp32": 3.0, "fp16": 2.0, "int8": 1.0}.items():
        timed(built, f"net/{variant}/desktop", measurement(p50))
    return built


def test_the_fastest_that_passed_would_ship(shippable):
    restate(shippable, "net/int8/desktop", "accuracy", verdict="fail", failures=["too noisy"])
    page = page_of(shippable)
    assert marked(page, "would ship") == ["fp16"]
    assert "would ship for desktop: it is the fastest that passed" in page


def test_the_variant_that_a_release_names_would_ship(shippable):
    shippable.content["releases"] = {"door": {"models": ["net"], "variant": "fp32"}}
    shippable.save()
    page = page_of(shippable)
    assert marked(page, "would ship") == ["fp32"]
    assert "in release door: the project file names it" in page


def test_a_release_that_would_be_refused_marks_nothing_and_says_why(shippable):
    shippable.content["releases"] = {"net": {"models": ["net"], "max_latency_ms": 0.5}}
    shippable.save()
    page = page_of(shippable)
    assert marked(page, "would ship") == []
    assert re.search(r"Nothing would ship for desktop.*max_latency_ms", page, re.DOTALL)


def test_a_choice_that_needs_the_live_model_run_is_left_open(shippable, monkeypatch):
    def rescore_first(*_):
        raise RescoreDue("key")

    monkeypatch.setattr("planforge.releases.live.LiveGate.objections", rescore_first)
    page = page_of(shippable)
    assert marked(page, "would ship") == []
    assert "What ships for desktop is open" in page


def test_an_accuracy_check_that_is_due_is_marked_though_the_timing_stands(shippable):
    shippable.content["models"]["net"]["variants"] = ["fp32"]
    shippable.save()
    assert read_table(shippable.planner()).current[0].due is None
    shippable.content["models"]["net"]["accuracy"]["min_snr_db"] = 3
    shippable.save()
    row = read_table(shippable.planner()).current[0]
    assert (row.status, row.reason, row.accuracy) == ("measured", None, None)
    assert row.due.startswith("the accuracy check is due: ")
    assert marked(page_of(shippable), "check due") == ["fp32"]


def test_a_benchmark_that_is_due_is_not_called_a_stale_engine(built):
    built.content["models"]["net"]["benchmark"]["seconds"] = 0.06
    built.save()
    page = page_of(built)
    assert (marked(page, "benchmark due"), marked(page, "stale")) == (["fp32", "fp16", "int8"], [])


def test_an_engine_that_is_due_itself_is_stale(built):
    first, second, *_ = sorted((built.path / "images").iterdir())
    shutil.copyfile(second, first)
    assert [(row.status, row.due) for row in read_table(built.planner()).current[1:3]] == [
        ("stale", None)
    ] * 2


def test_int8_that_fell_back_wholly_is_marked_in_the_table_and_the_plots(shippable):
    restate(shippable, "net/int8/desktop", "engine", precision="fp16", shares={"fp16": 1.0})
    timed(shippable, "net/int8/desktop", measurement(2.0))
    page = page_of(shippable)
    assert marked(page, "fell back to FP16") == ["int8"]
    assert "int8 (as fp16)</text>" in page


@pytest.mark.parametrize(
    ("asked", "planned", "built_shares", "expected"),
    [
        ("int8", "fp16", {}, "fp16"),
        ("fp16", "fp32", {}, "fp32"),
        ("int8", "int8", {"share_fp16": 0.9, "share_fp32": 0.1}, "fp16"),
        ("int8", "int8", {"share_fp16": 0.99, "share_int8": 0.01}, None),
        ("int8", "int8", {"share_fp16": 0.5, "share_other": 0.5}, None),
        ("fp16", "int8", {}, None),
        ("fp32", "fp16", {}, None),
        ("int8", None, {}, None),
    ],
)
def test_a_variant_fell_back_only_if_none_of_its_precision_is_left(asked, planned, built_shares, expected):
    basis = "engine" if built_shares else "planned"
    precisions = {"asked_precision": asked, "precision": planned, "share_basis": basis, **built_shares}
    assert Row(model="net", status="measured", **precisions).fell_back_to == expected
