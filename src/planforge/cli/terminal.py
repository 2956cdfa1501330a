"""What commands print: results on stdout, logs and progress bars on stderr.

Users' text stays text: no markup is read, and control characters are escaped.
"""

import json
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

from planforge.planning.watcher import Failure, Watcher
from planforge.reports.pace import Advance, Pace
from planforge.reports.text import one_line, printable
from planforge.runtime.progress import Level, Reporter
from planforge.store.documents import plain
from planforge.store.manifest import Manifest, Slot

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_SECONDS_BETWEEN_LINES = 10.0  # of progress, where there is no terminal to draw bars on


def say(text: str = "") -> None:
    print(printable(text))


def say_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(one_line(line))


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, default=plain, indent=2))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], optional: Sequence[str] = ()
) -> None:
    """A cell that is None is left empty, and a column with nothing in it is left out.

    So are `optional` columns, from the last, while the table is wider than the terminal.
    """
    cells = [["" if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    used = [column for column in zip(columns, *cells, strict=True) if any(column[1:])]
    room = shutil.get_terminal_size((sys.maxsize, 0)).columns
    for name in reversed(optional):
        if sum(max(map(len, column)) + 2 for column in used) - 2 > room:
            used = [column for column in used if column[0] != name]
    widths = [max(map(len, column)) for column in used]
    for line in zip(*used, strict=True):
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' * (count != 1)} ago"
    return "just now"


class Terminal(Watcher):
    def __init__(self, verbose: bool = False, reword: Callable[[str], str] = str) -> None:
        self.verbose, self._reword = verbose, reword
        self._lock = threading.RLock()
        self._bars: Progress | None = None
        self._tasks: dict[tuple[str, str], TaskID] = {}
        self._last_line = time.monotonic()
        self._pace = Pace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bars:
            self._bars.stop()

    def reporter(self, subject: str) -> Reporter:
        return _Subject(self, subject)

    def made(self, slot: Slot, result: Manifest) -> None:
        self._finish(str(slot), f"made in {result.seconds:.1f} s")

    def failed(self, slot: Slot, failure: Failure) -> None:
        self._finish(str(slot), "failed")

    def line(self, subject: str, text: str) -> None:
        text = self._reword(text)
        with self._lock:
            if self._bars:
                self._bars.console.print(
                    printable(f"{subject}: {text}"), markup=False, highlight=False, emoji=False
                )
            else:
                complain(f"{subject}: {text}")

    def advance(self, subject: str, task: str, done: int, total: int | None) -> None:
        with self._lock:
            advance = self._pace.advance((subject, task), done, total)
            if sys.stderr.isatty():
                self._draw(subject, task, advance)
            elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self.line(subject, f"{task}: {advance}")

    def _draw(self, subject: str, task: str, advance: Advance) -> None:
        done, total = advance.done, advance.total
        bars = self._bars = self._bars or _started_bars()
        if (subject, task) not in self._tasks:
            self._tasks[subject, task] = bars.add_task(printable(f"{subject}: {task}"), total=total, left="")
        bars.update(self._tasks[subject, task], completed=done, total=total, left=advance.time_left)
        if done == total:
            bars.remove_task(self._tasks.pop((subject, task)))

    def _finish(self, subject: str, outcome: str) -> None:
        with self._lock:
            for place in [place for place in self._tasks if place[0] == subject]:
                self.advance(*place, 1, 1)
            self.line(subject, outcome)


class _Subject(Reporter):
    def __init__(self, terminal: Terminal, subject: str) -> None:
        self._terminal = terminal
        self._subject = subject

    def log(self, level: Level, message: str) -> None:
        if level != "debug" or self._terminal.verbose:
            self._terminal.line(
                self._subject, f"{level}: {message}" if level in ("warning", "error") else message
            )

    def progress(self, task: str, done: int, total: int | None) -> None:
        self._terminal.advance(self._subject, task, done, total)


def _started_bars() -> "Progress":
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bars.start()
    return bars
