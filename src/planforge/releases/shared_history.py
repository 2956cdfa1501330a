"""Shipping as one of a team: its ledger and revocations are read first, and what was done is shared after."""

from collections.abc import Iterable

from planforge.lineage.revocations import Revocations
from planforge.planning.planner import Planner
from planforge.remote import sync
from planforge.remote.sync import RemoteError
from planforge.runtime.progress import Reporter


def catch_up(planner: Planner, reporter: Reporter, offline: bool = False) -> None:
    """Raises if the remote cannot be read, since any release may have been revoked there."""
    if not planner.project.remote:
        return
    if offline:
        reporter.log("warning", "the remote was not asked, so only this store's revocations count")
        return
    try:
        _pull(planner, reporter)
    except RemoteError as error:
        raise type(error)(
            f"The team's revocations cannot be read. {error} To go by this store's alone, add --offline."
        ) from None


def catch_up_if_possible(planner: Planner, reporter: Reporter) -> None:
    """For commands that ship nothing."""
    try:
        _pull(planner, reporter)
    except RemoteError as error:
        reporter.log("warning", f"{error} This goes by the store alone.")


def share(planner: Planner, reporter: Reporter, offline: bool = False) -> None:
    """What was done stands, so a failure only warns."""
    if not planner.project.remote:
        return
    if not offline:
        try:
            sync.push_history(planner.project, planner.store)
        except RemoteError as error:
            reporter.log("warning", str(error))
    elif waiting := sync.unshared_entries(planner.store):
        reporter.log("warning", f"not shared until you run `planforge push`: {', '.join(waiting)}")


def fetch(planner: Planner, digests: Iterable[str], offline: bool = False) -> None:
    if not offline:
        sync.fetch_objects(planner.project, planner.store, digests)


def _pull(planner: Planner, reporter: Reporter) -> None:
    try:
        sync.pull_history(planner.project, planner.store, reporter)
    finally:  # the revocations may have come before it failed
        planner.revocations = Revocations(planner.store)
        planner.reassess()
