"""The interface through which long-running work reports its log and its progress."""

from __future__ import annotations

from typing import Literal

Level = Literal["debug", "info", "warning", "error"]


class Reporter:
    """Discards everything. The terminal, Dagster and the worker each subclass it."""

    def log(self, level: Level, message: str) -> None:
        """Pass on one line of plain text."""

    def progress(self, task: str, done: int, total: int | None) -> None:
        """Say how far `task` has come. It is over when `done` equals `total`."""


SILENT = Reporter()
