"""Text, sizes and rows as people read them: on a terminal, on the page, in its plots and in Dagster."""

import re
from collections.abc import Iterable, Iterator

from planforge.precision.formats import FORMATS
from planforge.reports.row import Row
from planforge.tasks.metric import ClassScore

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Escape line breaks too, so that a user's name for something cannot forge a line of output."""
    return printable(text).replace("\n", "\\n")


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def status(row: Row) -> str:
    return "no GPU" if row.status == "no_gpu" else row.status


def milliseconds(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:,.1f}"


def elided(text: str, longest: int) -> str:
    half = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[:half]}…{text[-half:]}"


def shares(row: Row) -> dict[str, float]:
    """Each precision that does some of the compute, largest share first."""
    found = {name: getattr(row, f"share_{name}") for name in (*FORMATS, "other")}
    return dict(sorted(((name, share) for name, share in found.items() if share), key=lambda item: -item[1]))


def compute(row: Row) -> str:
    parts = ", ".join(f"{percent(share)} {name}" for name, share in shares(row).items())
    return f"{parts} (planned)" if row.share_basis == "planned" else parts


def percent(share: float) -> str:
    """A percentage that is never rounded to 0% or 100%."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def by_drop(classes: Iterable[ClassScore]) -> list[ClassScore]:
    """Largest first. Of equal drops, the one with more labels says more."""
    return sorted(classes, key=lambda each: (round(each.candidate - each.reference, 9), -each.support))


def concerns(row: Row) -> Iterator[tuple[str, str]]:
    """What a reader should know before trusting a row: a word or two, and a sentence."""
    if row.regression:
        yield (
            "regression",
            f"{row.change:.1%} slower than its previous result, where noise explains {row.noise:.1%}",
        )
    if row.accuracy == "fail":
        yield "inaccurate", row.accuracy_failures or ""
    if row.task_metric and row.accuracy_notes:
        yield "note", row.accuracy_notes
    if wider := row.fell_back_to:
        asked = str(row.asked_precision).upper()
        yield f"fell back to {wider.upper()}", f"no layer is left in {asked}: this engine is {wider.upper()}"
    if row.slower_than_fp16:
        yield "slower than FP16", f"{row.asked_precision} is slower than the model's FP16 on this target"
    if row.unstable:
        yield "unstable", "its compute time varied from run to run: lock the clocks, and free the GPU"
    if row.due:
        yield "benchmark due" if row.accuracy else "check due" if row.manifest else "checks due", row.due
    if row.status not in ("measured", "no_gpu") and not (row.due and row.status == "stale"):
        yield status(row), row.reason or ""
