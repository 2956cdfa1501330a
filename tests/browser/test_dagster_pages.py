import re

import pytest

from tests.support.browser import browsing, planforge_ui
from tests.support.projects import classifier_project

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


def _click(button):
    """Does not wait for the button: one that is fading out with its dialog would never come back."""
    button.evaluate_all("buttons => buttons.forEach(button => button.click())")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A project whose FP16 engine was built from the command line, and whose FP32 one was not."""
    root = tmp_path_factory.mktemp("served")
    folder = classifier_project(root / "project", variants=("fp32", "fp16"))
    with pytest.MonkeyPatch.context() as environment:
        environment.delenv("DAGSTER_HOME", raising=False)
        assert folder.run("build", "--variant", "fp16").status == 0
        with planforge_ui(folder.file, root / "ui.log") as address, browsing(address, height=1600) as tab:
            yield folder, tab.page, address


def test_a_run_from_the_command_line_shows(served):
    _, page, address = served
    page.goto(f"{address}runs")
    page.get_by_text("partition: desktop").first.wait_for()
    page.get_by_text("Success", exact=True).nth(1).wait_for()
    assert page.get_by_role("link", name="benchmark_table").count() == 1


def test_the_lineage_graph_shows_the_assets(served):
    _, page, address = served
    page.goto(f"{address}asset-groups")
    page.locator("foreignObject").get_by_text("reports").wait_for()
    page.keyboard.press("Alt+e")  # opens every group
    for name, count in {"prepared": 1, "calibration_cache": 1, "engine": 2, "benchmark": 2}.items():
        nodes = page.locator("foreignObject").get_by_text(name, exact=True)
        nodes.nth(count - 1).wait_for()
        assert nodes.count() == count, name


def test_the_tables_plot_is_drawn(served):
    _, page, address = served
    page.goto(f"{address}assets/benchmark_table")
    page.get_by_text("net/fp16 for desktop").wait_for()
    page.get_by_text("[Show Markdown]").click()
    plot = page.get_by_role("dialog").locator("img")
    assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400


def test_a_partition_is_materialised_by_clicking(served):
    folder, page, address = served
    assert folder.states()["net/fp32/desktop"] == "missing"
    page.goto(f"{address}assets/net/fp32/engine")
    page.get_by_role("button", name="Materialize").first.click()
    # Dagster may ask whether to make the timing cache too, and whether to go on without the graph.
    page.add_locator_handler(page.get_by_role("button", name="Confirm").last, _click, no_wait_after=True)
    dialog = page.get_by_role("dialog").filter(has_text="Launch runs")
    dialog.get_by_role("button", name="All", exact=True).click()
    dialog.get_by_role("button", name=re.compile("Launch (1 )?run")).click()
    dialog.wait_for(state="hidden")
    page.goto(f"{address}runs")
    page.get_by_text("Success", exact=True).nth(2).wait_for()  # after the two from the command line
    assert folder.states()["net/fp32/desktop"] == "fresh"
