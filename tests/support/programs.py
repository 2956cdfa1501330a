"""Finding the programs that tests start, and a port for them on loopback."""

import os
import random
import shutil
import socket
from contextlib import suppress
from pathlib import Path

# Below the ports of outgoing connections, one of which could take a server's before that has bound it.
_PORTS = iter(random.SystemRandom().sample(range(10_000, 22_000), 12_000))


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
    """One that this process has not given out before."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
