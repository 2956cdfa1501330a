"""Dagster's SQLite storage, without the work that it repeats. What it writes stays the same."""

import functools
from importlib import import_module

STORAGES = (
    "event_log.sqlite.sqlite_event_log",
    "runs.sqlite.sqlite_run_storage",
    "schedules.sqlite.sqlite_schedule_storage",
)


@functools.cache
def remember_set_up():
    _remember_migrations()
    for name in STORAGES:
        _remember_engines(import_module(f"dagster._core.storage.{name}"))


def _remember_migrations():
    """Dagster imports its 150 migration scripts twice for every database, and each run has a database."""
    from alembic.script import ScriptDirectory

    read, known = ScriptDirectory.from_config, {}

    def from_config(config):
        place = config.config_file_name, config.get_main_option("script_location")
        return known.get(place) or known.setdefault(place, read(config))

    ScriptDirectory.from_config = staticmethod(from_config)


def _remember_engines(storage):
    """Dagster makes an engine for each query, so its SQL is compiled each time. These pool no connections."""
    create, known = storage.create_engine, {}

    def create_engine(url, **options):
        key = url, repr(options)
        return known.get(key) or known.setdefault(key, create(url, **options))

    storage.create_engine = create_engine
