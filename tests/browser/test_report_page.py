import pytest

from tests.reports.timings import HOSTILE, detectors_with_losses, measurement, timed, with_hostile_names
from tests.support.browser import browsing

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


def test_the_report_needs_no_network_draws_its_plots_and_keeps_names_as_text(built, tmp_path):
    timed(built, "net/fp16/desktop", measurement(0.5))
    assert with_hostile_names(built).run("report", "--out", tmp_path / "out").status == 0
    address = (tmp_path / "out" / "report.html").as_uri()
    with browsing(address) as tab:
        page = tab.page
        page.goto(address, wait_until="networkidle")
        engine = page.locator("details", has_text="int8 · desktop")
        engine.locator("summary").click()

        for plot, words in {
            "#accuracy figure > svg": ("compute latency", "fp16", "fails its gate"),
            ".latency > svg": ("0.500", "<b>$\\x{$"),
            ".history > svg": ("regression",),
            "details[open] .lineage": ("the ONNX file", "calibration data", "net/calibration_cache"),
        }.items():
            assert page.locator(plot).bounding_box()["height"] > 80, plot
            assert all(word in page.locator(plot).text_content() for word in words), plot

        assert engine.locator(".lifted code").inner_text() == HOSTILE
        assert page.locator(".cards article p").first.inner_text() == f"Test GPU, {HOSTILE}"
        assert f"{HOSTILE} \\x1b[2J" in page.locator("#concerns").inner_text()
        assert page.locator("script, img, b, [onerror]").count() == 0
        assert (tab.blocked, tab.complaints) == ([], [])


def test_the_worst_photos_are_drawn_with_both_sets_of_boxes_and_class_names_stay_text(tmp_path):
    assert detectors_with_losses(tmp_path / "project").run("report", "--out", tmp_path / "out").status == 0
    address = (tmp_path / "out" / "report.html").as_uri()
    with browsing(address) as tab:
        tab.page.goto(address, wait_until="networkidle")
        losses = tab.page.locator("#model-net details.losses[open]")
        losses.scroll_into_view_if_needed()
        assert losses.locator("summary").inner_text().startswith("int8 · desktop")
        assert HOSTILE in losses.locator(".classes td.prose").all_inner_texts()
        photo = losses.locator(".photos figure").first
        assert [each.bounding_box()["width"] > 200 for each in photo.locator("use").all()] == [True, True]
        assert any(HOSTILE in each for each in photo.locator(".reference title").all_text_contents())
        assert photo.locator(".reference .alone").count() > 0
        assert tab.page.locator("script, img, b, [onerror]").count() == 0
        assert (tab.blocked, tab.complaints) == ([], [])
