"""Where a request is carried out. Only the standard library is imported here."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from planforge.runtime.progress import SILENT, Reporter


@dataclass(frozen=True)
class Job:
    runtime: str  # "auto", "tensorrt" or "rtx"
    device: int
    out: Path  # the files of the reply are written here
    reporter: Reporter = SILENT
