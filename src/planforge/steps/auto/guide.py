"""From two engines' layer times, the stretches of layers that are faster left out of INT8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from planforge.runtime.messages import Layer

LEAST_GAIN = 0.02
"""Of the quantized engine's time. A smaller gain is not worth a build."""


@dataclass(frozen=True)
class ProfiledEngine:
    layers: Sequence[Layer]
    """In the order that they run."""
    times: Mapping[str, float]
    """Milliseconds by layer, from TensorRT's profiler."""
    latency: float
    """Without the profiler, which slows every layer."""

    def time_of(self, layer: Layer) -> float:
        total = sum(self.times.values())
        return self.times.get(layer.name, 0.0) * self.latency / total if total else 0.0

    def precisions(self, nodes: Mapping[str, float]) -> dict[str, str | None]:
        """Of those of `nodes` that a layer names."""
        working = (layer for layer in self.layers if layer.computes)
        return {node: layer.precision for layer in working for node in layer.nodes if node in nodes}

    def times_by(self, nodes: Mapping[str, float]) -> dict[str, float]:
        """All of its time, shared out. A reformat counts for the next node, and other layers for the last."""
        times, waiting, last = dict.fromkeys(nodes, 0.0), 0.0, list[str]()
        for layer in self.layers:
            own = [node for node in layer.nodes if node in nodes] if layer.computes else []
            waiting, last = waiting + self.time_of(layer), own or last
            if last and (layer.computes or layer is self.layers[-1]):
                for node in last:
                    times[node] += waiting / len(last)
                waiting = 0.0
        return times

    @property
    def boundary_time(self) -> float:
        """What one more change of precision is likely to cost."""
        reformats = [time for layer in self.layers if not layer.computes and (time := self.time_of(layer))]
        return (
            median(reformats) if reformats else min(filter(None, map(self.time_of, self.layers)), default=0)
        )


def slower_quantized(
    costs: Mapping[str, float], half: ProfiledEngine, quantized: ProfiledEngine
) -> list[str]:
    """The nodes to keep in FP16. `costs` lists the graph's layers in order."""
    in_half, in_quantized = half.precisions(costs), quantized.precisions(costs)
    named = {node: cost for node, cost in costs.items() if node in in_half and node in in_quantized}
    is_int8 = {node: in_quantized[node] == "int8" for node in named}
    times = {False: quantized.times_by(named), True: half.times_by(named)}
    # The time and the moves of the quickest way so far, by whether its last node moves to FP16.
    best: dict[bool, tuple[float, tuple[str, ...]]] = {False: (0.0, ())}
    boundary, previous = quantized.boundary_time, None
    for node in named:
        cost = boundary if previous and is_int8[previous] and is_int8[node] else 0.0
        best = {
            moves: min(
                (time + times[moves][node] + cost * (moves != moved), (*kept, *[node] * moves))
                for moved, (time, kept) in best.items()
            )
            for moves in ((False, True) if is_int8[node] else (False,))
        }
        previous = node
    time, kept = min(best.values())
    is_worthwhile = time < (1 - LEAST_GAIN) * min(quantized.latency, half.latency)
    return list(kept) if is_worthwhile and len(kept) < sum(is_int8.values()) else []
