"""Why a step is stale: all that differs between what it would read now and what it read last."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from planforge import __version__
from planforge.lineage.ancestry import title_of
from planforge.planning.planner import Planner
from planforge.planning.sample_changes import changed_samples
from planforge.steps.auto.chosen import ChosenEngineStep, ChosenStep
from planforge.steps.auto.tune import TuneFacts, races_won
from planforge.steps.core.keys import canonical
from planforge.steps.core.records import revisions_of
from planforge.steps.core.revisions import REVISIONS
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineFacts, EngineStep
from planforge.store.blobs import DamagedRecordError
from planforge.store.manifest import Manifest

_MOST_SETTINGS = 4
_UNSPOKEN = {"options", "budget", "search"}  # parts of a step's config that the project file has no word for


def reasons_for(planner: Planner, step: Step) -> list[str]:
    last = planner.store.head(step.slot)
    if last is None:
        return ["never built" if isinstance(step, EngineStep) else f"{step.kind} has not been made yet"]
    found = [*planner.revocations.spoil(last), *differences(planner, step, last)]
    return list(dict.fromkeys(found)) or ["its record is missing or damaged"]


def differences(planner: Planner, step: Step, old: Manifest) -> Iterator[str]:
    if isinstance(step, ChosenEngineStep):
        yield from _changed_choice(planner, step, old)
    elif not isinstance(step, ChosenStep):  # the engine that was chosen with it tells
        yield from _changed_inputs(planner, step, old)


def _changed_choice(planner: Planner, step: ChosenEngineStep, old: Manifest) -> list[str]:
    won = sorted(races_won(planner.store, old), key=lambda race: race.slot == step.race.slot)
    if not won:
        return [f"precision changed from {EngineFacts.of(old).precision} to auto"]
    if found := [*planner.revocations.spoil(won[-1]), *_changed_inputs(planner, step.race, won[-1])]:
        return found
    if current := planner.status(step.race).result:
        return [f"a later race {TuneFacts.of(current).outcome}"] * (current != won[-1])
    return ["its candidates changed"] * (won[-1].settings["candidates"] != step.race.settings["candidates"])


def _changed_inputs(planner: Planner, step: Step, old: Manifest) -> Iterator[str]:
    kind = step.kind.replace("_", " ")
    if old.recipe != step.recipe:
        yield f"an upgrade of planforge changed how the {kind} is made"
    revised = [name for name in step.config.revisions if name not in revisions_of(old)]
    if old.libraries.get("planforge") != __version__:  # or else the user's own change brought them in
        yield from (f"an upgrade of planforge changed the {kind}: {REVISIONS[name]}" for name in revised)
    if fault := step.fault_in(old):
        yield f"an upgrade of planforge changed the {kind}: {fault}"
    yield from _changed_files(old.files, step.digests)
    yield from _changed_settings(old.settings, step.settings)
    with suppress(DamagedRecordError):
        for role, selection in step.datasets.items():
            yield from changed_samples(
                planner.store.records.get(old.datasets[role]) if role in old.datasets else None, selection
            )
        for role, need in step.needs.items():
            yield from _changed_parent(
                planner, need, planner.store.manifest(old.parents[role]) if role in old.parents else None
            )
    yield from (f"no longer reads {role} data" for role in old.datasets.keys() - step.datasets.keys())
    yield from (f"no longer reads {role}" for role in old.needed - step.needs.keys())
    status = planner.status(step)
    if status.key == old.key and not all(map(planner.store.holds, old.outputs.values())):
        yield f"the stored {(step.output or kind).replace('_', ' ')} is missing or damaged"


def _changed_parent(planner: Planner, need: Step, old: Manifest | None) -> list[str]:
    kind = need.kind.replace("_", " ")
    if old is None:
        return [f"now reads the {kind}"]
    current = planner.status(need).result
    if current and current.outputs == old.outputs:
        return []
    # Its result may have been reused under a later key, which is then the nearer one to compare with.
    head = planner.store.head(need.slot)
    since = head if head and head.outputs == old.outputs else old
    return list(differences(planner, need, since)) or [
        f"the {kind} {'was' if current else 'must be'} made again"
    ]


def _changed_files(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for role in sorted(old.keys() | new.keys()):
        if old.get(role) != new.get(role):
            what = "was added" if role not in old else "changed" if role in new else "was removed"
            yield f"{title_of(role)} {what}"


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    before, after = (canonical(each) | {"revisions": None, "candidates": None} for each in (old, new))
    changes = list(_changes(before, after, ()))
    yield from changes[:_MOST_SETTINGS]
    if len(changes) > _MOST_SETTINGS:
        yield "other settings changed too"


def _changes(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in dict.fromkeys([*new, *old]):
            yield from _changes(old.get(name), new.get(name), path if name in _UNSPOKEN else (*path, name))
    elif _is_sections(old) and _is_sections(new) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            label = after.get("name") if isinstance(after.get("name"), str) else str(index)
            yield from _changes(before, after, (*path, label))
    elif any(isinstance(value, dict) or _is_sections(value) for value in (old, new)):
        yield f"{'.'.join(path) or 'accuracy.fallback'} changed"
    else:
        yield f"{'.'.join(path)} changed from {_shown(old)} to {_shown(new)}"


def _is_sections(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
