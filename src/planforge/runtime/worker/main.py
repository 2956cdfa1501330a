"""The worker process, which serves one request over stdin and stdout in the protocol of `wire`.

It runs no native code. It transfers files, sends heartbeats, and kills its child when the caller goes.
"""

from __future__ import annotations

import functools
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from planforge.runtime.errors import PlanforgeError, TransientError, UnreachableError
from planforge.runtime.worker import codec, transfer, wire
from planforge.runtime.worker.cache import Cache
from planforge.runtime.worker.child import Child

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM)


class CallerGone(BaseException):
    """Raised in the main thread when the caller disconnects, or the worker is told to stop."""


class Caller:
    """The worker's end of the channel."""

    def __init__(self, stdout: int) -> None:
        self._stdout = os.fdopen(stdout, "wb")
        self._sending = threading.Lock()
        self._inbox: queue.Queue[Any] = queue.Queue(maxsize=16)
        for task in (self._listen, self._beat):
            threading.Thread(target=task, daemon=True).start()

    def send(self, message: object) -> None:
        data = wire.pack(message)
        with self._sending:
            try:
                self._stdout.write(data)
                self._stdout.flush()
            except OSError:
                _interrupt()

    def receive(self) -> Any:
        return self._inbox.get()

    def _listen(self) -> None:
        silence_timeout, message = 0.0, None
        try:
            while not isinstance(message, wire.Bye):
                message = wire.unpack(sys.stdin.buffer)
                if isinstance(message, wire.Envelope):
                    silence_timeout = message.silence_timeout
                # A lost network closes no pipe, so give up when heartbeats stop arriving.
                signal.setitimer(signal.ITIMER_REAL, silence_timeout)
                if not isinstance(message, wire.Heartbeat):
                    self._inbox.put(message)
        except (EOFError, OSError):
            _interrupt()
        except Exception as error:
            self.send(wire.Failed.of(PlanforgeError(f"The worker cannot read its request: {error}")))
            _interrupt()

    def _beat(self) -> None:
        while True:
            self.send(wire.Heartbeat())
            time.sleep(wire.HEARTBEAT_SECONDS)


def main(cache_folder: Path) -> NoReturn:
    stdout = os.dup(1)
    os.dup2(2, 1)
    child = Child(private=[stdout])
    with suppress(CallerGone):
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, _give_up)
            _serve(Caller(stdout), child, cache_folder)
            os._exit(0)  # a thread may be reading stdin, and Python's shutdown would wait for its lock
        finally:
            child.end()
    os._exit(1)


def _serve(caller: Caller, child: Child, cache_folder: Path) -> None:
    envelope = caller.receive()
    try:
        if envelope.out is None:
            _serve_from_cache(envelope, caller, child, Cache(cache_folder, envelope.cache_size))
        else:
            caller.send(child.run(envelope, caller.send))
    except PlanforgeError as error:
        caller.send(wire.Failed.of(error))
    except OSError as error:
        problem = f"The device cannot keep files in {cache_folder}: {error}."
        caller.send(wire.Failed.of(TransientError(f"{problem} Mend that, or set the target's cache_dir.")))
    child.end()


def _serve_from_cache(envelope: wire.Envelope, caller: Caller, child: Child, cache: Cache) -> None:
    if isinstance(envelope.request, wire.Done):
        outcome: object = envelope.request
        if not all(cache.pin(file) for file in codec.find(outcome, wire.File)):
            raise UnreachableError("the device lost the job's results before they were fetched")
    else:
        outcome = _run_on_copies(envelope, caller, child, cache)
    caller.send(outcome)
    files = {file.digest: file for file in codec.find(outcome, wire.File)}
    while isinstance(want := caller.receive(), wire.Want):
        transfer.give(caller, cache.path(files[want.digest]), files[want.digest], want.offset)
    cache.release()  # skipped if the connection drops, since the retry needs these files


def _run_on_copies(envelope: wire.Envelope, caller: Caller, child: Child, cache: Cache) -> object:
    cache.obtain(codec.find(envelope.request, wire.File), caller)
    request = codec.substitute(envelope.request, wire.File, cache.path)
    with cache.job_folder() as out:
        outcome = child.run(replace(envelope, request=request, out=str(out)), caller.send)
        keep = functools.lru_cache(None)(lambda path: cache.keep(path, out))  # a path may be named twice
        return codec.substitute(outcome, Path, keep)


def _interrupt() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _give_up(*_: object) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise CallerGone
