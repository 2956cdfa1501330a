"""How far inside the budget the search aims, since the engine is judged on other samples and a real GPU."""

import math

from planforge.accuracy.settings import AccuracySettings

HEADROOM_DB = 1.0

_USUAL_DB = 3.0
_SAMPLE_SPREAD_DB = 8.0
"""Quantization noise measured on n samples may be off by this much, divided by the square root of n."""
_TASK_CHANCE = 0.05
"""On a few hundred validation samples, chance may add this much times its square root to a task's drop."""
_TASK_HEADROOM_DB = (2.0, 5.0)


def noise_headroom(samples: int) -> float:
    return max(HEADROOM_DB, _SAMPLE_SPREAD_DB / math.sqrt(samples))


def task_headroom(budget: float) -> float:
    """Decibels to leave for the estimate's error and for chance, which takes more of a small budget."""
    aim = (math.sqrt(budget + _TASK_CHANCE**2 / 4) - _TASK_CHANCE / 2) ** 2
    least, most = _TASK_HEADROOM_DB
    return max(least, 10 * math.log10(budget / aim)) if aim > budget / 10 ** (most / 10) else most


def wider_headroom(accuracy: AccuracySettings, margin: float) -> int:
    """The `headroom_db` to suggest for an engine that failed validation by a (negative) `margin`."""
    budget = accuracy.max_task_drop
    usual = _USUAL_DB if budget is None else max(_USUAL_DB, task_headroom(budget))
    return math.ceil((accuracy.headroom_db or usual) - margin + 1)
