"""The Dagster instance that the CLI and the UI share."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from sqlalchemy.exc import SQLAlchemyError

from planforge.resources.internals import instance_with
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import expanded, write_atomically
from planforge.store.store import Store

_SETTINGS = b"""\
# Written once by planforge; yours to edit.
nux:
  enabled: false
telemetry:
  enabled: false
concurrency:
  runs:
    tag_concurrency_limits:
      - key: dagster/partition
        value: {applyLimitPerUniqueValue: true}
        limit: 1
run_monitoring:
  enabled: true
  start_timeout_seconds: 600
"""
# Capturing a step's output takes over the file descriptors of the whole process, the terminal's too.
_NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}


@contextmanager
def dagster_home(store: Store) -> Iterator[Path]:
    """Dagster reads its path as a glob and as a URL. Where that would go wrong, this is a link to it."""
    store.create()
    given = os.environ.get("DAGSTER_HOME")
    home = expanded(given).absolute() if given else store.root / "dagster"
    if not given and not (home / "dagster.yaml").exists():
        write_atomically(home / "dagster.yaml", _SETTINGS)
    home.mkdir(parents=True, exist_ok=True)
    if not set(str(home)) & set("[*?%#"):
        yield home
        return
    with tempfile.TemporaryDirectory(prefix="planforge-") as folder:
        Path(folder, "dagster").symlink_to(home)
        yield Path(folder, "dagster")


@contextmanager
def open_instance(store: Store) -> Iterator[dg.DagsterInstance]:
    """For runs in this process."""
    with dagster_home(store) as home, _explaining_database_errors(home.resolve()):
        with store.lock("dagster"):  # two builds must not both create its tables
            instance = instance_with(home, _NO_CAPTURE)
        with instance:
            yield instance


@contextmanager
def _explaining_database_errors(home: Path) -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error) as error:
        raise PlanforgeError(
            f"Dagster cannot use its database: {getattr(error, 'orig', error)}. Nothing that was built is "
            "lost. If the disk is full, free some space (`planforge gc` may help). If a file is damaged, "
            f"delete {home / 'history'}, which holds only the UI's record of runs."
        ) from None
