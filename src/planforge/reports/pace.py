"""How long a task has left, by its pace so far, for the terminal and for Dagster's log."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

_LEAST_SECONDS = 1.0  # of work to judge a pace by


@dataclass(frozen=True)
class Advance:
    """How far a task has come."""

    done: int
    total: int | None
    seconds_left: float | None

    @property
    def time_left(self) -> str:
        """Empty while it is not known."""
        return "" if self.seconds_left is None else f"about {duration(self.seconds_left)} left"

    def __str__(self) -> str:
        count = f"{self.done} of {self.total}" if self.total else f"{self.done}"
        return ", ".join(filter(None, [count, self.time_left]))


class Pace:
    """Give it every report, shown or not. A total may be revised, and a task may start again."""

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or time.monotonic
        self._starts: dict[Hashable, tuple[float, int]] = {}
        self._latest: dict[Hashable, int] = {}

    def advance(self, task: Hashable, done: int, total: int | None) -> Advance:
        now = self._clock()
        if task not in self._latest or done < self._latest[task]:
            self._starts[task] = now, done
        self._latest[task] = done
        started, first = self._starts[task]
        if done == total:
            del self._starts[task], self._latest[task]
        if not total or not first < done < total or now - started < _LEAST_SECONDS:
            return Advance(done, total, None)
        return Advance(done, total, (total - done) * (now - started) / (done - first))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
