"""A model with a task leads with its metric in the terminal, the table, the report and Dagster."""

import re
import shutil
from base64 import b64decode
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from planforge.assets.display.metadata import metadata_of
from planforge.assets.display.task_metadata import result_description
from planforge.reports import plots
from planforge.reports.overlay import overlays
from planforge.reports.table import read_table
from planforge.steps.accuracy import AccuracyFacts, AccuracyStep, TaskFacts, verdict_of
from planforge.tasks.metric import NamedBox, WorstPhoto
from tests.reports.timings import HOSTILE, detectors_with_losses
from tests.support import models
from tests.support.projects import classifier_project


@pytest.fixture(scope="module")
def built_detectors(tmp_path_factory):
    return detectors_with_losses(tmp_path_factory.mktemp("detectors"))


@pytest.fixture
def detectors(built_detectors, tmp_path):
    return built_detectors.copy(tmp_path / "project")


def page_of(folder):
    output = folder.run("report", "--out", folder.path / "out")
    assert output.status == 0, output.stderr
    return (folder.path / "out" / "report.html").read_text()


def check_of(folder, engine):
    return folder.statuses()[engine].current[AccuracyStep]


def worst_photos(folder):
    return verdict_of(folder.planner().store, check_of(folder, "net/int8/desktop")).task.worst


@pytest.mark.parametrize(
    ("against", "drop", "headline"),
    [
        ("labels", 0.0053, "mAP 29.7 (-0.53)"),
        ("labels", -0.002, "mAP 29.7 (+0.20)"),
        ("labels", 1e-7, "mAP 29.7 (+0.00)"),
        ("reference", 0.0053, "mAP drop 0.53 (estimate)"),
    ],
)
def test_the_headline_has_the_change_and_of_an_estimate_nothing_else(against, drop, headline):
    figures = {"reference": 0.297 + drop, "value": 0.297, "drop": drop, "interval": (0.002, 0.008)}
    task = TaskFacts(metric="map", against=against, samples=1200, lost_boxes=0.031, **figures)
    assert task.headline == headline
    assert task.evidence == (
        "the drop's 95% interval is 0.20 to 0.80 on 1,200 photos; 3.1% of confident boxes lost"
    )


def test_status_leads_with_the_metric_and_gives_the_verdicts_notes(detectors, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    shown = detectors.run("status").stdout
    header, fp16, int8, estimated = shown.splitlines()[:4]
    assert re.search(r"metric +drop, 95% +samples +lost boxes +accuracy", header)
    assert re.search(r"mAP 100.0 \(\+0.00\) +0.00 to 0.00 +12 photos +0.0% +pass", fp16)
    assert re.search(r"mAP [\d.]+ \(-[\d.]+\) .* fail", int8)
    assert re.search(r"mAP drop [\d.]+ \(estimate\)", estimated)
    assert "dB" not in shown
    assert "bare/int8 for desktop: the drop in mAP is an estimate" in shown
    assert "12 photos are too few" in shown


def test_a_narrow_terminal_keeps_the_metric_and_loses_its_details(detectors, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    assert re.search(r"size +metric +accuracy", detectors.run("status").stdout)


def test_lineage_and_audit_give_the_metric(detectors):
    engine = detectors.run("status", "--json").engines["net/fp16/desktop"]
    assert "mAP 100.0 (+0.00), pass" in detectors.run("lineage", engine["sha256"]).stdout
    audit = detectors.run("audit", engine["path"]).stdout
    assert all(part in audit for part in ("mAP 100.0 (+0.00), pass", "on 12 photos", "too few"))


def test_the_table_has_the_metric_but_no_absolute_figure_for_an_estimate(detectors):
    page_of(detectors)
    table = pd.read_parquet(detectors.path / "out" / "benchmarks.parquet").set_index(["model", "variant"])
    measured, estimated = table.loc["net", "int8"], table.loc["bare", "int8"]
    task = detectors.statuses()["net/int8/desktop"].accuracy.task
    assert (measured.task_metric, measured.task_against, measured.task_samples) == ("map", "labels", 12)
    assert (measured.task_value, measured.task_reference) == (task.value, task.reference)
    assert (measured.task_drop_low, measured.task_drop_high) == task.interval
    assert measured.lost_boxes == task.lost_boxes > 0
    assert estimated.task_against == "reference"
    assert estimated.task_drop > 0
    assert estimated[["task_value", "task_reference"]].isna().all()
    assert "is an estimate" in estimated.accuracy_notes


def test_the_plot_shows_the_metric_and_keeps_estimates_apart(detectors):
    rows = read_table(detectors.planner()).current
    measured, estimated = plots.accuracy(rows).axes
    assert measured.get_ylabel().endswith("mAP")
    assert estimated.get_ylabel().replace("\n", " ").endswith("mAP change (estimate)")
    heights = [
        sorted({y for line in axes.lines if line.get_marker() == "o" for y in line.get_ydata()})
        for axes in (measured, estimated)
    ]
    fp16, int8, bare = (row.task for row in rows if row.task)
    assert heights == [[100 * int8.value, 100 * fp16.value], [-100 * bare.drop]]


def test_the_report_embeds_each_worst_photo_once(detectors):
    page = page_of(detectors)
    embedded = dict(re.findall(r'<image id="(.+?)".*?base64,(.+?)"', page))
    assert page.count("<image ") == len(embedded)
    assert set(re.findall(r'<use href="#(photo.+?)"', page)) == embedded.keys()
    name = worst_photos(detectors)[0].sample
    used = re.search(rf'<code>{name}</code>.*?<use href="#(.+?)"', page, re.DOTALL)[1]
    shown = cv2.imdecode(np.frombuffer(b64decode(embedded[used]), np.uint8), cv2.IMREAD_COLOR)
    original = cv2.imread(str(detectors.path / "val" / name))
    assert np.abs(cv2.resize(shown, original.shape[1::-1]) - original.astype(int)).mean() < 10
    assert "Boxes only" not in page


def test_a_photo_that_is_not_the_one_judged_is_left_out(detectors, monkeypatch):
    """It is replaced while the report is being written, after the table was read."""
    name, other = (photo.sample for photo in worst_photos(detectors)[:2])

    def read_then_replace(*arguments):
        table = read_table(*arguments)
        shutil.copy(detectors.path / "val" / other, detectors.path / "val" / name)
        return table

    monkeypatch.setattr("planforge.reports.table.read_table", read_then_replace)
    figure = re.search(rf"<code>{name}</code>.*?</figure>", page_of(detectors), re.DOTALL)[0]
    assert "Boxes only" in figure
    assert "<path" in figure
    assert "<use" not in figure


def test_a_renamed_photo_is_found_by_its_content(detectors):
    del detectors.content["models"]["net"]
    detectors.save()
    for photo in (detectors.path / "val").iterdir():
        photo.rename(photo.with_name(f"new-{photo.name}"))
    page = page_of(detectors)
    assert "<image " in page
    assert "Boxes only" not in page


def test_a_damaged_verdict_costs_only_its_details(detectors):
    record = check_of(detectors, "net/int8/desktop").details["verdict"]
    detectors.planner().store.records.path(record).unlink()
    page = page_of(detectors)
    assert f"{record} is missing or damaged" in page
    assert "mAP 100.0 (+0.00)" in page


def test_boxes_that_differ_are_marked_and_no_label_covers_another():
    shared, moved = NamedBox("cat", 0.9, (10, 30, 60, 80)), NamedBox("cat", 0.8, (12, 30, 60, 82))
    lost = [NamedBox("dog", score, (10, 30, 60, 80)) for score in (0.3, 0.5, 0.4)]
    reference, candidate = overlays(WorstPhoto("a.jpg", (100, 200), 3, 0, (shared, *lost), (moved,)), 2)
    assert [(each.label, each.alone, each.crowded) for each in reference] == [
        ("dog: 0.50", True, False),
        ("dog: 0.40", True, False),
        ("dog: 0.30", True, False),
        ("cat: 0.90", False, True),
    ]
    assert len({each.label_at for each in reference[:3]}) == 3
    assert [(each.corners, each.alone) for each in candidate] == [((24, 60, 120, 164), False)]


def test_dagster_gets_the_metric_as_numbers_and_the_classes_as_a_table(detectors):
    store, check = detectors.planner().store, check_of(detectors, "net/int8/desktop")
    facts, metadata = AccuracyFacts.of(check), metadata_of(store, check)
    assert list(metadata)[:2] == ["accuracy: mAP", "accuracy: mAP drop"] == sorted(metadata)[:2]
    assert metadata["accuracy: mAP"] == round(100 * facts.task.value, 2)
    classes = [record.data for record in metadata["worst_classes"].records]
    assert {each["class"] for each in classes} == {HOSTILE, "green", "blue"}
    assert [each["drop"] for each in classes] == sorted((each["drop"] for each in classes), reverse=True)
    assert result_description(check).startswith(f"**{facts.task.headline}**")
    assert all(each in result_description(check) for each in (*facts.failures, *facts.notes))
    estimate = metadata_of(store, check_of(detectors, "bare/int8/desktop"))
    assert estimate["accuracy: mAP drop (estimate)"] > 0
    assert (
        not {"accuracy: mAP", "accuracy: mAP drop", "accuracy: mAP of FP32", "worst_classes"}
        & estimate.keys()
    )


@pytest.mark.parametrize("name", [HOSTILE, "a`b``c.jpg", "_a_.jpg", "*a*", "[a](b)", "a&lt;.jpg", "a.jpg"])
def test_a_file_name_stays_text_in_the_checks_markdown(built_detectors, name):
    check = check_of(built_detectors, "net/int8/desktop")
    noted = replace(check, facts=check.facts | {"notes": [f"left out: {name}"]})
    last = [token for token in MarkdownIt().parse(result_description(noted)) if token.children][-1]
    assert "".join(part.content for part in last.children) == f"Note: left out: {name}"


def test_a_labelled_model_with_no_task_still_shows_decibels(tmp_path):
    folder = classifier_project(tmp_path, variants=["fp32"])
    for label in ("a", "b"):
        models.write_images(tmp_path / "labelled" / label, 4)
    folder.content["datasets"]["labelled"] = {"path": "labelled"}
    folder.content["models"]["net"]["validation"] = {"dataset": "labelled"}
    folder.save()
    folder.build()
    facts = folder.statuses()["net/fp32/desktop"].accuracy
    assert (facts.task, facts.top1 is None) == (None, False)
    assert (facts.outcome, result_description(check_of(folder, "net/fp32/desktop"))) == ("pass", None)
    for shown in (folder.run("status").stdout, page_of(folder)):
        assert "SNR" in shown
        assert "top-1" not in shown
