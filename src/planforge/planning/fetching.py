"""Filling the store from the remote with what a project's engines need, before anything is made."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from planforge.planning.planner import Planner
from planforge.project.specs import EngineSpec
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.progress import Reporter
from planforge.sources.devices import within_reach
from planforge.steps.baseline import BaselineStep
from planforge.steps.core.step import Step, with_ancestors

if TYPE_CHECKING:
    from planforge.remote.results import RemoteResults


def remote_of(planner: Planner, reporter: Reporter) -> "RemoteResults | None":
    """It is not contacted until it is used."""
    if not planner.project.remote:
        return None
    from planforge.remote.results import RemoteResults  # a project without one is spared the import

    return RemoteResults(planner.project.remote, planner.store, planner.revocations, reporter)


def fetch_devices(planner: Planner, remote: "RemoteResults", specs: Iterable[EngineSpec]) -> None:
    """Ask the remote about the devices that this machine could not probe. Call it before planning."""
    remote.warn_if_new()
    for target in dict.fromkeys(spec.target for spec in specs):
        if planner.devices.outage(target) or not within_reach(planner.project, target):
            remote.device(planner.devices, target)


def plannable_steps(planner: Planner, specs: Iterable[EngineSpec]) -> list[Step]:
    """The steps of these engines and their models' baselines, parents first, unless an input is wrong."""
    steps: list[Step] = []
    for spec in specs:
        with suppress(PlanforgeError):
            steps += planner.engine_steps(spec)
            if planner.model(spec.model).runs_on_cpu:
                steps.append(planner.step(BaselineStep, spec))
    return with_ancestors(*steps)


def fetch_results(planner: Planner, remote: "RemoteResults", specs: Sequence[EngineSpec]) -> Iterator[Step]:
    """Yields each step as its result arrives."""
    unreached = [spec for spec in specs if planner.devices.outage(spec.target)]
    unvisited = set(plannable_steps(planner, unreached))  # no run will record their latest results
    for step in plannable_steps(planner, specs):
        status = planner.status(step)
        if status.key is None or (status.result and step not in unvisited):
            continue
        parents = {
            role: result for role, need in step.needs.items() if (result := planner.status(need).result)
        }
        with planner.store.reading():
            if result := status.result or remote.result(step, parents):
                planner.store.set_head(step.slot, result)
                planner.failures.clear(step.slot)
        if result and not status.result:
            planner.reassess(step)
            yield step
