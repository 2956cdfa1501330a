"""`status` and `build`."""

from typing import Annotated

import typer

from planforge.cli.engines import build_entry, print_devices, print_engines, status_entry
from planforge.cli.flags import AsJson, Models, ProjectPath, Targets, Variants, Verbose, scope_of
from planforge.cli.terminal import Terminal, complain, print_json
from planforge.planning.build import BuildSession
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.project.loader import load_project
from planforge.project.specs import EVERYTHING, engine_specs
from planforge.reports.stored import table_is_due


def status(
    project: ProjectPath = None,
    model: Models = None,
    variant: Variants = None,
    target: Targets = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Ask the devices, and wait for them.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say which engines are stale, and why. It goes by what each device last said.

    Example: planforge status --target orin
    """
    planner, scope = Planner(load_project(project)), scope_of(model, variant, target)
    specs = engine_specs(planner.project, scope)
    planner.check_sources(specs)
    if refresh:
        planner.devices.refresh_all(spec.target for spec in specs)
    statuses = engine_statuses(planner, scope)
    entries = [status_entry(planner.store, each) for each in statuses]
    planner.sources.save()
    if as_json:
        print_json({"engines": entries})
    else:
        print_engines(entries)
        print_devices(statuses)


def build(
    project: ProjectPath = None,
    model: Models = None,
    variant: Variants = None,
    target: Targets = None,
    force: Annotated[bool, typer.Option("--force", help="Build what is fresh too.")] = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Build, check and time what is stale, as Dagster runs that the UI shows.

    Example: planforge build --model detector --target orin
    """
    with Terminal(verbose) as terminal:
        job = BuildSession(load_project(project), scope_of(model, variant, target), terminal, force)
        if job.has_work or _only_table_is_due(job):
            from planforge.assets.execution import execute  # Dagster takes seconds to import

            execute(job)
    results = job.results()
    entries = [build_entry(job.planner.store, result) for result in results]
    if as_json:
        print_json({"engines": entries})
    else:
        # Errors go to stderr, once, rather than under the table.
        print_engines(
            [entry | {"reasons": []} if entry["action"] == "failed" else entry for entry in entries]
        )
        print_devices([result.status for result in results])
    failed: dict[str, list[str]] = {}
    for result in results:
        if result.failure:
            failed.setdefault(result.failure.message, []).append(str(result.status.spec))
    for message, engines in failed.items():
        complain(f"error: {', '.join(engines)}: {message}")
    raise typer.Exit(max(result.exit_status for result in results))


def _only_table_is_due(job: BuildSession) -> bool:
    """As after a variant is removed. A refused input is no reason: it leaves the store as it was."""
    refused = any(status.failure for status in job.before)
    return not refused and table_is_due(job.planner, job.before if job.scope == EVERYTHING else None)
