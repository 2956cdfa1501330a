"""A project as a Dagster code location."""

import warnings
from pathlib import Path

import dagster as dg

from planforge.assets.automation import automation_definitions
from planforge.assets.jobs import build_jobs
from planforge.assets.shipping import shipping_definitions
from planforge.assets.sources import source_assets
from planforge.assets.steps import step_assets
from planforge.assets.table import table_definitions
from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.project.loader import load_project
from planforge.resources.gpu import GpuResource
from planforge.resources.store import ProjectResource, StoreResource

# Checks per partition are a preview, which is why Dagster is pinned to one minor version.
warnings.filterwarnings("ignore", category=dg.PreviewWarning)
warnings.filterwarnings("ignore", category=dg.BetaWarning)


def load_definitions(project: Path | str | None = None) -> dg.Definitions:
    """By default, those of the project that PLANFORGE_PROJECT names, else of ./planforge.yaml."""
    return definitions_for(Planner(load_project(project)))


@dg.definitions
def defs() -> dg.Definitions:
    return load_definitions()


def definitions_for(planner: Planner, terminal: Watcher | None = None) -> dg.Definitions:
    """A `terminal` marks definitions for a command's own runs, whose devices are probed already."""
    project = planner.project
    models = [planner.model(name) for name in project.models]
    building = [*source_assets(project), *(asset for model in models for asset in step_assets(model))]
    # Configured at launch, it is one object for the whole run rather than one for each resource that uses it.
    shared = ProjectResource.configure_at_launch(path=str(project.path))
    core = dg.Definitions(
        assets=building,
        jobs=build_jobs(project, building),
        resources={
            "project": shared,
            "gpu": GpuResource(project=shared, just_asked=terminal is not None),
            "store": StoreResource(project=shared, terminal=terminal or NOBODY),
        },
        # Steps are short or run in a worker. A process for each would cost seconds of imports.
        executor=dg.in_process_executor,
    )
    whole = dg.Definitions.merge(core, table_definitions(planner), shipping_definitions(planner))
    return dg.Definitions.merge(whole, automation_definitions(planner, list(whole.jobs or ())))
