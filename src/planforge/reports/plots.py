"""The table as Matplotlib figures. Where there are no timings, they show what a build alone can tell.

A panel is narrow enough for a phone, and names go in a legend below it, where they cover nothing. Text has no
colour of its own, and every other colour shows on white and on the dark theme, so one drawing serves both.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, cycle
from typing import Any, Literal

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from planforge.precision.formats import FORMATS
from planforge.reports.flags import series_of
from planforge.reports.row import Row, grouped
from planforge.reports.text import elided, milliseconds, printable
from planforge.store.manifest import Slot

COLOURS = {name: each.colour for name, each in FORMATS.items()}
_ALARM = "#e5484d"
_GREY = "#808a99"
_FAINT = f"{_GREY}66"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, and the browser's fonts cover every script
    "svg.hashsalt": "planforge",
    "text.parse_math": False,  # a $ in a name is a $
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.axisbelow": True,
    "grid.color": _GREY,
    "grid.alpha": 0.2,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "xtick.labelcolor": "black",
    "ytick.labelcolor": "black",
    "lines.markersize": 8,
    "legend.frameon": False,
}
_PANELS_ACROSS = 2
_PANEL_INCHES = 4.4
_LINE_INCHES = 0.22
_LETTERS_ACROSS = 38
_LETTERS_BESIDE_BAR = 20
_MOST_LINES = 4
_MOST_WHISKERS = 12
_MOST_LEGEND_ENTRIES = 12
_MARKERS = "s^Dv<>PX"
_FILLS = ("full", "none", "left", "right", "top", "bottom")
_RING: dict[str, Any] = {"marker": "o", "markersize": 15, "fillstyle": "none", "color": _ALARM}


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Row], float]


_LATENCY = Measure("compute latency, p50 (ms)", lambda row: row.compute_p50_ms or 0)
_SIZE = Measure("engine size (MiB)", lambda row: (row.engine_bytes or 0) / (1 << 20))
_BUILD = Measure("build time (s)", lambda row: row.build_seconds or 0)
_SNR = Measure("SNR against FP32 (dB)", lambda row: row.snr_db or 0)

Plot = Callable[[Sequence[Row]], Figure | None]
Look = dict[str, Any]
"""How a point is drawn, as the arguments of a `Line2D`."""
Looks = Iterable[tuple[str, Look, list[Row]]]
"""Each entry of a legend, with its rows."""


def render(plot: Plot, rows: Sequence[Row], kind: Literal["svg", "png"]) -> bytes | None:
    """None if the rows hold nothing for this plot."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = plot([row for row in rows if row.kind == "engine"])
        if figure is None:
            return None
        image = io.BytesIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type") if kind == "svg" else ("Software",))
        figure.savefig(image, format=kind, metadata=unsigned, dpi=110, transparent=kind == "svg")
    return image.getvalue()


def accuracy_panels(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Engines share a panel if they share a target and a measure of accuracy."""
    firsts = (own[0] for own in grouped(rows, lambda row: row.place).values())
    judged = (row for row in firsts if row.task_metric or row.snr_db is not None)
    return grouped(judged, lambda row: f"{row.target}: {_quality(row).title}" if row.task else _target(row))


def accuracy(rows: Sequence[Row]) -> Figure | None:
    """For each target, accuracy against latency at an engine's first timed shape, or else against size."""
    if not (by_title := accuracy_panels(rows)):
        return None
    across = min(len(by_title), _PANELS_ACROSS)
    down = math.ceil(len(by_title) / across)
    figure = Figure(layout="constrained")
    grid, heights = figure.add_gridspec(down, across), []
    for index, (title, own) in enumerate(by_title.items()):
        panel = figure.add_subfigure(grid[index])
        axes = panel.add_subplot(title=_label(title))
        timed = [row for row in own if row.compute_p50_ms]
        keys = _scatter(axes, timed or own, _LATENCY if timed else _SIZE, _variant_looks(timed or own))
        heights.append(2.9 + _height_of(axes.get_title("left")) + _legend(panel, keys))
    figure.set_size_inches(_PANEL_INCHES * across, max(heights) * down)
    return figure


def candidates_of(auto: Slot) -> Plot:
    """Accuracy against latency for the candidates of one race. They often coincide, so they are hollow."""

    def plot(rows: Sequence[Row]) -> Figure | None:
        judged = [row for row in rows if row.compute_p50_ms and (row.task_metric or row.snr_db is not None)]
        if not judged:
            return None
        figure = Figure(layout="constrained")
        axes = figure.add_subplot(title=_label(f"{auto.target}: the candidates of {auto.variant}"))
        looks = (
            (str(row.variant), {"color": _colour(row), "marker": marker, "fillstyle": "none"}, [row])
            for own in grouped(judged, _precision).values()
            for row, marker in zip(own, cycle("o" + _MARKERS))
        )
        legend = _legend(figure, _scatter(axes, judged, _LATENCY, looks))
        figure.set_size_inches(_PANEL_INCHES, 2.9 + _height_of(axes.get_title("left")) + legend)
        return figure

    return plot


def latency(rows: Sequence[Row]) -> Figure | None:
    """Of one model on one target: a bar to each variant's median and a whisker to its p99."""
    by_shapes = grouped((row for row in rows if row.compute_p50_ms), lambda row: row.shapes)
    if not (timed := [row for alike in by_shapes.values() for row in alike]):
        return None
    tails = [(row.compute_p99_ms or 0) - _LATENCY.of(row) for row in timed]
    return _bars(f"{_target(timed[0])}: compute latency (ms)", timed, _names(timed), _LATENCY, tails)


def sizes(rows: Sequence[Row]) -> Figure | None:
    """Of one model's engines that no GPU has timed."""
    return _untimed(rows, _SIZE)


def build_times(rows: Sequence[Row]) -> Figure | None:
    """Of one model's engines that no GPU has timed."""
    return _untimed(rows, _BUILD)


def history(rows: Sequence[Row]) -> Figure | None:
    """Of one model on one target with earlier results: a line for each series of comparable ones."""
    dated = sorted((row for row in rows if row.recorded_at), key=lambda row: row.recorded_at or "")
    if all(row.current for row in dated):
        return None
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(title=_label(_target(dated[0])))
    timed = [row for row in dated if row.compute_p50_ms]
    keys = _lines(axes, timed or dated, _LATENCY if timed else _BUILD)
    figure.set_size_inches(_PANEL_INCHES, 2.8 + _height_of(axes.get_title("left")) + _legend(figure, keys))
    return figure


def _untimed(rows: Sequence[Row], measure: Measure) -> Figure | None:
    built = [row for row in rows if row.engine_bytes and not row.compute_p50_ms]
    names = [f"{_variant(row)} · {row.target}" for row in built]
    return _bars(measure.title, built, names, measure) if built else None


def _scatter(axes: Axes, rows: Sequence[Row], cost: Measure, looks: Looks) -> list[tuple[str, Look]]:
    """A point's colour and fill tell its variant, and its shape its model. Gives the legend's entries."""
    quality = _quality(rows[0])
    models = grouped(rows, lambda row: row.model)
    for own in models.values() if len(rows) <= _MOST_WHISKERS else ():
        axes.plot(*_points(sorted(own, key=quality.of), cost), color=_FAINT, linewidth=1, zorder=1)
        _uncertainty(axes, own, cost)
    shapes = dict(zip(models, _MARKERS, strict=False)) if 1 < len(models) <= len(_MARKERS) else {}
    named = shapes or {rows[0].model if len(models) == 1 else f"{len(models)} models": ""}
    keys = [(model, {"marker": shape, "color": _GREY}) for model, shape in named.items()]
    for name, look, own in looks:
        keys.append((name, {"marker": "o"} | look))
        for shape, alike in grouped(own, lambda row: shapes.get(row.model, "o")).items():
            drawn: Look = {"marker": shape, **look}
            axes.plot(*_points(alike, cost), linestyle="", **drawn)
    if failing := [row for row in rows if row.accuracy == "fail"]:
        axes.plot(*_points(failing, cost), linestyle="", **_RING)
        keys.append(("fails its gate", _RING))
    axes.margins(0.15)
    _scale(axes, "x", [cost.of(row) for row in rows])
    simulated = any(row.accuracy_basis == "simulated" for row in rows)
    axes.set(xlabel=cost.title, ylabel=_label(f"{'simulated ' * simulated}{quality.title}", 32))
    axes.grid()
    return keys


def _variant_looks(rows: Sequence[Row]) -> Looks:
    """Variants of one precision differ by fill. If they outnumber the fills, the precision names them all."""
    for precision, own in grouped(rows, _precision).items():
        variants = grouped(own, _variant)
        named = variants if len(variants) <= len(_FILLS) else {precision: own}
        for (name, alike), fill in zip(named.items(), _FILLS, strict=False):
            yield name, {"color": _colour(alike[0]), "fillstyle": fill}, alike


def _quality(row: Row) -> Measure:
    if not (task := row.task):
        return _SNR
    if task.is_estimate:
        return Measure(f"{task.title} change (estimate)", lambda row: -100 * (row.task_drop or 0))
    return Measure(task.title, lambda row: 100 * (row.task_value or 0))


def _uncertainty(axes: Axes, rows: Sequence[Row], cost: Measure) -> None:
    """Of one model with a task: a line at the FP32 model's metric, and each drop's interval below it."""
    for level, own in grouped((row for row in rows if row.task), lambda row: row.task_reference or 0).items():
        axes.axhline(100 * level, color=_GREY, linewidth=0.8, linestyle="--", zorder=1)
        for row in own:
            if row.task and row.task.interval:
                ends = [100 * (level - drop) for drop in row.task.interval]
                axes.plot([cost.of(row)] * 2, ends, "_-", color=_colour(row), linewidth=1, zorder=0.9)


def _points(rows: Sequence[Row], cost: Measure) -> tuple[list[float], list[float]]:
    return [cost.of(row) for row in rows], list(map(_quality(rows[0]).of, rows))


def _bars(
    title: str, rows: Sequence[Row], names: Sequence[str], measure: Measure, tails: Sequence[float] = ()
) -> Figure:
    title, labels = _label(title), [_label(name, _LETTERS_BESIDE_BAR) for name in names]
    heights = [_height_of(label) + 0.06 for label in labels]
    middles = [end - height / 2 for end, height in zip(accumulate(heights), heights, strict=True)]
    figure = Figure((_PANEL_INCHES, 0.45 + _height_of(title) + sum(heights)), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", size="medium", weight="bold")
    axes = figure.add_subplot()
    values = [measure.of(row) for row in rows]
    whiskers = [[0.0] * len(tails), tails] if tails else None
    colours = list(map(_colour, rows))
    bars = axes.barh(middles, values, 0.18, color=colours, xerr=whiskers, ecolor=_GREY)
    axes.bar_label(bars, list(map(milliseconds, values)), padding=4)
    axes.set_yticks(middles, labels)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(sum(heights), 0)
    axes.margins(x=0.3)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.grid(axis="x")
    return figure


def _lines(axes: Axes, rows: Sequence[Row], measure: Measure) -> list[tuple[str, Look]]:
    """Gives the legend's entries."""
    series = list(grouped(rows, series_of).values())
    looks: dict[str, Look] = {}
    for own, name in zip(series, _names([own[-1] for own in series]), strict=True):
        look = {"color": _colour(own[-1]), "marker": _MARKERS[len(looks) % len(_MARKERS)]}
        axes.plot(_times(own), list(map(measure.of, own)), markersize=5, **looks.setdefault(name, look))
    keys = list(looks.items())[:_MOST_LEGEND_ENTRIES]
    if worse := [row for row in rows if row.regression]:
        axes.plot(_times(worse), list(map(measure.of, worse)), linestyle="", **_RING)
        keys.append(("regression", _RING))
    dates = AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=dates, major_formatter=ConciseDateFormatter(dates))  # type: ignore[no-untyped-call]
    axes.margins(0.06, 0.12)
    _scale(axes, "y", list(map(measure.of, rows)))
    axes.set_xlabel("UTC", loc="left")
    axes.set_ylabel(measure.title)
    axes.grid(axis="y")
    return keys


def _scale(axes: Axes, which: Literal["x", "y"], values: Sequence[float]) -> None:
    """Logarithmic where the largest would flatten the rest, else from zero, so that noise looks small."""
    axis = axes.xaxis if which == "x" else axes.yaxis
    if 0 < min(values) * 20 < max(values):
        axes.set(**{f"{which}scale": "log"})
        ticks = LogLocator(subs=(1, 3) if max(values) < 100 * min(values) else (1,), numticks=6)
        axis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter=NullFormatter())
    else:
        axes.set(**{f"{which}lim": (0, 1.15 * max(values) or 1)})
        axis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))


def _legend(panel: Figure | SubFigure, keys: Sequence[tuple[str, Look]]) -> float:
    """Gives the inches that it takes."""
    labels = [_label(name) for name, _ in keys]
    handles = [Line2D([], [], linestyle="", **look) for _, look in keys]
    columns = 2 if max(map(len, labels)) < _LETTERS_ACROSS / 2 - 2 else 1
    panel.legend(handles, labels, loc="outside lower left", ncols=columns, handletextpad=0.3)
    return sum(map(_height_of, labels)) / columns + 0.1


def _names(rows: Sequence[Row]) -> list[str]:
    """The variant, and as little as tells its shapes apart."""
    shapes, batches = {row.shapes for row in rows}, {row.batch_size for row in rows}
    if len(shapes) == 1:
        return list(map(_variant, rows))
    by_batch = len(batches) == len(shapes)
    return [f"{_variant(row)} · {f'batch {row.batch_size}' if by_batch else row.shapes}" for row in rows]


def _times(rows: Iterable[Row]) -> list[float]:
    return [date2num(datetime.fromisoformat(row.recorded_at or "")) for row in rows]  # type: ignore[no-untyped-call]


def _target(row: Row) -> str:
    return row.target or ""


def _variant(row: Row) -> str:
    return f"{row.variant} (as {row.fell_back_to})" if row.fell_back_to else f"{row.variant}"


def _precision(row: Row) -> str:
    return row.fell_back_to or row.precision or ""


def _colour(row: Row) -> str:
    return COLOURS.get(_precision(row), _GREY)


def _label(text: str, letters: int = _LETTERS_ACROSS) -> str:
    """Wrapped at spaces and after underscores, where a tab stands in for a space of no width."""
    line = elided(printable(" ".join(text.split())), _MOST_LINES * letters).replace("_", "_\t")
    return textwrap.fill(line, letters, expand_tabs=False, replace_whitespace=False).replace("\t", "")


def _height_of(label: str) -> float:
    return _LINE_INCHES * (1 + 0.8 * label.count("\n"))
