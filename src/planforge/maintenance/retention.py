"""Which objects something still needs."""

from collections.abc import Iterator
from contextlib import suppress

from planforge.lineage.ancestry import Ancestry
from planforge.planning.planner import Planner
from planforge.planning.status import EngineStatus, engine_statuses
from planforge.project.schema import Project, Target
from planforge.project.specs import targets_of
from planforge.releases.ledger import Ledger
from planforge.steps.core.step import REFERENCE_VARIANT, with_ancestors
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest


def unplanned(planner: Planner) -> list[EngineStatus]:
    """Engines with no computable key and no last result. They may have been built under another name."""
    return [status for status in engine_statuses(planner) if not (status.steps or status.engine)]


def results(planner: Planner) -> list[Manifest]:
    """Each step's current result, and its last one, which is known even where it cannot be planned."""
    store, may_be_renamed = planner.store, bool(unplanned(planner))
    named = (
        name
        for name in store.heads.names()
        if may_be_renamed or _in_project(planner.project, *name.split("+")[1:])
    )
    last = [store.readable(store.heads.get(name)) for name in named]
    steps = with_ancestors(*(step for status in engine_statuses(planner) for step in status.steps))
    return list(filter(None, [*last, *(planner.status(step).result for step in steps)]))


def for_building(planner: Planner) -> set[str]:
    """The objects that builds need: those of each result and its ancestors, and timing caches."""
    ancestry, offered = Ancestry(planner.store), planner.store.notes("offered")
    needed = {offered.read(name, str) for name in offered.names()}
    for result in results(planner):
        line = [result]
        with suppress(DamagedRecordError):
            line = ancestry.line(result)
        needed.update(
            digest for step in line for digest in (*step.outputs.values(), step.state.get("timing_cache"))
        )
    return set(filter(None, needed))


def kept_releases(project: Project, ledger: Ledger) -> Iterator[str]:
    """The IDs of releases that are live, within `keep_releases` rollbacks, or among the latest made."""

    def count(target: str) -> int:
        return project.targets.get(target, Target()).keep_releases

    for site in ledger.sites:
        yield from site.kept(count(site.entries[-1].target))
    for name, target in {(entry.name, entry.target) for entry in ledger.published.values()}:
        yield from ledger.ids(name, target)[-count(target) - 1 :]


def _in_project(project: Project, model: str, variant: str, target: str) -> bool:
    if model not in project.models:
        return False
    targets = targets_of(project, model, None if variant in ("", REFERENCE_VARIANT) else variant)
    return target in targets if target else not variant or bool(targets)
