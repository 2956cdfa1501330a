"""`status` and `build`."""

from dataclasses import replace
from typing import Annotated

import typer

from planforge.api.project import Project
from planforge.cli.engines import print_engines, print_engines_as_json
from planforge.cli.flags import AsJson, Models, ProjectPath, Targets, Variants, Verbose
from planforge.cli.terminal import Terminal, complain


def status(
    project: ProjectPath = None,
    model: Models = None,
    variant: Variants = None,
    target: Targets = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Ask the devices, and download what changed at URLs.")
    ] = False,
    offline: Annotated[bool, typer.Option("--offline", help="Take the copies of URLs for current.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if anything is stale, missing or failed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say which engines are stale, and why. It goes by what each device last said.

    Example: planforge status --target orin
    """
    with Terminal() as terminal:
        opened = Project(project, watcher=terminal)
        report = opened.status(model=model, variant=variant, target=target, refresh=refresh, offline=offline)
    if as_json:
        print_engines_as_json(report.engines)
    else:
        print_engines(report.engines, [each.state for each in report.engines])
    if check and not report.ok:
        complain(f"error: stale, missing or failed: {', '.join(str(e) for e in report.engines if not e.ok)}")
        raise typer.Exit(1)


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
        opened = Project(project, watcher=terminal)
        report = opened.build(model=model, variant=variant, target=target, force=force, parallel=True)
    if as_json:
        print_engines_as_json(report.engines)
    else:
        # Errors go to stderr, once, rather than under the table.
        shown = [replace(each, reasons=[]) if each.error else each for each in report.engines]
        print_engines(shown, [each.action for each in report.engines])
    failed: dict[str, list[str]] = {}
    for engine in report.engines:
        if engine.error:
            failed.setdefault(engine.error, []).append(str(engine))
    for message, engines in failed.items():
        complain(f"error: {', '.join(engines)}: {message}")
    raise typer.Exit(max(engine.exit_status for engine in report.engines))
