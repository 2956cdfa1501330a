"""How often, and how soon, unattended work is tried again."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, Protocol

PAUSES = (0, 5 * 60, 60 * 60)
"""Seconds before each further try."""
MOST_TRIES = len(PAUSES) + 1


@dataclass(frozen=True)
class ScheduledTask:
    """A piece of work whose tries are counted, such as one model on one target."""

    subject: str
    target: str | None
    inputs: str
    """A digest. Other inputs make it another chore, with tries of its own."""

    def __str__(self) -> str:
        return f"{self.subject} for {self.target}" if self.target else self.subject


@dataclass(frozen=True)
class Attempt:
    outcome: Literal["succeeded", "failed", "cancelled"]
    ended: float


class RunHistory(Protocol):
    """What is known of runs. The store cannot tell, since a run that dies writes nothing there."""

    def is_busy(self, target: str | None) -> bool:
        """Whether a run for a target, or with None one of the table, is queued or under way."""

    def attempts(self, chore: ScheduledTask) -> Sequence[Attempt]:
        """The last `MOST_TRIES` at least, newest first."""


def setbacks(attempts: Sequence[Attempt], since: float) -> list[Attempt]:
    """Those since the last success. A cancellation holds only until the schedule's next tick, `since`."""
    unlucky = takewhile(lambda attempt: attempt.outcome != "succeeded", attempts)
    return [attempt for attempt in unlucky if attempt.outcome == "failed" or attempt.ended > since]


def next_try(earlier: Sequence[Attempt]) -> float | None:
    """When to try again after these setbacks, if ever."""
    if not earlier:
        return 0
    if earlier[0].outcome == "cancelled" or len(earlier) >= MOST_TRIES:
        return None
    return earlier[0].ended + PAUSES[len(earlier) - 1]
