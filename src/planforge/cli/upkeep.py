"""`verify` and `gc`."""

from typing import Annotated

import typer

from planforge.cli.flags import AsJson, ProjectPath
from planforge.cli.terminal import Terminal, print_json, say, say_lines
from planforge.planning.planner import Planner
from planforge.project.loader import load_project
from planforge.reports.text import size


def verify(
    project: ProjectPath = None,
    accept_edits: Annotated[
        bool,
        typer.Option("--accept-edits", help="Record that an edited ledger is to be believed as it stands."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Hash everything in the store again, and check that the ledger was not edited.

    Example: planforge verify
    """
    from planforge.maintenance.verify import verify

    with Terminal() as terminal:
        found = verify(Planner(load_project(project)), accept_edits, terminal.reporter("verify"))
    if as_json:
        print_json(found)
    else:
        for problem in (*found.problems, *found.harmless):
            say(f"{problem.state}: {problem.path}\n  {problem.remedy}")
        count = len(found.problems)
        problems = f"{count or 'no'} problem{'s' * (count != 1)}"
        say(f"Read {found.objects} objects and {found.records} records: {problems}.")
    raise typer.Exit(int(bool(found.problems)))


def gc(
    project: ProjectPath = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free what is neither current, deployed nor kept for rollback. It waits for steps under way.

    Example: planforge gc --dry-run
    """
    from planforge.maintenance.gc import collect

    found = collect(load_project(project), dry_run)
    if as_json:
        print_json({"dry_run": dry_run, **vars(found)})
    else:
        others = {"leftovers": found.leftovers, "downloads": found.downloads}
        leftovers = "".join(f" and {len(paths)} {kind}" for kind, paths in others.items() if paths)
        verb = "Would free" if dry_run else "Freed"
        say(
            f"{verb} {size(found.bytes)} in {len(found.objects)} objects{leftovers}. "
            f"Kept {size(found.kept_bytes)} in {found.kept_objects} objects, and every record."
        )
        say_lines(found.notes)
