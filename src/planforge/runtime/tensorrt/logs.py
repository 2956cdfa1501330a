"""TensorRT's log and progress, passed on to a reporter and remembered for error messages."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections import deque
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from planforge.runtime.progress import Level, Reporter

MOST_WARNINGS = 50
PROGRESS_INTERVAL = 0.5  # seconds; a build has thousands of phases that are over at once
NO_DRIVER = re.compile(r"\[checkMacros[^\n]*?cudaError 35: [^)\n]*\)\)")
"""With no GPU, TensorRT-RTX adds this to every error, whatever its cause."""

_CHATTER = re.compile(
    r"^(\[(MemUsage|BlockAssignment)|-{8}|Input file|ONNX IR|Opset|Producer|Domain|Model ver|Doc str)"
    r"|^(Total .*Memory|Max Scratch Memory|Compiler backend is used|Detected \d+ inputs|Loaded engine size)"
    r"|^Local timing cache in use|Converting conv \w+ scales"
    r"|^Missing scale and zero-point for tensor \(Unnamed Layer\* \d+\) \[Constant\]"  # which the parser made
    r"|^No implementation of layer .*/QuantizeLinear .*obeys"  # every quantized layer that writes floats
    r"|has Int64 binding|generated with INT64 weights|Empty initializer"  # nothing is left for the user to do
)


class _PythonLog(Reporter):
    """Where the log goes outside a request, as when an application calls an `Engine`."""

    def log(self, level: Level, message: str) -> None:
        logging.getLogger("planforge.tensorrt").log(getattr(logging, level.upper()), "%s", message)


class _ThisThread(threading.local):
    quiet = False
    errors = 0


class Log:
    """The process's one ILogger, since TensorRT keeps the first it is given. Its reporter can change."""

    def __init__(self, api: Any) -> None:
        self.reporter: Reporter = _PythonLog()
        self.warnings: list[str] = []
        self._errors: deque[str] = deque(maxlen=6)
        self.thread = _ThisThread()  # its error count reveals calls that fail and still return success
        self._last_skipped = ""
        receive = self._receive

        class Logger(api.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                receive(int(severity), message)

        self.logger = Logger()

    def _receive(self, severity: int, message: str) -> None:
        """Severities run from 0, an internal error, to 4, the verbose trace."""
        if severity > 3:
            return
        message = NO_DRIVER.sub("", message).strip()
        if self.thread.quiet or not message or (severity >= 2 and _CHATTER.search(message)):
            self.reporter.log("debug", message)
        elif severity == 3:
            self.reporter.log("info", message)
        elif severity == 2:
            self.warn(message)
            if message.startswith("Skipping tactic"):
                self._last_skipped = message
        else:
            self.thread.errors += 1
            if "Could not find any implementation" in message and self._last_skipped:
                self._errors.append(self._last_skipped)  # the skipped tactic has the reason
            self._errors.append(message)
            self.reporter.log("error", message)

    def warn(self, message: str) -> None:
        if message in self.warnings:
            return
        self.reporter.log("warning", message)
        if len(self.warnings) < MOST_WARNINGS:
            self.warnings.append(message)
        elif len(self.warnings) == MOST_WARNINGS:
            self.warnings.append("Further warnings are only in the log.")

    def take_errors(self) -> str:
        """The errors logged since the last call, as indented lines for a message."""
        errors = list(dict.fromkeys(self._errors)) or ["(TensorRT gave no reason)"]
        self._errors.clear()
        return "".join(f"\n  {error}" for error in errors) + "\n"

    @contextmanager
    def reporting(self, reporter: Reporter) -> Iterator[None]:
        self.reporter, self.warnings, self._last_skipped = reporter, [], ""
        self._errors.clear()
        try:
            yield
        finally:
            self.reporter, self.thread.quiet = _PythonLog(), False

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Log this thread's messages at debug level, around a call that is allowed to fail."""
        before, self.thread.quiet = self.thread.quiet, True
        try:
            yield
        finally:
            self.thread.quiet = before


def progress_monitor(api: Any, reporter: Reporter, stop: Callable[[], bool]) -> Any:
    """Reports the builder's phases that last, and cancels the build once `stop` says so."""
    totals: dict[str, int] = {}
    due: dict[str, float] = {}
    shown: set[str] = set()

    class Monitor(api.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            totals[phase], due[phase] = steps, time.monotonic() + PROGRESS_INTERVAL

        def step_complete(self, phase: str, step: int) -> bool:
            if step + 1 < totals.get(phase, 0) and time.monotonic() >= due[phase]:
                due[phase] = time.monotonic() + PROGRESS_INTERVAL
                shown.add(phase)
                reporter.progress(phase, step + 1, totals[phase])
            return not stop()

        def phase_finish(self, phase: str) -> None:
            if phase in shown:
                shown.remove(phase)
                reporter.progress(phase, totals[phase], totals[phase])

    return Monitor()
