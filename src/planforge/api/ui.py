"""Telling Dagster's UI what a command did outside any run."""

import os

from planforge.planning.planner import Planner
from planforge.planning.watcher import Watcher
from planforge.project.schema import ProjectSettings

_SECONDS = 5


def show_in_dagster(project: ProjectSettings, watcher: Watcher, engines: bool = False) -> None:
    """Releases, deployments and audits, and the `engines` too. The store has all, so a failure warns."""
    try:
        from planforge.assets.display.mirror import Mirror
        from planforge.assets.names import UNPREFIXED
        from planforge.resources.instance import open_instance

        planner = Planner(project)
        with open_instance(planner.store) as instance:
            mirror = Mirror(planner, UNPREFIXED, instance, seconds=_SECONDS)
            mirror.shipping()
            if engines:
                mirror.engine_checks()
    except Exception as error:
        watcher.reporter("ui").log(
            "warning", f"this will not show in `planforge ui` until its next tick: {error}"
        )


def has_ui(project: ProjectSettings) -> bool:
    """Whether Dagster has anything on record. An audit needs no database, and so makes none."""
    return bool(os.environ.get("DAGSTER_HOME")) or (project.store / "dagster").is_dir()
