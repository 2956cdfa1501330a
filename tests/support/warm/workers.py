"""Local workers that are forked from a process which has already imported NumPy and TensorRT-RTX.

Those imports are three quarters of a small build. A forked worker is still a real process, which runs the
same program over the same pipes. `tests/targets` and every command in a process of its own start theirs cold.
"""

import json
import os
import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from planforge.targets import pipes
from planforge.targets.settings import Connection
from planforge.targets.shell import local_environment

SERVER = Path(__file__).with_name("server.py")
READ_AT_START = ("PYTHON", "LD_", "CUDA_")


@dataclass(frozen=True)
class WarmWorkers:
    """A connection to the server. `multiprocessing` can hand it to another process."""

    requests: socket.socket
    environment: dict[str, str]

    def in_use(self, prelude=""):
        """Within the block, workers are forked, and run the statements of `prelude` first.

        One whose interpreter or start-up variables differ from the server's is started as usual.
        """

        def start(arguments, env, **options):
            if arguments[:2] == [sys.executable, "-c"] and _start_up(env) == _start_up(self.environment):
                return Forked(self.requests, f"{prelude}\n{arguments[2]}", env, options["stderr"])
            return subprocess.Popen(arguments, env=env, **options)

        return mock.patch.object(pipes, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start}))


@contextmanager
def serving():
    environment = local_environment(Connection())
    requests, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with its_end:
        server = subprocess.Popen(
            [sys.executable, "-P", SERVER], stdin=its_end, env=environment, start_new_session=True
        )
    with server, requests:
        yield WarmWorkers(requests, environment)


def start_cold(monkeypatch):
    monkeypatch.setattr(pipes, "subprocess", subprocess)


def _start_up(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


class Forked:
    """As much of `subprocess.Popen` as `Pipes` uses."""

    def __init__(self, requests, program, environment, stderr):
        (its_stdin, stdin), (stdout, its_stdout), (report, its_report) = os.pipe(), os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(stdin, "wb", 0), os.fdopen(stdout, "rb", 0)
        self._report = os.fdopen(report, "rb", 0)
        request = json.dumps({"program": program, "environment": environment, "folder": str(Path.cwd())})
        socket.send_fds(requests, [request.encode()], [its_stdin, its_stdout, stderr.fileno(), its_report])
        for descriptor in (its_stdin, its_stdout, its_report):
            os.close(descriptor)
        self.pid, self.returncode = int(self._report.readline()), None

    def poll(self, timeout=0):
        if self.returncode is None:
            report = select.poll()
            report.register(self._report)
            if report.poll(timeout * 1000):
                with self._report:
                    self.returncode = int(self._report.readline())
        return self.returncode

    def wait(self, timeout):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("worker", timeout)
        return self.returncode
