"""Putting a release in place on a host.

    SITE/current -> .releases/ID
    SITE/.releases/ID/...           the release's files, and no others
    SITE/.history/ID/lineage.zip    the store's records of how they were made
    SITE/.history/ID/switch.json    what came before it when it last went live, and whether it is held

Only the rename of `current` changes what is live, so these requests may be killed anywhere, and run again.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from planforge.runtime.errors import InputError, PlanforgeError
from planforge.runtime.files import (
    TEMPORARY_PREFIX,
    abandoned_partials,
    expanded,
    replacing,
    sha256,
    sync,
    write_atomically,
)
from planforge.runtime.inference.release import RECORD, find_plan
from planforge.runtime.messages import GpuAccess, Job, Request

CURRENT = "current"
RELEASES = ".releases"
HISTORY = ".history"
LINEAGE = "lineage.zip"
SWITCH = "switch.json"
RELEASE_ID = re.compile(r"[0-9a-f]{12}")


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, refusing a name that would lead out of the folder."""
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise InputError(f"{name!r} cannot be the name of a file in {folder}.")
    return folder / name


def live_release(site: Path) -> str | None:
    link = site / CURRENT
    return Path(os.readlink(link)).name if link.is_symlink() else None


@dataclass(frozen=True)
class HostRelease:
    """A release, and the folder on a host that it goes to: `site` is `<deploy_to>/NAME`."""

    site: str
    release: str
    files: dict[str, str]
    """SHA-256 by name."""

    @property
    def root(self) -> Path:
        return expanded(self.site)

    @property
    def folder(self) -> Path:
        return inside(self.root / RELEASES, self.release)

    @property
    def history(self) -> Path:
        return inside(self.root / HISTORY, self.release)

    def lacking(self) -> tuple[str, ...]:
        return tuple(
            name for name, digest in self.files.items() if not _holds(inside(self.folder, name), digest)
        )


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and sha256(path) == digest


@dataclass(frozen=True)
class HostState:
    live: str | None
    live_record: bytes | None
    lacking: tuple[str, ...]
    has_lineage: bool
    obstacle: str | None
    """Why nothing could be written there."""


@dataclass(frozen=True)
class Inspect(Request[HostState]):
    """Say what is live, and which of a release's files the host has yet to get."""

    on_host: HostRelease
    libraries: dict[str, str]
    """Plugins that the host must have itself: SHA-256 by path."""

    def run(self, job: Job) -> HostState:
        root = self.on_host.root
        with _explaining(root):
            if (root / CURRENT).exists() and not (root / CURRENT).is_symlink():
                raise PlanforgeError(
                    f"{root / CURRENT} is not a link that planforge made. Move it away, then deploy again."
                )
            for path, digest in self.libraries.items():
                if not _holds(expanded(path), digest):
                    raise PlanforgeError(
                        f"The plugin library {path} is missing, or is not the one that the engine was built "
                        f"with ({digest[:12]}). Put that one there."
                    )
            record = root / CURRENT / RECORD
            content = record.read_bytes() if record.is_file() else None
            has_lineage = (self.on_host.history / LINEAGE).is_file()
            return HostState(
                live_release(root), content, self.on_host.lacking(), has_lineage, _obstacle(root)
            )


def _obstacle(root: Path) -> str | None:
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return None
    return _cannot_deploy(root, f"{nearest} {'is read-only' if nearest.is_dir() else 'is a file'}")


@dataclass(frozen=True)
class Stage(Request[None]):
    """Copy a release's files to the host without making it live. This also repairs a live one."""

    on_host: HostRelease
    sources: dict[str, Path]
    lineage: bytes | None = None

    def run(self, job: Job) -> None:
        folder = self.on_host.folder
        with _explaining(folder):
            for name, source in self.sources.items():
                with replacing(inside(folder, name)) as temporary:
                    shutil.copyfile(source, temporary)
                    if sha256(temporary) != self.on_host.files[name]:
                        raise PlanforgeError(
                            f"The copy of {name} does not have the release's SHA-256. Run `planforge verify`."
                        )
            if self.lineage:
                write_atomically(self.on_host.history / LINEAGE, self.lineage)
            _remove_leftovers(folder)
            sync(folder.parent)


@dataclass(frozen=True)
class TryLoading(Request[None]):
    """Load each engine of a staged release on the GPU, as its user will."""

    on_host: HostRelease
    models: tuple[str, ...]
    gpu_access = GpuAccess.SHARED

    def run(self, job: Job) -> None:
        from planforge.runtime.inference.engine import open_executor

        for model in self.models:
            with closing(open_executor(find_plan(self.on_host.folder, model), job.device, max_graphs=0)):
                job.reporter.log("info", f"{model} loads")


@dataclass(frozen=True)
class Switch(Request[None]):
    """Make a staged release the live one, then remove those that are not in `keep`."""

    on_host: HostRelease
    keep: tuple[str, ...]
    earlier: tuple[str, ...] = ()
    held: bool = False

    def run(self, job: Job) -> None:
        root, release = self.on_host.root, self.on_host.release
        with _explaining(root):
            if lacking := self.on_host.lacking():
                raise PlanforgeError(f"{', '.join(lacking)} changed after it was copied. Deploy again.")
            switch = {"earlier": self.earlier, "held": self.held}
            write_atomically(self.on_host.history / SWITCH, json.dumps(switch).encode())
            link = root / (TEMPORARY_PREFIX + secrets.token_hex(8))
            link.symlink_to(Path(RELEASES, release))
            link.replace(root / CURRENT)
            sync(root)
        with suppress(OSError):  # the release is live even if the clean-up fails
            _tidy(root, {release, *self.keep})


def _remove_leftovers(folder: Path) -> None:
    for leftover in abandoned_partials(folder):
        leftover.unlink(missing_ok=True)


def _tidy(root: Path, keep: set[str]) -> None:
    _remove_leftovers(root)
    for folder in [*(root / RELEASES).iterdir(), *(root / HISTORY).iterdir()]:
        if RELEASE_ID.fullmatch(folder.name) and folder.name not in keep:
            shutil.rmtree(folder, ignore_errors=True)  # it refuses to follow a link


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlanforgeError(_cannot_deploy(folder, error.strerror or str(error))) from error


def _cannot_deploy(folder: Path, why: str) -> str:
    return (
        f"Cannot deploy to {folder}: {why}. Check that `deploy_to` is a folder that this user may write to, "
        "and that it has space."
    )
