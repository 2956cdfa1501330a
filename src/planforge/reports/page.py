"""The report: one HTML file with its styles and plots inside it, and no script."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

from planforge import __version__
from planforge.lineage.trees import LineageGraph, Node
from planforge.planning.planner import Planner
from planforge.precision.summary import Lift
from planforge.reports import plots, text
from planforge.reports.export import write_files
from planforge.reports.losses import Losses, LossReader
from planforge.reports.races import RaceView, races_of
from planforge.reports.row import Row, grouped
from planforge.reports.shipping import Outlook, outlooks
from planforge.reports.stored import CSV, PARQUET
from planforge.reports.table import Table
from planforge.reports.text import printable, size
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import SILENT, Reporter
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.convert import ConvertStep, summary_of
from planforge.steps.engine import EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest

PAGE = "report.html"
FILES = (CSV, PARQUET, PAGE)


@dataclass(frozen=True)
class EngineView:
    rows: list[Row]
    lifted: list[Lift]
    lineage: list[Node]


@dataclass(frozen=True)
class ModelView:
    name: str
    rows: list[Row]
    engines: list[EngineView]
    losses: list[Losses]
    outlooks: list[Outlook]
    races: list[RaceView]
    latency: list[Markup]
    costs: list[Markup]
    history: list[Markup]


def write_report(planner: Planner, table: Table, folder: Path, reporter: Reporter = SILENT) -> None:
    page = _Page(planner, table, reporter).render()
    write_files(table.rows, folder)
    write_atomically(folder / PAGE, page.encode())


class _Page:
    def __init__(self, planner: Planner, table: Table, reporter: Reporter) -> None:
        self._planner = planner
        self._table = table
        self._reporter = reporter
        self._graph = LineageGraph(planner.store)
        self._losses = LossReader(planner)
        self._subjects = {subject.slot[1:]: subject for subject in table.subjects}
        self._races = list(races_of(planner.store, table.subjects))

    def render(self) -> str:
        current = self._table.current
        engines = [row for row in current if row.kind == "engine"]
        by_target = grouped(engines, lambda row: row.target)
        models = list(self._models())
        for problem in sorted(self._graph.problems):
            self._reporter.log("warning", problem)
        return _template().render(
            project=self._planner.project.path.parent.name,
            written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by planforge {__version__}",
            rows=engines,
            targets=by_target,
            accuracy=_svgs(plots.accuracy, plots.accuracy_panels(engines).values())
            + [svg for race in self._races for svg in _svgs(plots.candidates_of(race.slot), [race.rows])],
            concerns=_concerns(current),
            models=models,
            pictures=list(self._losses.pictures.values()),
            problems=sorted(self._graph.problems),
        )

    def _models(self) -> Iterator[ModelView]:
        by_model = grouped(self._table.current, lambda row: row.model)
        earlier = grouped(self._table.earlier, lambda row: row.model)
        shipping = list(outlooks(self._planner))
        for done, (name, rows) in enumerate(by_model.items(), 1):
            by_engine = grouped((row for row in rows if row.engine_sha256), lambda row: row.place)
            by_target = grouped([*rows, *earlier.get(name, ())], lambda row: row.target).values()
            yield ModelView(
                name,
                rows,
                list(map(self._engine, by_engine.values())),
                [losses for own in by_engine.values() if (losses := self._losses_of(own[0]))],
                [outlook for outlook in shipping if outlook.model == name],
                [race for race in self._races if race.slot.model == name],
                latency=_svgs(plots.latency, grouped(rows, lambda row: row.target).values()),
                costs=[*_svgs(plots.sizes, [rows]), *_svgs(plots.build_times, [rows])],
                history=_svgs(plots.history, by_target),
            )
            self._reporter.progress("drawing", done, len(by_model))

    def _engine(self, rows: list[Row]) -> EngineView:
        subject = self._subjects[rows[0].place]
        engine = subject.results[EngineStep]
        root = subject.race or engine
        trees = [tree for tree in self._graph.came_from(engine.outputs["engine"]) if tree.manifest == root.id]
        return EngineView(rows, self._lifted(subject.results[ConvertStep]), trees)

    def _losses_of(self, row: Row) -> Losses | None:
        check = self._subjects[row.place].results.get(AccuracyStep)
        try:
            return self._losses.read(row.model, f"{row.variant} · {row.target}", check) if check else None
        except DamagedRecordError as error:
            self._graph.problems.add(str(error))
            return None

    def _lifted(self, graph: Manifest) -> list[Lift]:
        try:
            lifted = summary_of(self._planner.store, graph).lifted
        except DamagedRecordError as error:
            self._graph.problems.add(str(error))
            return []
        return sorted(lifted, key=lambda lift: -lift.share)


def _concerns(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    """Engines with the same trouble, such as a target that is down, share a line."""
    found: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        for concern in text.concerns(row):
            found.setdefault(concern, {}).setdefault(row.name, row)
    return {concern: list(named.values()) for concern, named in found.items()}


def _svgs(plot: plots.Plot, panels: Iterable[Sequence[Row]]) -> list[Markup]:
    """Matplotlib has escaped the text. What precedes the element is XML's prologue, which HTML lacks."""
    images = (plots.render(plot, rows, "svg") for rows in panels)
    return [Markup(image[image.index(b"<svg") :].decode()) for image in images if image]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("planforge.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "breakable": _breakable,
        "size": size,
        "ms": text.milliseconds,
        "percent": text.percent,
    }
    return environment.get_template("report.html.jinja", globals={"text": text, "colours": plots.COLOURS})


def _breakable(name: str) -> Markup:
    """A long name wraps between its words."""
    return Markup("_<wbr>").join(printable(name).split("_"))


def _shown(value: object) -> object:
    if value is None:
        return ""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
