"""Keeping the ledger and the revocations in step with the remote. Without `remote`, this does nothing."""

from collections.abc import Iterable

from planforge.project.schema import ProjectSettings
from planforge.remote.fetcher import Fetcher
from planforge.remote.files import RemoteError as RemoteError
from planforge.remote.files import RemoteFiles
from planforge.remote.layout import is_entry
from planforge.remote.sender import Sender
from planforge.store.journals import LEDGER, REVOCATIONS, Journals
from planforge.store.store import Store

HISTORY = (REVOCATIONS, LEDGER)
"""Revocations go first: they are the more urgent, and refer to nothing."""
HEALING = (
    "To replace a file on the remote, delete it there and run `planforge push` on a machine that has it."
)


def pull_history(project: ProjectSettings, store: Store) -> None:
    """Fetch the other writers' entries, and their releases' records. Read the journals anew afterwards."""
    if project.remote:
        fetcher = Fetcher(RemoteFiles(project.remote, store), store)
        for name in HISTORY:
            fetcher.journal(name)


def push_history(project: ProjectSettings, store: Store) -> None:
    """Share this store's entries, with the records and the objects of their releases."""
    if not (project.remote and store.exists):
        return
    try:
        sender = Sender(RemoteFiles(project.remote, store), store, project.path.parent)
        with store.reading():
            for name in HISTORY:
                sender.journal(name)
    except RemoteError as error:
        if waiting := unshared_entries(store):
            raise type(error)(not_shared(error, waiting)) from None
        raise
    if sender.problems:
        raise RemoteError(f"{'; '.join(sender.problems)}. Run `planforge verify`.")


def fetch_objects(project: ProjectSettings, store: Store, digests: Iterable[str]) -> None:
    """Fetch those that the store lacks and the remote has. Hold `store.reading()` until they are used."""
    if project.remote and (lacking := [digest for digest in digests if not store.holds(digest)]):
        fetcher = Fetcher(RemoteFiles(project.remote, store), store)
        fetcher.fetch_objects(lacking)
        if fetcher.problems:
            raise RemoteError(f"{'; '.join(fetcher.problems)}. {HEALING}")


def unshared_entries(store: Store) -> list[str]:
    """What the store's own journals hold that was never pushed, in words."""
    found = []
    for name, one, many in (
        (REVOCATIONS, "revocation", "revocations"),
        (LEDGER, "ledger entry", "ledger entries"),
    ):
        if count := sum(is_entry(name, line.entry) for line in Journals(store.root, name).read().unshared):
            found.append(f"{count} {one if count == 1 else many}")
    return found


def not_shared(error: RemoteError, what: Iterable[str]) -> str:
    return f"{error} Not shared: {', '.join(what)}. Nothing is lost here, and `planforge push` will share it."
