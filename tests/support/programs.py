"""Finding the programs that tests start, and a port for them on loopback."""

import os
import shutil
import socket
from pathlib import Path


def find_program(name):
    """Like `which`, but also where Debian, pyenv and `.ci/run` keep programs off the PATH."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [
        *pyenv.glob("versions/3.8.*/bin"),
        *os.get_exec_path(),
        "/usr/sbin",
        *Path("/usr/lib/postgresql").glob("*/bin"),
        Path(__file__).parents[2] / ".venv-servers/bin",
    ]
    if not name.startswith("python3.8"):
        folders = [folder for folder in folders if not Path(folder).is_relative_to(pyenv / "versions")]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
