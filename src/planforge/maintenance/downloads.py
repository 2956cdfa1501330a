"""What `gc` frees of the copies of URLs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from planforge.locations import DOWNLOADS
from planforge.planning.planner import Planner
from planforge.sources.urls.copies import lock_of, spare_parts


@contextmanager
def unneeded_downloads(planner: Planner) -> Iterator[list[Path]]:
    """The copies of URLs that the project no longer names, and what killed downloads left.

    A copy that is being downloaded is passed over. Within the block, no download starts on the others.
    """
    store, named = planner.store, {copy.folder.name for copy in planner.sources.downloads.copies.values()}
    found: list[Path] = []
    with ExitStack() as held:
        for folder in sorted(store.root.glob(f"{DOWNLOADS}/*/")):
            with suppress(Timeout):
                if store.is_writable:
                    held.enter_context(lock_of(store, folder).acquire(timeout=0))
                found += spare_parts(folder) if folder.name in named else [folder]
        yield found
