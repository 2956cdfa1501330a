"""Moving one file across a channel, in either direction: by digest, resumed, and verified on arrival."""

from __future__ import annotations

import os
from pathlib import Path

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.files import TEMPORARY_PREFIX, sha256, sync
from planforge.runtime.progress import SILENT, Reporter
from planforge.runtime.worker.wire import Channel, Failed, File, Want

BLOCK = 256 << 10


def describe(path: Path, name: str) -> File:
    return File(name, sha256(path), path.stat().st_size)


def holds(path: Path, file: File) -> bool:
    return path.is_file() and path.stat().st_size == file.size and sha256(path) == file.digest


def partial_name(file: File) -> str:
    return TEMPORARY_PREFIX + file.digest


def give(channel: Channel, path: Path, file: File, offset: int, reporter: Reporter = SILENT) -> None:
    """Send a file from `offset` on, in answer to a `Want`."""
    with path.open("rb") as source:
        source.seek(offset)
        while offset < file.size:
            block = source.read(min(BLOCK, file.size - offset))
            if not block:
                raise _changed(file)
            channel.send(block)
            offset += len(block)
            reporter.progress(f"Sending {file.name}", offset, file.size)


def take(channel: Channel, file: File, path: Path, reporter: Reporter = SILENT) -> None:
    """Receive a file into `path`, resuming from any partial file that an earlier attempt left."""
    partial = path.with_name(partial_name(file))
    for _ in range(2):  # what the earlier try left may be damaged, say by a power cut
        _append_rest(channel, file, partial, reporter)
        if holds(partial, file):
            sync(partial)
            partial.replace(path)
            return
        partial.unlink()
    raise _changed(file)


def _append_rest(channel: Channel, file: File, partial: Path, reporter: Reporter) -> None:
    with partial.open("ab") as sink:
        offset = sink.seek(0, os.SEEK_END)
        channel.send(Want(file.digest, offset))
        while offset < file.size:
            block = channel.receive()
            if isinstance(block, Failed):
                raise block.error()
            offset += sink.write(block)
            reporter.progress(f"Fetching {file.name}", offset, file.size)


def _changed(file: File) -> PlanforgeError:
    return PlanforgeError(
        f"{file.name} did not arrive with SHA-256 {file.digest[:12]}: it changed while it was being sent, "
        "or a disk is failing. Try again once nothing is writing to it."
    )
