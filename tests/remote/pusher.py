"""`planforge push` in a process that waits for its turn, and may be killed in the middle of a write."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from planforge.maintenance.sharing import push
from planforge.project.loader import load_project
from planforge.remote.files import RemoteFiles


def start(folder, killed_at=-1):
    """Returns once the process is ready. It pushes when its input is closed."""
    command = [sys.executable, "-m", __name__, folder.file, str(killed_at)]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    process.stdout.readline()
    return process


def die_at(point):
    """In a folder, with half of the file written."""
    writes, write = itertools.count(), RemoteFiles._write

    def write_half(_, source, path):
        data = Path(source).read_bytes()
        Path(path).write_bytes(data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def counted(files, name, content):
        if next(writes) == point:
            if not (files._is_local and isinstance(content, Path)):
                os.kill(os.getpid(), signal.SIGKILL)
            LocalFileSystem.put_file = write_half
        write(files, name, content)

    RemoteFiles._write = counted


if __name__ == "__main__":
    die_at(int(sys.argv[2]))
    print("ready", flush=True)
    sys.stdin.read()
    sys.exit(bool(push(load_project(sys.argv[1])).problems))
