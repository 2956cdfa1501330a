"""Checking figures against their limits. Each check gives a margin in decibels, so any two compare."""

import math
from dataclasses import dataclass
from typing import Literal

from planforge.accuracy.energy import MAX_DB, Energy, cosine_db, decibels
from planforge.accuracy.settings import Gates

_CHANCE = 3.0  # standard deviations by which a count of misses may exceed its expected value


@dataclass(frozen=True)
class Check:
    margin: float
    """Decibels inside the limit. Negative for a failure."""
    failure: str
    """The message to show if the margin is negative."""
    kind: Literal["noise", "error", "count"] = "count"


def broken(failure: str) -> Check:
    return Check(-MAX_DB, failure)


def check_noise(what: str, gates: Gates, cosine: float, snr_db: float, slack_db: float = 0.0) -> list[Check]:
    """Checks cosine and SNR. `slack_db` loosens both, but never so far that an all-zero tensor passes."""
    checks = []
    if gates.min_cosine is not None:
        limit = _widened(float(cosine_db(gates.min_cosine)), slack_db)
        least = math.sqrt(1 - 10 ** (-limit / 10)) if slack_db and limit > 0 else gates.min_cosine
        failure = f"{what}: cosine {cosine:.5f} is below {least:.5g}"
        checks.append(Check(float(cosine_db(cosine)) - limit, failure, "noise"))
    if gates.min_snr_db is not None:
        limit = _widened(gates.min_snr_db, slack_db)
        checks.append(Check(snr_db - limit, f"{what}: SNR {snr_db:.1f} dB is below {limit:g} dB", "noise"))
    return checks


def check_energy(what: str, gates: Gates, energy: Energy) -> list[Check]:
    pooled = energy.pooled()
    checks = check_noise(what, gates, pooled.cosine().item(), pooled.snr_db().item())
    return checks + check_error(what, gates, pooled.max_error.item())


def check_error(what: str, gates: Gates, error: float) -> list[Check]:
    if gates.max_error is None:
        return []
    failure = f"{what}: largest error {error:.4g} is above {gates.max_error:g}"
    return [Check(float(decibels(gates.max_error**2, error * error)), failure, "error")]


def check_misses(failure: str, misses: float, total: int, share: float, by_chance: bool) -> Check:
    """At most `share` of the total may miss. `by_chance` adds the sampling error of so few samples."""
    allowed = share * total + 1e-9
    if by_chance:
        allowed += _CHANCE * math.sqrt(total * share * (1 - share))
    return Check(float(decibels(allowed + 1, max(misses, 0) + 1)), failure)


def _widened(limit: float, slack_db: float) -> float:
    return max(limit - slack_db, min(limit, 3.0))
