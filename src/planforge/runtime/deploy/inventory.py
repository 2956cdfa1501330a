"""Finding the engine files under some paths, and hashing the bytes that are really there."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

from planforge.runtime.deploy.deployment import CURRENT, HISTORY, RELEASES, live_release
from planforge.runtime.errors import InputError
from planforge.runtime.files import TEMPORARY_PREFIX, expanded, sha256
from planforge.runtime.inference.release import RECORD
from planforge.runtime.messages import Job, Request
from planforge.runtime.tensorrt.header import PlanHeader, read_header

SUFFIXES = (".engine", ".plan", ".trt")


@dataclass(frozen=True)
class ScannedFile:
    path: str
    sha256: str | None
    """None if it cannot be read."""
    header: PlanHeader
    is_engine: bool
    """Judged by its header or suffix, or because it was named. If False, it is another release file."""
    plan_sha256: str | None = None
    """The SHA-256 of the plan alone, if the file has a prefix such as Ultralytics writes."""


@dataclass(frozen=True)
class LiveRelease:
    folder: str
    release: str | None


@dataclass(frozen=True)
class Inventory:
    """What a scan found. Its keys are real paths, since `current` is a symbolic link."""

    files: dict[str, ScannedFile] = field(default_factory=dict)
    roots: dict[str, str] = field(default_factory=dict)
    """The real path of each path that was scanned."""
    absent: tuple[str, ...] = ()
    sites: dict[str, LiveRelease] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    """By folder, the release ID in its release.json, or "" if it has none."""

    def covers(self, real: str) -> bool:
        return any(real == root or real.startswith(root.rstrip("/") + "/") for root in self.roots.values())


@dataclass(frozen=True)
class Scan(Request[Inventory]):
    """Find the engines under `paths`, skipping releases kept for rollback, and what is live at `sites`."""

    paths: tuple[str, ...]
    sites: tuple[str, ...] = ()

    def run(self, job: Job) -> Inventory:
        return self.here()

    def here(self) -> Inventory:
        paths = {name: expanded(name).absolute() for name in self.paths}
        sites = {name: expanded(name).absolute() for name in self.sites}
        found = Inventory(
            roots={name: _real(path) for name, path in paths.items()},
            absent=tuple(name for name, path in paths.items() if not path.exists()),
            sites={
                name: LiveRelease(os.path.realpath(site / CURRENT), live_release(site))
                for name, site in sites.items()
            },
        )
        seen: set[str] = set()
        for path in paths.values():
            for file in _walk(path, seen) if path.is_dir() else filter(Path.exists, [path]):
                _note(found, file, named=file == path)
        return found


def _real(path: Path) -> str:
    """Resolve links, except a file's own: it was deployed under the link's name."""
    return os.path.realpath(path) if path.is_dir() else str(Path(os.path.realpath(path.parent), path.name))


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    if _real(folder) in seen:
        return
    seen.add(_real(folder))
    if not os.access(folder, os.R_OK | os.X_OK):
        yield folder  # reported as unreadable, since it may hold engines
        return
    for path in sorted(folder.iterdir()):
        if path.name not in (RELEASES, HISTORY) and not path.name.startswith(TEMPORARY_PREFIX):
            yield from _walk(path, seen) if path.is_dir() else filter(Path.is_file, [path])


def _note(found: Inventory, path: Path, named: bool) -> None:
    real = _real(path)
    folder = Path(real).parent
    if str(folder) not in found.claims:
        found.claims[str(folder)] = _claimed_id(folder)
    try:
        if not path.is_file():  # reading a pipe or a device need never end
            raise InputError(path)
        header = read_header(path)
        is_engine = named or header.runtime is not None or path.suffix.lower() in SUFFIXES
        is_live = any(str(folder) == live.folder for live in found.sites.values())
        if is_engine or is_live or found.claims[str(folder)]:
            plan_sha256 = sha256(path, header.offset) if header.offset else None
            found.files[real] = ScannedFile(str(path), sha256(path), header, is_engine, plan_sha256)
    except (InputError, OSError):
        found.files[real] = ScannedFile(str(path), None, PlanHeader(), True)


def _claimed_id(folder: Path) -> str:
    try:
        return str(json.loads((folder / RECORD).read_bytes())["id"]) if (folder / RECORD).is_file() else ""
    except (OSError, ValueError, LookupError, TypeError):
        return ""
