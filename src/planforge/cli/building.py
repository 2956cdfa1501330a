"""`status` and `build`."""

from dataclasses import replace
from typing import Annotated

import typer

from planforge.cli.engines import build_entry, print_engines, status_entry
from planforge.cli.flags import AsJson, Models, ProjectPath, Targets, Variants, Verbose
from planforge.cli.terminal import Terminal, complain, print_json
from planforge.planning.build import BuildSession
from planforge.planning.planner import Planner
from planforge.planning.status import engine_statuses
from planforge.project.loader import load_project
from planforge.project.specs import EVERYTHING, Scope, engine_specs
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
    planner, scope = Planner(load_project(project)), Scope(model or (), variant or (), target or ())
    specs = engine_specs(planner.project, scope)
    planner.check_sources(specs)
    if refresh:
        planner.devices.refresh_all(spec.target for spec in specs)
    statuses = engine_statuses(planner, scope)
    if as_json:
        print_json({"engines": [status_entry(planner.store, each) for each in statuses]})
    else:
        print_engines(planner.store, statuses, [each.state for each in statuses])
    planner.sources.save()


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
        scope = Scope(model or (), variant or (), target or ())
        job = BuildSession(load_project(project), scope, terminal, force)
        if job.has_work or _only_table_is_due(job):
            from planforge.assets.execution import execute  # Dagster takes seconds to import

            execute(job)
    results, store = job.results(), job.planner.store
    if as_json:
        print_json({"engines": [build_entry(store, result) for result in results]})
    else:
        # Errors go to stderr, once, rather than under the table.
        statuses = [replace(each.status, reasons=[]) if each.failure else each.status for each in results]
        print_engines(store, statuses, [each.action for each in results])
    failed: dict[str, list[str]] = {}
    for result in results:
        if result.failure:
            failed.setdefault(result.failure.message, []).append(str(result.status.spec))
    for message, engines in failed.items():
        complain(f"error: {', '.join(engines)}: {message}")
    raise typer.Exit(max(result.exit_status for result in results))


def _only_table_is_due(job: BuildSession) -> bool:
    """Whether the table needs a run, as after a variant is removed. Not if a wrong input stops the build."""
    refused = any(status.failure for status in job.before)
    return not refused and table_is_due(job.planner, job.before if job.scope == EVERYTHING else None)
