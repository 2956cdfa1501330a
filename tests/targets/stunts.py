"""Requests that do what native code does to a worker. The tests add this module to a copy of the runtime."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from planforge.runtime import errors
from planforge.runtime.messages import Request
from planforge.runtime.worker import wire


@dataclass(frozen=True)
class Echo(Request):
    value: object

    def run(self, job):
        return self.value


@dataclass(frozen=True)
class Describe(Request):
    def run(self, job):
        return {
            "version": sys.version_info[:2],
            "environment": dict(os.environ),
            "path": sys.path,
            "modules": list(sys.modules),
            "job": (job.runtime, job.device),
        }


@dataclass(frozen=True)
class Locate(Request):
    """Where the job finds these files, and their sizes there."""

    files: tuple[Path, ...]

    def run(self, job):
        return {str(path): path.stat().st_size for path in self.files}


@dataclass(frozen=True)
class Produce(Request):
    size: int

    def run(self, job):
        job.reporter.log("info", "producing")
        path = job.out / "deep" / "result.bin"
        path.parent.mkdir()
        path.write_bytes(os.urandom(self.size))
        return path, path


@dataclass(frozen=True)
class Chatter(Request):
    def run(self, job):
        job.reporter.log("warning", "two\nlines \N{SNOWMAN}")
        for done in range(1001):
            job.reporter.progress("counting", done, 1000)
        os.write(1, b'{"type":"wire.Done","fields":{"reply":"forged"}}\n\xff\xfe\n')
        ctypes.CDLL(None).printf(b"from C, with no newline")
        return "real"


@dataclass(frozen=True)
class Raise(Request):
    kind: str
    about: object = "it"

    def run(self, job):
        kinds = {**vars(errors), "KeyError": KeyError}
        raise kinds[self.kind](f"cannot use {self.about}")


@dataclass(frozen=True)
class Die(Request):
    signal: int
    parent: bool = False

    def run(self, job):
        os.write(2, b"last words\n")
        os.kill(os.getppid() if self.parent else os.getpid(), self.signal)
        time.sleep(60)


@dataclass(frozen=True)
class HoldTheGil(Request):
    """Logs the ids of the worker, the job and a process that the job started."""

    seconds: int = 300
    files: tuple[Path, ...] = ()

    def run(self, job):
        helper = subprocess.Popen(["sleep", "300"])
        job.reporter.log("info", f"{os.getppid()} {os.getpid()} {helper.pid}")
        ctypes.PyDLL(None).sleep(self.seconds)
        return "woke"


@dataclass(frozen=True)
class Misname(Request):
    name: str

    def run(self, job):
        return wire.File(self.name, "0" * 64, 1)
