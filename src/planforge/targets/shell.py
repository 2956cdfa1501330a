"""The command that starts a target's Python, here or over SSH. No setting is ever read as shell syntax."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from planforge.targets import ssh
from planforge.targets.settings import Connection


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    environment: dict[str, str]
    stdin: bytes = b""


def python_command(connection: Connection, program: str) -> Command:
    """The command for `python -c program`. Send no input until it prints, since `sh` reads ahead."""
    python = interpreter(connection)
    if connection.shares_files:
        return Command([python, "-c", program], local_environment(connection))
    variables = [f"{name}={value}" for name, value in connection.env.items()]
    before = [*connection.command_prefix, "env", *variables]
    if not connection.ssh:
        return Command([*before, python, "-c", program], _inherited(connection))
    # Without `exec`, a kill comes back as status 137. With it, ssh would report 255, as for a lost link.
    script = f"{shlex.join(before)} {_quote_from_home(python)} -c {shlex.quote(program)}; exit\n"
    environment = {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach a jump host
    return Command(ssh.command(connection), environment, os.fsencode(script))


def interpreter(connection: Connection) -> str:
    return connection.python or (sys.executable if connection.shares_files else "python3")


def find_interpreter(connection: Connection) -> Path | None:
    """The file that a local target's `python` names."""
    found = shutil.which(interpreter(connection), path=connection.env.get("PATH"))
    return Path(found) if found else None


def local_environment(connection: Connection) -> dict[str, str]:
    return _inherited(connection) | connection.env


def _inherited(connection: Connection) -> dict[str, str]:
    """This process's environment, without what would hand its packages to another interpreter."""
    found, own = find_interpreter(connection), Path(sys.executable)
    is_own = found is not None and found.parent == own.parent and found.samefile(own)
    hidden = () if is_own else ("PYTHONPATH", "PYTHONHOME", "PYTHONEXECUTABLE")
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    # Importing OpenCV puts its own folder first here, which would also make the device's stamp vary.
    if libraries := re.sub(r"^([^:]*/cv2/[^:]*:)+", "", inherited.pop("LD_LIBRARY_PATH", "")):
        inherited["LD_LIBRARY_PATH"] = libraries
    return inherited


def _quote_from_home(path: str) -> str:
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
