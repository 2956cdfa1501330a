"""Measuring the harm that each node does in a low precision, and choosing which to lift."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

Names = tuple[str, ...]


@dataclass(frozen=True)
class Suspect:
    """Neighbouring nodes that are lifted together: just one, where there was time to try each."""

    nodes: Names
    harm: float
    """The share of the error budget that they use up with all other nodes lifted."""
    cost: float


def rank(
    names: Names, harm_of: Callable[[Names], float], cost_of: Callable[[str], float], trials: int
) -> list[Suspect]:
    """The most harm for the least compute first. With few trials, only the worst stretches are split."""

    def measured(nodes: Names) -> Suspect:
        return Suspect(nodes, harm_of(nodes), sum(map(cost_of, nodes)))

    count = len(names) if len(names) <= trials else max(2, trials // 3)
    edges = [len(names) * index // count for index in range(count + 1)]
    suspects = [measured(names[start:end]) for start, end in pairwise(edges)]
    for _ in range((trials - count) // 2):
        if not (divisible := [suspect for suspect in suspects if len(suspect.nodes) > 1]):
            break
        worst = max(divisible, key=lambda suspect: suspect.harm)
        middle = len(worst.nodes) // 2
        suspects.remove(worst)
        suspects += [measured(worst.nodes[:middle]), measured(worst.nodes[middle:])]
    return sorted(suspects, key=lambda suspect: -suspect.harm / suspect.cost)


def fewest(
    ranked: Sequence[Suspect], passes: Callable[[Sequence[Suspect]], bool], trials: int
) -> list[Suspect]:
    """The shortest start of `ranked` that passes, less those that prove needless. All of it must pass."""
    failing, passing = 0, len(ranked)
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(ranked[:middle]) else (middle, passing)
    chosen = list(ranked[:passing])
    if not chosen:
        return chosen
    # The last one tipped the balance, so it made room for at most as much harm as its own.
    room = chosen[-1].harm * 1.5
    spare = max(2, trials - math.ceil(math.log2(len(ranked))))
    for suspect in sorted(chosen[:-1], key=lambda suspect: -suspect.cost):
        if spare and suspect.harm <= room:
            spare -= 1
            if passes(rest := [other for other in chosen if other is not suspect]):
                chosen, room = rest, room - suspect.harm
    return chosen
