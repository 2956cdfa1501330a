"""Reaching a target's hosts, many at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.releases.catalogue import Place
from planforge.sources.devices import require_within_reach
from planforge.targets.worker import Worker

Result = TypeVar("Result")

HOSTS_AT_ONCE = 16


def worker_at(planner: Planner, target: str, place: Place, watcher: Watcher = NOBODY) -> Worker:
    if place.host is None:
        require_within_reach(planner.project, [target])
    return planner.devices.worker(target, watcher.reporter(place.host or target)).on(place.host)


def on_each_host(
    planner: Planner,
    target: str,
    places: Sequence[Place],
    watcher: Watcher,
    act: Callable[[Place, Worker], Result],
) -> list[Result]:
    workers = [worker_at(planner, target, place, watcher) for place in places]
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
        try:
            return list(pool.map(act, places, workers))
        except BaseException:  # Ctrl-C reaches only this thread
            for worker in workers:
                worker.cancel()
            raise
