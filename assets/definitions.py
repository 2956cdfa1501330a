"""A project as a Dagster code location, or as part of one."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import dagster as dg

from planforge.assets.automation.ticks import automation_definitions, until_mended
from planforge.assets.display.mirror import Mirror
from planforge.assets.jobs import build_jobs
from planforge.assets.names import UNPREFIXED, Namespace
from planforge.assets.run import GPU, MIRROR, STORE
from planforge.assets.shipping import shipping_definitions
from planforge.assets.sources import source_assets
from planforge.assets.steps import step_assets
from planforge.assets.table import table_definitions
from planforge.planning.planner import Planner
from planforge.planning.watcher import NOBODY, Watcher
from planforge.project.loader import load_project, project_path
from planforge.resources.gpu import GpuResource
from planforge.resources.store import ProjectResource, StoreResource
from planforge.runtime.errors import InputError, PlanforgeError

# Checks per partition are a preview, which is why Dagster is pinned to one minor version.
warnings.filterwarnings("ignore", category=dg.PreviewWarning)
warnings.filterwarnings("ignore", category=dg.BetaWarning)

_MIRROR_SECONDS = 20


def load_definitions(
    project: Path | str | None = None, key_prefix: str | Sequence[str] | None = None
) -> dg.Definitions:
    """By default, those of the project that PLANFORGE_PROJECT names, else of ./planforge.yaml.

    `key_prefix` starts every asset key, and the name of every job, schedule, sensor and resource.
    """
    return definitions_for(Planner(load_project(project)), names=Namespace.of(key_prefix))


def lasting_definitions(
    project: Path | str | None = None, key_prefix: str | Sequence[str] | None = None
) -> dg.Definitions:
    """The same or, while the project file has a mistake, those that show it and wait for it to be mended."""
    names = Namespace.of(key_prefix)
    try:
        return load_definitions(project, key_prefix)
    except InputError as error:
        return until_mended(partial(load_definitions, project_path(project), key_prefix), names, str(error))


def code_location(project: Path | str | None = None) -> dg.Definitions:
    """A project by itself, where the UI's Materialize button too runs all of its steps in one process."""
    return dg.Definitions.merge(lasting_definitions(project), dg.Definitions(executor=dg.in_process_executor))


@dg.definitions
def defs() -> dg.Definitions:
    return code_location()


def definitions_for(
    planner: Planner, terminal: Watcher | None = None, names: Namespace = UNPREFIXED
) -> dg.Definitions:
    """A `terminal` marks definitions for a command's own runs, whose devices are probed already."""
    project = planner.project
    building = list(source_assets(project, names))
    building += [asset for name in project.models for asset in step_assets(planner.model(name), names)]
    # Configured at launch, it is one object for the whole run rather than one for each resource that uses it.
    shared = ProjectResource.configure_at_launch(path=str(project.path), tag=names.tag)
    resources = {
        "project": shared,
        GPU: GpuResource(project=shared, just_asked=terminal is not None),
        STORE: StoreResource(project=shared, terminal=terminal or NOBODY),
        # A command does that once, after all of its runs.
        MIRROR: dg.ResourceDefinition.none_resource() if terminal else _mirror(project.path, names),
    }
    whole = dg.Definitions.merge(
        dg.Definitions(
            assets=building,
            jobs=build_jobs(project, names, building),
            resources={names.name(key): resource for key, resource in resources.items()},
        ),
        table_definitions(planner, names),
        shipping_definitions(planner, names),
    )
    return dg.Definitions.merge(whole, automation_definitions(planner, names, whole))


def _mirror(path: Path, names: Namespace) -> dg.ResourceDefinition:
    @dg.resource(description="When a run ends, brings the checks of all targets up to date.")
    def mirror(context: dg.InitResourceContext) -> Iterator[None]:
        try:
            yield None
        finally:
            with suppress(PlanforgeError):  # the sensor `follow_up` shows a mistake in the project file
                if context.instance and context.run:
                    planner, ended = Planner(load_project(path)), context.run.run_id
                    Mirror(planner, names, context.instance, ended, _MIRROR_SECONDS).everything()

    return mirror
