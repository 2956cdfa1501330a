"""A project as a Dagster code location."""

from pathlib import Path

import dagster as dg

from planforge.assets.catalogue import definitions_for
from planforge.planning.planner import Planner
from planforge.project.loader import load_project


def load_definitions(project: Path | str | None = None) -> dg.Definitions:
    """By default, those of the project that PLANFORGE_PROJECT names, else of ./planforge.yaml."""
    return definitions_for(Planner(load_project(project)))


@dg.definitions
def defs() -> dg.Definitions:
    return load_definitions()
