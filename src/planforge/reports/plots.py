"""The table as Matplotlib figures. Where there are no timings, they show what a build alone can tell."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeVar

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from planforge.precision.formats import FORMATS
from planforge.reports.flags import series_of
from planforge.reports.row import Row, grouped
from planforge.reports.text import elided, milliseconds, printable

Item = TypeVar("Item")

COLOURS = {name: each.colour for name, each in FORMATS.items()}
_ALARM = "#c62828"
_FAINT = "#d5dae1"
_GREY = "#9aa3af"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, and the browser's fonts cover every script
    "svg.hashsalt": "planforge",
    "text.parse_math": False,  # a $ in a name is a $
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "legend.frameon": False,
}
_PANELS_ACROSS = 2
_PANEL_INCHES = 6.0
_MOST_LABELS = 12
_MOST_LEGEND_ENTRIES = 12
_LONGEST_LABEL = 36


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Row], float]


_LATENCY = Measure("compute latency, p50 (ms)", lambda row: row.compute_p50_ms or 0)
_SIZE = Measure("engine size (MiB)", lambda row: (row.engine_bytes or 0) / (1 << 20))
_BUILD = Measure("build time (s)", lambda row: row.build_seconds or 0)
_SNR = Measure("SNR against FP32 (dB)", lambda row: row.snr_db or 0)

Plot = Callable[[Sequence[Row]], Figure | None]


def render(plot: Plot, rows: Sequence[Row], kind: Literal["svg", "png"]) -> bytes | None:
    """None if the rows hold nothing for this plot."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = plot([row for row in rows if row.kind == "engine"])
        if figure is None:
            return None
        image = io.BytesIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type") if kind == "svg" else ("Software",))
        figure.savefig(image, format=kind, metadata=unsigned, dpi=110)
    return image.getvalue()


def accuracy_panels(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Engines share a panel if they share a target and a measure of accuracy."""
    firsts = (own[0] for own in grouped(rows, lambda row: row.place).values())
    judged = (row for row in firsts if row.task_metric or row.snr_db is not None)
    return grouped(judged, lambda row: f"{row.target}: {_quality(row).title}" if row.task else _target(row))


def accuracy(rows: Sequence[Row]) -> Figure | None:
    """For each target, accuracy against latency at an engine's first timed shape, or else against size."""
    by_title = accuracy_panels(rows)
    judged = [row for own in by_title.values() for row in own]
    if not judged:
        return None
    figure, panels = _panels(by_title, height=3.6)
    for axes, own in panels:
        timed = [row for row in own if row.compute_p50_ms]
        _scatter(axes, timed or own, _LATENCY if timed else _SIZE)
    used = {row.precision for row in judged}
    keys = [_key(name, "o", colour) for name, colour in COLOURS.items() if name in used]
    keys += [_key("fails its gate", "X", _ALARM)] * any(row.accuracy == "fail" for row in judged)
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), handletextpad=0)
    return figure


def latency(rows: Sequence[Row]) -> Figure | None:
    """Of one model: for each target, a bar to each variant's median and a whisker to its p99."""
    by_target = grouped((row for row in rows if row.compute_p50_ms), _target)
    if not by_target:
        return None
    figure, panels = _panels(by_target, _bars_height(max(map(len, by_target.values()))))
    for axes, own in panels:
        ordered = [row for alike in grouped(own, lambda row: row.shapes).values() for row in alike]
        tails = [(row.compute_p99_ms or 0) - _LATENCY.of(row) for row in ordered]
        _bars(axes, ordered, _labels(ordered), _LATENCY, tails)
        axes.set_xlabel("compute latency (ms): bar to p50, whisker to p99")
    return figure


def costs(rows: Sequence[Row]) -> Figure | None:
    """Of one model: the size and build time of the engines that no GPU has timed."""
    built = [row for row in rows if row.engine_bytes and not row.compute_p50_ms]
    if not built:
        return None
    figure, panels = _panels({"Size": built, "Build time": built}, _bars_height(len(built)))
    for (axes, _), measure in zip(panels, (_SIZE, _BUILD), strict=True):
        _bars(axes, built, [_label(f"{row.variant} · {row.target}") for row in built], measure)
    return figure


def history(rows: Sequence[Row]) -> Figure | None:
    """Of one model: for each target with earlier results, a line for each series of comparable ones."""
    dated = sorted((row for row in rows if row.recorded_at), key=lambda row: row.recorded_at or "")
    by_target = grouped(dated, _target)
    changed = {target: own for target, own in by_target.items() if not all(row.current for row in own)}
    if not changed:
        return None
    figure, panels = _panels(changed, height=2.8)
    for axes, own in panels:
        timed = [row for row in own if row.compute_p50_ms]
        _lines(axes, timed or own, _LATENCY if timed else _BUILD)
    return figure


def _scatter(axes: Axes, rows: Sequence[Row], cost: Measure) -> None:
    quality = _quality(rows[0])
    by_model = grouped(sorted(rows, key=quality.of), lambda row: row.model)
    few = len(rows) <= _MOST_LABELS
    for own in by_model.values() if few else ():
        axes.plot(*_points(own, cost), color=_FAINT, linewidth=1, zorder=1)
        _uncertainty(axes, own, cost)
    for fails, own in grouped(rows, lambda row: row.accuracy == "fail").items():
        marker, edge = ("X", _ALARM) if fails else ("o", "white")
        colours = list(map(_colour, own))
        axes.scatter(*_points(own, cost), s=80 if few else 30, c=colours, marker=marker, edgecolors=edge)
    for row, x, y in zip(rows, *_points(rows, cost), strict=True) if few else ():
        name = _label(
            f"{row.model}/{row.variant}" if len(by_model) > 1 or row.task_metric else f"{row.variant}"
        )
        offset, side = ((7, -10), "left") if row.task_metric else ((0, 8), "center")  # clear of the whisker
        axes.annotate(name, (x, y), xytext=offset, textcoords="offset points", ha=side, fontsize=8)
    axes.margins(0.15)
    _scale(axes, "x", [cost.of(row) for row in rows])
    simulated = any(row.accuracy_basis == "simulated" for row in rows)
    axes.set(xlabel=cost.title, ylabel=f"{'simulated ' * simulated}{quality.title}")
    axes.grid()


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
    axes: Axes, rows: Sequence[Row], labels: Sequence[str], measure: Measure, tails: Sequence[float] = ()
) -> None:
    values = [measure.of(row) for row in rows]
    whiskers = [[0.0] * len(tails), tails] if tails else None
    colours = list(map(_colour, rows))
    bars = axes.barh(
        range(len(rows)), values, 0.62, color=colours, xerr=whiskers, error_kw={"linewidth": 0.8}
    )
    axes.bar_label(bars, list(map(milliseconds, values)), padding=4, fontsize=8)
    axes.set_yticks(range(len(rows)), labels)
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel(measure.title)
    axes.grid(axis="x")


def _lines(axes: Axes, rows: Sequence[Row], measure: Measure) -> None:
    series = list(grouped(rows, series_of).values())
    drawn: dict[str, Line2D] = {}
    for own, label in zip(series, _labels([own[0] for own in series]), strict=True):
        marker = drawn[label].get_marker() if label in drawn else "os^Dv<>"[len(drawn) % 7]
        values = list(map(measure.of, own))
        (drawn[label],) = axes.plot(_times(own), values, color=_colour(own[-1]), marker=marker, markersize=4)
    keys = dict(list(drawn.items())[:_MOST_LEGEND_ENTRIES])
    if worse := [row for row in rows if row.regression]:
        ring: dict[str, Any] = {"markersize": 11, "fillstyle": "none", "color": _ALARM}
        (keys["regression"],) = axes.plot(_times(worse), list(map(measure.of, worse)), "o", **ring)
    axes.legend(keys.values(), keys, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    dates = AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=dates, major_formatter=ConciseDateFormatter(dates))  # type: ignore[no-untyped-call]
    axes.margins(0.06, 0.12)
    _scale(axes, "y", list(map(measure.of, rows)))
    axes.set(xlabel="UTC", ylabel=measure.title)
    axes.grid(axis="y")


def _scale(axes: Axes, which: Literal["x", "y"], values: Sequence[float]) -> None:
    """Logarithmic where the largest would flatten the rest, else from zero, so that noise looks small."""
    if 0 < min(values) * 20 < max(values):
        axes.set(**{f"{which}scale": "log"})
        axis = axes.xaxis if which == "x" else axes.yaxis
        axis.set(
            major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
    else:
        axes.set(**{f"{which}lim": (0, 1.15 * max(values) or 1)})


def _panels(by_title: dict[str, Item], height: float) -> tuple[Figure, list[tuple[Axes, Item]]]:
    across = min(len(by_title), _PANELS_ACROSS)
    down = math.ceil(len(by_title) / across)
    figure = Figure((_PANEL_INCHES * across, height * down), layout="constrained")
    return figure, [
        (figure.add_subplot(down, across, index, title=_label(title)), item)
        for index, (title, item) in enumerate(by_title.items(), 1)
    ]


def _labels(rows: Sequence[Row]) -> list[str]:
    """The variant, and as little as tells its shapes apart."""
    shapes, batches = {row.shapes for row in rows}, {row.batch_size for row in rows}
    if len(shapes) == 1:
        return [_label(f"{row.variant}") for row in rows]
    by_batch = len(batches) == len(shapes)
    return [
        _label(f"{row.variant} · {f'batch {row.batch_size}' if by_batch else row.shapes}") for row in rows
    ]


def _times(rows: Iterable[Row]) -> list[float]:
    return [date2num(datetime.fromisoformat(row.recorded_at or "")) for row in rows]  # type: ignore[no-untyped-call]


def _target(row: Row) -> str:
    return row.target or ""


def _colour(row: Row) -> str:
    return COLOURS.get(row.precision or "", _FAINT)


def _key(name: str, marker: str, colour: str) -> Line2D:
    return Line2D([], [], linestyle="", marker=marker, color=colour, label=name)


def _label(text: str) -> str:
    return elided(printable(" ".join(text.split())), _LONGEST_LABEL)


def _bars_height(count: int) -> float:
    return 0.9 + 0.28 * count
