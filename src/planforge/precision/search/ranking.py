"""Sensitivity analysis: measuring each node's error in a low precision, and choosing which to lift."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

Names = tuple[str, ...]


@dataclass(frozen=True)
class NodeGroup:
    """Consecutive nodes that are lifted together. If there are enough trials, each node is its own group."""

    nodes: Names
    error: float
    """The share of the error budget that they use when all other nodes are lifted."""
    cost: float


def rank(
    names: Names,
    error_of: Callable[[Names], float],
    cost_of: Callable[[str], float],
    trials: int,
    costly_first: bool = False,
) -> list[NodeGroup]:
    """Sort by error per unit of compute. With fewer trials than nodes, only the worst groups are split.

    `costly_first` prefers to split groups that also hold much compute, since a cheap one can be lifted whole.
    """

    def measured(nodes: Names) -> NodeGroup:
        return NodeGroup(nodes, error_of(nodes), sum(map(cost_of, nodes)))

    count = len(names) if len(names) <= trials else max(2, trials // 3)
    edges = [len(names) * index // count for index in range(count + 1)]
    groups = [measured(names[start:end]) for start, end in pairwise(edges)]
    for _ in range((trials - count) // 2):
        if not (divisible := [group for group in groups if len(group.nodes) > 1]):
            break
        worst = max(divisible, key=lambda group: group.error * (group.cost if costly_first else 1))
        middle = len(worst.nodes) // 2
        groups.remove(worst)
        groups += [measured(worst.nodes[:middle]), measured(worst.nodes[middle:])]
    return sorted(groups, key=lambda group: -group.error / group.cost)


def fewest_to_lift(
    ranked: Sequence[NodeGroup], passes: Callable[[Sequence[NodeGroup]], bool], trials: int
) -> list[NodeGroup]:
    """The shortest prefix of `ranked` that passes, less any needless groups. The whole list must pass."""
    failing, passing = 0, len(ranked)
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(ranked[:middle]) else (middle, passing)
    chosen = list(ranked[:passing])
    if not chosen:
        return chosen
    # The prefix failed without its last group, so the slack is at most about that group's error.
    room = chosen[-1].error * 1.5
    spare = max(2, trials - math.ceil(math.log2(len(ranked))))
    for group in sorted(chosen[:-1], key=lambda group: -group.cost):
        if spare and group.error <= room:
            spare -= 1
            if passes(rest := [other for other in chosen if other is not group]):
                chosen, room = rest, room - group.error
    return chosen
