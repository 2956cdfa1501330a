"""Saying what a push that failed has left behind. The remote is not asked, since it may be down."""

from collections.abc import Sequence

from planforge.remote.credentials import shown
from planforge.remote.files import RemoteError
from planforge.remote.layout import is_entry
from planforge.remote.notes import RemoteNotes
from planforge.steps.engine import EngineStep
from planforge.store.journals import LEDGER, REVOCATIONS, Journals
from planforge.store.store import Store

_ENGINES_NAMED = 10


def not_shared(error: RemoteError, what: Sequence[str]) -> RemoteError:
    if not what:
        return error
    return type(error)(
        f"{error} Not shared: {', '.join(what)}. Nothing is lost here, and `planforge push` will share it."
    )


def unshared_entries(store: Store) -> list[str]:
    found = []
    for name, one, many in (
        (REVOCATIONS, "revocation", "revocations"),
        (LEDGER, "ledger entry", "ledger entries"),
    ):
        if count := sum(is_entry(name, line.entry) for line in Journals(store.root, name).read().unshared):
            found.append(f"{count} {one if count == 1 else many}")
    return found


def unshared_results(store: Store, url: str, record_ids: set[str]) -> list[str]:
    """Those of these steps that neither went to the remote nor came from it."""
    steps = list(filter(None, map(store.readable, record_ids - RemoteNotes(store, shown(url)).shared.read())))
    if not steps:
        return []
    engines = sorted({str(step.slot) for step in steps if step.slot.kind == EngineStep.kind})
    named = ", ".join(engines[:_ENGINES_NAMED]) + ", ..." * (len(engines) > _ENGINES_NAMED)
    results = f"the results of {len(steps)} {'step' if len(steps) == 1 else 'steps'}"
    return [f"{results} (among them {named})" if engines else results]
