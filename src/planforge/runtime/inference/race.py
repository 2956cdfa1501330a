"""Timing several engines in turns, so that the GPU's clocks and heat treat all alike."""

from __future__ import annotations

from collections import deque
from contextlib import ExitStack, closing
from statistics import median

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.inference.benchmark import layer_times, prepare_queries, run_for
from planforge.runtime.inference.engine import open_executor
from planforge.runtime.inference.executor import Executor
from planforge.runtime.messages import Race, RaceTime
from planforge.runtime.samples import read_samples
from planforge.runtime.tensorrt.toolkit import Toolkit

ROUNDS = 7
SPARE_MEMORY = 256 << 20  # on a Jetson, the rest of the system lives in the same memory


class _Racer:
    """An engine that is loaded, and has captured its CUDA graphs."""

    def __init__(self, executor: Executor, request: Race) -> None:
        self._executor = executor
        executor.loaded.specialize_eagerly()
        samples = read_samples(request.samples) if request.samples else ()
        self._queries, _ = prepare_queries(executor, request.shapes, samples)

    def turn(self, seconds: float) -> float:
        stages, _ = run_for(self._executor, self._queries, seconds)
        return float(median(stages[:, 1]))

    def layers(self) -> dict[str, float]:
        return layer_times(self._executor, self._queries[0])


def race(request: Race, toolkit: Toolkit) -> tuple[RaceTime, ...]:
    """Engines that do not fit in memory together run in heats, each with the fastest so far as its pacer."""
    toolkit.require_gpu("time an engine")
    waiting = deque(range(len(request.plans)))
    found: dict[int, RaceTime] = {}
    while waiting:
        toolkit.job.reporter.progress("Racing", len(found), len(request.plans))
        pacer = min(found, key=lambda index: found[index].milliseconds, default=None)
        try:
            heat = _heat(request, toolkit, waiting, pacer)
        except _NoRoomError:
            toolkit.job.reporter.log("warning", "Two engines do not fit in memory, so one is timed alone.")
            heat, pacer = _heat(request, toolkit, waiting, None), None
        drift = 1.0 if pacer is None else found[pacer].milliseconds / heat.pop(pacer).milliseconds
        found.update(
            {index: RaceTime(drift * each.milliseconds, each.layers) for index, each in heat.items()}
        )
    toolkit.job.reporter.progress("Racing", len(found), len(found))
    return tuple(found[index] for index in sorted(found))


class _NoRoomError(Exception):
    """No engine could be loaded beside the pacer."""


def _heat(request: Race, toolkit: Toolkit, waiting: deque[int], pacer: int | None) -> dict[int, RaceTime]:
    """Time the pacer and as many engines as fit, which leave `waiting`."""
    gpu, racers, largest = toolkit.require_gpu("time an engine"), {}, 0

    def free_memory() -> int:
        with gpu:
            return gpu.free_memory()

    def load(index: int) -> None:
        with ExitStack() as loading:
            executor = loading.enter_context(closing(open_executor(request.plans[index], toolkit.job.device)))
            racers[index] = _Racer(executor, request)
            loaded.push(loading.pop_all())

    with ExitStack() as loaded:
        if pacer is not None:
            load(pacer)
        while waiting:
            before = free_memory()
            if len(racers) > 1 and before < 2 * largest + SPARE_MEMORY:
                break
            try:
                load(waiting[0])
            except (PlanforgeError, MemoryError) as error:
                if not racers:
                    raise
                if list(racers) == [pacer]:
                    raise _NoRoomError from error
                break
            waiting.popleft()
            largest = max(largest, before - free_memory())
        medians = _rounds(racers, request.seconds)
        return {index: RaceTime(medians[index], racer.layers()) for index, racer in racers.items()}


def _rounds(racers: dict[int, _Racer], seconds: float) -> dict[int, float]:
    """Each round starts with another engine. The first only warms up."""
    order = deque(racers)
    turns: dict[int, list[float]] = {index: [] for index in racers}
    for _ in range(1 + ROUNDS):
        for index in order:
            turns[index].append(racers[index].turn(seconds / ROUNDS))
        order.rotate()
    return {index: median(times[1:]) for index, times in turns.items()}
