"""Hearing from the remote before a tick plans, to heed what other machines revoked or rolled back."""

from multiprocessing import TimeoutError as NoAnswerError
from multiprocessing.pool import ThreadPool

from planforge.project.schema import ProjectSettings
from planforge.remote.sync import RemoteError, pull_history
from planforge.store.store import Store


def ask_remote(project: ProjectSettings, timeout: float) -> list[str]:
    """Returns why that failed, if it did. A fetch that takes longer goes on behind the tick."""
    if not project.remote:
        return []
    with ThreadPool(1) as pool:
        try:
            pool.apply_async(pull_history, (project, Store(project.store))).get(timeout)
        except (RemoteError, NoAnswerError) as error:
            why = str(error) or "The remote is still being read."
            return [f"Other machines' revocations and deployments may be missing. {why}"]
    return []
