"""What a caller and its worker say to each other, and how it is written on a pipe.

A message is one line of JSON. A line that is just a number announces that many raw bytes of a file.

    caller                          worker
    Envelope                  ->
                              <-    Want, for each file that its cache lacks
    bytes ...                 ->
                              <-    Started, LogRecord, Progress ..., then Done, Failed or Died
    Want, for each reply file ->
                              <-    bytes ...
    Bye                       ->

Both sides send Heartbeat in between. The worker ends its job as soon as its input closes.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import IO, Any, Protocol

from planforge.runtime import errors
from planforge.runtime.progress import Level
from planforge.runtime.worker import codec

HEARTBEAT_SECONDS = 0.25


@dataclass(frozen=True)
class File:
    """Replaces a `Path` in a message between machines."""

    name: str
    digest: str
    size: int


@dataclass(frozen=True)
class Envelope:
    """A request and how to run it. With a `Done` as `request`, the worker only resends its files."""

    request: Any
    runtime: str
    device: int
    out: str | None  # the caller's folder, or None where the worker cannot see the caller's files
    cache_size: int
    silence_timeout: float  # seconds of silence after which the caller counts as gone; 0 for ever


@dataclass(frozen=True)
class Want:
    digest: str
    offset: int


@dataclass(frozen=True)
class Heartbeat:
    """Sent regularly, so that each side can tell a slow peer from a lost one."""


@dataclass(frozen=True)
class Started:
    """The job is at work, and its time limit runs from now."""


@dataclass(frozen=True)
class Queued:
    """The job waits for its turn on the GPU, however long that takes."""


@dataclass(frozen=True)
class LogRecord:
    level: Level
    message: str


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int | None


@dataclass(frozen=True)
class Done:
    reply: Any


@dataclass(frozen=True)
class Failed:
    """An exception, named by its nearest base class in `runtime.errors`."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: errors.PlanforgeError) -> Failed:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(kind.__name__, str(error))

    def error(self) -> errors.PlanforgeError:
        kinds = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
        error: errors.PlanforgeError = kinds.get(self.kind, errors.PlanforgeError)(self.message)
        return error


@dataclass(frozen=True)
class Died:
    """The job's process ended without an answer. A negative status is a signal."""

    status: int
    last_output: str


@dataclass(frozen=True)
class Bye:
    """The caller has fetched all files, and the worker may exit."""


class Channel(Protocol):
    """One end of the connection. `receive` skips heartbeats."""

    def send(self, message: object) -> None: ...

    def receive(self) -> Any: ...


def pack(message: object) -> bytes:
    if isinstance(message, bytes):
        return b"%d\n%b" % (len(message), message)
    return json.dumps(codec.encode(message), separators=(",", ":")).encode() + b"\n"


def unpack(stream: IO[bytes]) -> Any:
    """The next message. Raises EOFError if the stream ends, and ValueError if it holds something else."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    if not line[:-1].isdigit():
        return codec.decode(json.loads(line))
    data = stream.read(int(line))
    if len(data) < int(line):
        raise EOFError
    return data
