"""Imports what a worker needs, once, and then forks a copy of itself in place of each `python -c PROGRAM`.

Its stdin is a socket. A request is one message with the program, its environment and its folder, and four
descriptors: the three standard streams, and a pipe for the new process's id and then its exit status.
"""

import gc
import json
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module

# Importing these starts no thread and leaves CUDA uninitialised, either of which would forbid a fork.
PRELOADED = (
    "planforge.runtime.worker.main",
    "planforge.runtime.builder.build",
    "planforge.runtime.builder.observe",
    "planforge.runtime.device.probe",
    "planforge.runtime.inference.benchmark",
    "tensorrt_rtx",
    "cuda.bindings.driver",
)


def serve(requests):
    for name in PRELOADED:
        with suppress(ImportError):
            import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, reap)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 18, 4)
        if not message:
            return
        if os.fork() == 0:
            try:
                monitor(json.loads(message), descriptors[:3], descriptors[3])
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def monitor(request, streams, report):
    """Only a process's parent can learn its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        os.setsid()
        os.write(report, b"%d\n" % os.getpid())
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        os.closerange(3, max(report, *streams) + 1)
        os._exit(run(**request))
    for descriptor in streams:
        os.close(descriptor)
    os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def run(program, environment, folder):
    try:
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        exec(program, {"__name__": "__main__"})
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    serve(socket.socket(fileno=os.dup(sys.stdin.fileno())))
