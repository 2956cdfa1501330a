"""The retry policy for all that the schedule and the sensors start: builds, probes and deployments."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, Protocol

Outcome = Literal["succeeded", "failed", "unreachable", "refused", "cancelled"]

PAUSES = tuple(60 * minutes for minutes in (0, 5, 60, 120, 240, 480, 960))
"""Seconds before each retry. A host that is down has about 31 hours to come back."""
MOST_TRIES: dict[Outcome, int] = {"failed": 4, "unreachable": len(PAUSES) + 1, "refused": 1, "cancelled": 1}
"""By the outcome of the latest attempt."""


@dataclass(frozen=True)
class ScheduledTask:
    """Work whose attempts are counted, such as one model on one target."""

    subject: str
    target: str | None
    inputs: str
    """A digest of what it reads. When that changes, the count starts again."""

    def __str__(self) -> str:
        return f"{self.subject} for {self.target}" if self.target else self.subject


@dataclass(frozen=True)
class Attempt:
    outcome: Outcome
    ended: float


class RunHistory(Protocol):
    """Dagster's record of runs. The store cannot serve, since a run that dies writes nothing there."""

    def is_busy(self, target: str | None) -> bool:
        """Whether a run for the target is queued or under way. None asks about the benchmark table."""

    def attempts(self, task: ScheduledTask) -> Sequence[Attempt]:
        """The task's finished runs, newest first: at least as many as `MOST_TRIES` allows."""


def recent_failures(attempts: Sequence[Attempt], since: float) -> list[Attempt]:
    """The attempts after the last success. A cancellation counts only after `since`, the last tick."""
    unsuccessful = takewhile(lambda attempt: attempt.outcome != "succeeded", attempts)
    return [attempt for attempt in unsuccessful if attempt.outcome != "cancelled" or attempt.ended > since]


def next_try(failures: Sequence[Attempt]) -> float | None:
    """The time from which to try again after these failures, newest first. None means never."""
    if not failures:
        return 0
    if len(failures) >= MOST_TRIES[failures[0].outcome]:
        return None
    return failures[0].ended + PAUSES[len(failures) - 1]
