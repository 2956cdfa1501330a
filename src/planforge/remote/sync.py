"""Keeping the ledger and the revocations in step with the remote. Without `remote`, this does nothing."""

from collections.abc import Iterable

from planforge.project.schema import ProjectSettings
from planforge.remote.fetcher import HEALING, Fetcher
from planforge.remote.files import RemoteError as RemoteError
from planforge.remote.files import RemoteFiles
from planforge.remote.sender import Sender
from planforge.remote.unshared import not_shared
from planforge.remote.unshared import unshared_entries as unshared_entries
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.journals import LEDGER, REVOCATIONS
from planforge.store.store import Store

HISTORY = (REVOCATIONS, LEDGER)
"""Revocations go first: they are the more urgent, and refer to nothing."""


def pull_history(project: ProjectSettings, store: Store, reporter: Reporter = SILENT) -> None:
    """Fetch the other writers' entries, and their releases' records. Read the journals anew afterwards."""
    if project.remote:
        fetcher = Fetcher(RemoteFiles(project.remote, store, reporter), store)
        fetcher.files.warn_if_new()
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
        raise not_shared(error, unshared_entries(store)) from None
    if sender.problems:
        raise RemoteError(f"{'; '.join(sender.problems)}. Run `planforge verify`.")


def fetch_objects(project: ProjectSettings, store: Store, digests: Iterable[str]) -> None:
    """Fetch those that the store lacks and the remote has. Hold `store.reading()` until they are used."""
    if project.remote and (lacking := [digest for digest in digests if not store.holds(digest)]):
        fetcher = Fetcher(RemoteFiles(project.remote, store), store)
        fetcher.fetch_objects(lacking)
        if fetcher.problems:
            raise RemoteError(f"{'; '.join(fetcher.problems)}. {HEALING}")
