"""`push` and `pull`."""

from typing import TYPE_CHECKING

import typer

from planforge.cli.flags import AsJson, ProjectPath
from planforge.cli.terminal import Terminal, complain, print_json, say, say_lines
from planforge.project.loader import load_project
from planforge.reports.text import size

if TYPE_CHECKING:
    from planforge.maintenance.sharing import Transferred


def push(project: ProjectPath = None, as_json: AsJson = False) -> None:
    """Share the store's results, lineage, ledger and revocations through the project's remote.

    Example: planforge push
    """
    from planforge.maintenance.sharing import push

    with Terminal() as terminal:
        done = push(load_project(project), terminal.reporter("remote"))
    _report(done, "Pushed", "to", as_json)


def pull(project: ProjectPath = None, as_json: AsJson = False) -> None:
    """Fetch the team's lineage, ledger and revocations, and the engines that the project needs.

    Example: planforge pull
    """
    from planforge.maintenance.sharing import pull

    with Terminal() as terminal:
        done = pull(load_project(project), terminal.reporter("remote"))
    _report(done, "Pulled", "from", as_json)


def _report(done: "Transferred", verb: str, way: str, as_json: bool) -> None:
    if as_json:
        print_json(done)
    else:
        counts = [
            f"{count} {one if count == 1 else many}"
            for count, one, many in (
                (done.objects, f"object ({size(done.bytes)})", f"objects ({size(done.bytes)})"),
                (done.records, "record", "records"),
                (done.entries, "journal entry", "journal entries"),
            )
            if count
        ]
        say(f"{verb} {', '.join(counts) or 'nothing new'} {way} {done.remote}.")
        say_lines(done.notes)
    for problem in done.problems:
        complain(f"error: {problem}")
    raise typer.Exit(int(bool(done.problems)))
