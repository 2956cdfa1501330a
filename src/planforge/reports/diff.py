"""A diff as people read it: the same rows and sentences for the terminal and for Markdown."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from planforge.datasets.sources import counted
from planforge.releases.diff import Diff, EngineFigures, ModelDiff, ReleaseDiff
from planforge.reports.markdown import cell, literal
from planforge.reports.text import milliseconds
from planforge.tasks.metric import points

PREDICTIONS_SHOWN = 10


@dataclass(frozen=True)
class DiffSection:
    title: str
    points: list[str] = field(default_factory=list)
    rows: list[tuple[str, ...]] = field(default_factory=list)
    """A table, whose first row is its heading."""


def sections(diff: Diff) -> Iterator[DiffSection]:
    if diff.refusal:
        yield DiffSection("It would not be released", [line.strip() for line in diff.refusal.splitlines()])
    for each in diff.against:
        yield from _against(diff, each)
    if diff.notes:
        yield DiffSection("Notes", diff.notes)


def as_markdown(diff: Diff) -> str:
    blocks = []
    for section in sections(diff):
        blocks.append(f"**{literal(section.title)}**")
        if section.rows:
            heading, *rows = (f"| {' | '.join(map(cell, row))} |" for row in section.rows)
            blocks.append("\n".join([heading, "|---" * len(section.rows[0]) + "|", *rows]))
        if section.points:
            blocks.append("\n".join(f"- {literal(point)}" for point in section.points))
    return "\n\n".join(blocks)


def _against(diff: Diff, release: ReleaseDiff) -> Iterator[DiffSection]:
    where = f"{diff.target} ({', '.join(release.places)})"
    if release.live == diff.built:
        yield DiffSection(f"No change: {diff.built} is already on {where}")
        return
    yield DiffSection(
        f"{diff.built} against {release.live or 'nothing'} on {where}",
        [f"needs --allow-io-change: {change}" for change in release.interface],
    )
    for model in release.models:
        yield DiffSection(
            model.model, [*model.inputs, *model.notes], [("", "live", "built", "change"), *_figures(model)]
        )
        if model.samples_compared:
            yield _predictions(model)


def _figures(model: ModelDiff) -> Iterator[tuple[str, ...]]:
    live, built = model.live, model.built
    then, now = _cells(live) if live else {}, _cells(built)
    changes = {}
    if live and live.metric == built.metric and live.score is not None and built.score is not None:
        changes[str(built.metric)] = f"{100 * (built.score - live.score):+.2f} points"
    if live and live.latency_ms and built.latency_ms:
        changes["latency"] = f"{built.latency_ms / live.latency_ms - 1:+.1%}"
    for name in now | then:
        yield name, then.get(name, ""), now.get(name, ""), changes.get(name, "")


def _cells(figures: EngineFigures) -> dict[str, str]:
    cells = {
        "variant": figures.variant,
        "engine": figures.sha256[:12],
        "accuracy": figures.basis or "not judged",
    }
    if figures.metric and figures.score is not None:
        cells[figures.metric] = points(figures.score)
    if figures.snr_db is not None:
        cells["SNR against its own FP32"] = f"{figures.snr_db:.1f} dB"
    cells["latency"] = f"{milliseconds(figures.latency_ms)} ms" if figures.latency_ms else "not measured"
    return cells


def _predictions(model: ModelDiff) -> DiffSection:
    changed = model.predictions
    rows: list[tuple[str, ...]] = [
        (each.sample, _few(each.only_live), _few(each.only_built)) for each in changed[:PREDICTIONS_SHOWN]
    ]
    compared = counted(model.samples_compared, "samples")
    return DiffSection(
        f"{model.model}: predictions changed on {len(changed)} of {compared}",
        [f"and {len(changed) - len(rows)} more, which --json lists"] * (len(changed) > len(rows)),
        [("sample", "only live", "only built"), *rows] if rows else [],
    )


def _few(found: list[str]) -> str:
    return "; ".join(found[:2]) + f"; and {len(found) - 2} more" * (len(found) > 2)
