"""Bringing the copies of URLs up to date before a tick plans."""

from typing import NamedTuple

from planforge.project.schema import ProjectSettings
from planforge.sources.urls.copies import is_busy
from planforge.sources.urls.downloads import Downloads
from planforge.sources.urls.uses import model_uses, project_uses
from planforge.store.store import Store


class UrlReport(NamedTuple):
    under_way: list[str]
    doubts: list[str]


def ask_urls(project: ProjectSettings, timeout: float) -> UrlReport:
    """A download that takes longer than `timeout` goes on behind the tick, and later ticks leave it be."""
    store = Store(project.store)
    downloads = Downloads(store, project_uses(project))
    busy = {path: str(copy.url) for path, copy in downloads.copies.items() if is_busy(store, copy.folder)}
    uses = [use for use in model_uses(project, project.models) if use[0] not in busy]
    late = downloads.refresh(uses, timeout=timeout)
    doubts = [note for note in downloads.notes(uses) if not note.startswith(tuple(late))]
    return UrlReport([f"{url} is still being read" for url in (*busy.values(), *late)], doubts)
