"""The report as Chromium draws it, on a phone and on a desktop, in both themes."""

from itertools import combinations

import pytest

from tests.reports.timings import crowded_project
from tests.support.browser import browsing

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

# The report leaves what is off the screen undrawn, and its details closed.
SHOW_ALL = """() => {
  for (const each of document.querySelectorAll("details")) each.open = true;
  for (const each of document.querySelectorAll(".model")) each.style.contentVisibility = "visible";
}"""
LABELS = """plots => plots.map(plot => [...plot.querySelectorAll("text")].map(text => ({
  text: text.textContent,
  size: parseFloat(getComputedStyle(text).fontSize) * plot.getScreenCTM().a,
  ...text.getBoundingClientRect().toJSON(),
  plot: plot.getBoundingClientRect().toJSON(),
})))"""
COLOURS = """all => all.map(each => {
  let ground = each;
  while (getComputedStyle(ground).backgroundColor == "rgba(0, 0, 0, 0)") ground = ground.parentElement;
  const style = getComputedStyle(each);
  return [each instanceof SVGElement ? style.fill : style.color, getComputedStyle(ground).backgroundColor];
})"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = crowded_project(tmp_path_factory.mktemp("crowded"))
    assert folder.run("report", "--out", folder.path / "out").status == 0
    address = (folder.path / "out" / "report.html").as_uri()
    with browsing(address) as tab:
        tab.page.goto(address)
        tab.page.evaluate(SHOW_ALL)
        yield tab.page


def overlap(first, second):
    """A line's box is taller than its letters."""
    across = min(first["right"], second["right"]) - max(first["left"], second["left"])
    return across > 1 and min(first["bottom"], second["bottom"]) - max(first["top"], second["top"]) > 4


def luminance(colour):
    levels = [int(level) / 255 for level in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    linear = [level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4 for level in levels]
    return sum(weight * level for weight, level in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("width", [390, 1280])
def test_names_and_plots_are_readable_and_the_page_does_not_scroll_sideways(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert min(page.locator(".prose").evaluate_all("all => all.map(each => each.offsetWidth)")) >= 180
    plots = page.locator(".plots svg").evaluate_all(LABELS)
    assert len(plots) >= 7
    for labels in plots:
        assert min(label["size"] for label in labels) >= 10
        assert [(a["text"], b["text"]) for a, b in combinations(labels, 2) if overlap(a, b)] == []
        assert [each["text"] for each in labels if each["right"] > each["plot"]["right"] + 1] == []
        assert [each["text"] for each in labels if each["left"] < each["plot"]["left"] - 1] == []


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_stands_out_in_the_readers_theme(page, theme):
    page.emulate_media(color_scheme=theme)
    texts = page.locator("h1, td, th, a, span, summary, .plots text")
    for ink, ground in set(map(tuple, texts.evaluate_all(COLOURS))):
        darker, lighter = sorted(map(luminance, (ink, ground)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (ink, ground)
        assert (luminance(ground) == darker) == (theme == "dark"), (ink, ground)
