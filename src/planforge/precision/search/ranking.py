"""Sensitivity analysis: measuring each node's error in a low precision, and choosing which to lift."""

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

Names = tuple[str, ...]

_LONGEST_STRETCH = 12
_MOST_NEEDED = 2
"""After so many lifts proved to be needed, no more are questioned."""


@dataclass(frozen=True)
class NodeGroup:
    """Consecutive nodes that are lifted together. If there are enough trials, each node is its own group."""

    nodes: Names
    error: float
    """The share of the error budget that they use when all other nodes are lifted."""
    cost: float


AddedCost = Callable[[Set[str], NodeGroup], float]
"""What it costs to lift a group, given the nodes that are lifted already."""


def rank(
    units: Sequence[Names],
    errors_of: Callable[[list[Names]], Iterable[float]],
    cost_of: Callable[[str], float],
    trials: int,
    costly_first: bool = False,
) -> list[NodeGroup]:
    """Sort by error per unit of compute. With fewer trials than units, only the worst groups are split.

    `costly_first` prefers to split groups that also hold much compute, since a cheap one can be lifted whole.
    """

    def measure(edges: Iterable[int]) -> dict[NodeGroup, range]:
        spans = [range(start, end) for start, end in pairwise(edges)]
        parts = [tuple(name for at in span for name in units[at]) for span in spans]
        found = zip(parts, errors_of(parts), spans, strict=True)
        return {NodeGroup(nodes, error, sum(map(cost_of, nodes))): span for nodes, error, span in found}

    count = len(units) if len(units) <= trials else max(2, trials // 3)
    groups = measure(len(units) * index // count for index in range(count + 1))
    for _ in range((trials - count) // 2):
        if not (divisible := [group for group, span in groups.items() if len(span) > 1]):
            break
        span = groups.pop(max(divisible, key=lambda group: group.error * (group.cost if costly_first else 1)))
        groups |= measure([span.start, span.start + len(span) // 2, span.stop])
    return sorted(groups, key=lambda group: -group.error / group.cost)


def in_stretches(groups: Sequence[NodeGroup], added_cost: AddedCost) -> list[NodeGroup]:
    """Rank groups, given in the graph's order, as stretches of neighbours that are lifted together.

    Each is the stretch that removes the most error for its cost, after those before it. One that costs
    nothing, because it closes a gap between two others, goes with the one before it.
    """
    left = list(groups)
    ranked: list[NodeGroup] = []
    while left:
        options = _stretches(left, set(nodes_of(ranked)), added_cost)
        best = max(
            options, key=lambda each: (each.error / each.cost if each.cost > 0 else math.inf, -each.cost)
        )
        del left[options[best]]
        ranked.append(_joined([ranked.pop(), best]) if ranked and best.cost <= 0 else best)
    return ranked


def fewest_to_lift(
    ranked: Sequence[NodeGroup],
    passes: Callable[[Sequence[NodeGroup]], bool],
    trials: int,
    added_cost: AddedCost = lambda _, group: group.cost,
    parts: Sequence[NodeGroup] = (),
) -> list[NodeGroup]:
    """The shortest prefix of `ranked` that passes, less any needless groups. The whole list must pass.

    If its groups are stretches of `parts`, a cheaper stretch may take the place of the last.
    """
    failing, passing = 0, len(ranked)
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(ranked[:middle]) else (middle, passing)
    chosen = list(ranked[:passing])
    if not chosen:
        return chosen
    lifted = set(nodes_of(chosen[:-1]))
    options = _stretches([each for each in parts if each.nodes[0] not in lifted], lifted, added_cost)
    if cheaper := [each for each in options if each.cost <= chosen[-1].cost / 2]:
        instead = [*chosen[:-1], max(cheaper, key=lambda each: each.error)]
        chosen = instead if passes(instead) else chosen
    # Errors overlap, so a later group may have made an earlier one needless. The dearest are tried first.
    spare, needed = max(2, trials - math.ceil(math.log2(len(ranked)))), 0
    for group in sorted(chosen[:-1], key=lambda group: group.error / max(group.cost, 1e-9))[:spare]:
        rest = [other for other in chosen if other is not group]
        if needed < _MOST_NEEDED and added_cost(set(nodes_of(rest)), group) > 0:
            chosen, needed = (rest, needed) if passes(rest) else (chosen, needed + 1)
    return chosen


def nodes_of(groups: Iterable[NodeGroup]) -> Names:
    return tuple(name for group in groups for name in group.nodes)


def _stretches(
    groups: Sequence[NodeGroup], lifted: Set[str], added_cost: AddedCost
) -> dict[NodeGroup, slice]:
    """Each run of groups, at what it would cost to lift next."""
    ends = combinations(range(len(groups) + 1), 2)
    spans = (slice(start, end) for start, end in ends if end - start <= _LONGEST_STRETCH)
    return {replace(whole := _joined(groups[span]), cost=added_cost(lifted, whole)): span for span in spans}


def _joined(groups: Sequence[NodeGroup]) -> NodeGroup:
    return NodeGroup(nodes_of(groups), sum(each.error for each in groups), sum(each.cost for each in groups))
