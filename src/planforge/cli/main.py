"""The `planforge` program: its commands, and how errors end it."""

import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from planforge import __version__
from planforge.cli import auditing, building, converting, reporting, setup, sharing, shipping, upkeep
from planforge.cli.terminal import complain, say
from planforge.planning.watcher import heed_interrupts
from planforge.runtime.errors import PlanforgeError

_COMMANDS: list[Callable[..., None]] = [
    setup.init,
    setup.doctor,
    building.status,
    building.build,
    setup.ui,
    shipping.release,
    shipping.history,
    shipping.diff,
    shipping.deploy,
    shipping.rollback,
    shipping.export,
    auditing.audit,
    auditing.lineage,
    auditing.revoke,
    sharing.push,
    sharing.pull,
    upkeep.verify,
    upkeep.gc,
    shipping.keygen,
    reporting.report,
    reporting.bench,
    converting.convert,
    converting.calibrate,
    setup.schema,
]

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in _COMMANDS:
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"planforge {__version__}")
        raise typer.Exit


@app.callback()
def planforge(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """ONNX models in, current and traceable TensorRT engines out, for every target device."""


def main() -> None:
    heed_interrupts()
    gc.freeze()  # what is imported stays, so the collection at exit need not walk it
    try:
        app(prog_name="planforge")
    except PlanforgeError as error:
        complain(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        complain(f"error: {error}. Check that the path exists, may be written to and has space.")
        sys.exit(1)
