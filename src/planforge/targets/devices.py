"""What is known of each target's device, and finding out cheaply whether that still holds."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from planforge.runtime.device.stamp import Dependencies, Stamp, Survey, stamp
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import Device
from planforge.store.documents import Notes, digest_of, plain, typed
from planforge.targets import shell
from planforge.targets.link import worker_code
from planforge.targets.settings import Connection
from planforge.targets.worker import Worker

SEEN_PRECISION = timedelta(minutes=1)  # so that builds in quick succession write nothing


@dataclass(frozen=True)
class KnownDevice:
    device: Device
    seen: datetime
    files: dict[str, str | None] = field(default_factory=dict)
    """By path on the device, its SHA-256, or None if it is absent."""


@dataclass(frozen=True)
class _DeviceNote:
    known: KnownDevice
    place: str  # which GPU of which host
    settings: str
    sources: Dependencies
    stamp: str


def last_known(notes: Notes, worker: Worker) -> KnownDevice | None:
    """The device as it was last seen through these connection settings. Starts nothing."""
    note = _read(notes, worker)
    return note.known if note and note.settings == _settings(worker.connection) else None


def shared_name(worker: Worker, home: Path) -> str:
    """Equal wherever a project is checked out, as long as the target's settings are. `home` is its folder."""
    python = worker.connection.python
    moved = worker.connection.model_copy(update={"python": python and python.removeprefix(f"{home}/")})
    return digest_of([worker.name, _settings(moved)])


def observe(
    notes: Notes,
    worker: Worker,
    files: Iterable[str] = (),
    *,
    afresh: bool = False,
    accept_loss: bool = False,
) -> KnownDevice:
    """The device as it is now. It is probed if anything about it may have changed, or if `afresh`.

    `files` are paths on the device to hash. Those that earlier calls named stay known too.
    """
    old = _read(notes, worker)
    wanted = {*files, *(old.known.files if old else ())}
    if old and not (afresh or accept_loss) and wanted == set(old.known.files) and _still_holds(old, worker):
        if timedelta(0) <= datetime.now(UTC) - old.known.seen < SEEN_PRECISION:
            return old.known
        new = replace(old, known=replace(old.known, seen=datetime.now(UTC)))
    else:
        new = _probe(worker, tuple(sorted(wanted)))
    if old and old.place == new.place and not accept_loss:
        _require_gpu_kept(worker.name, old.known, new.known.device)
    _write(notes, worker, new)
    return new.known


def _still_holds(note: _DeviceNote, worker: Worker) -> bool:
    return note.settings == _settings(worker.connection) and note.stamp == _stamp(worker, note.sources)


def _probe(worker: Worker, files: tuple[str, ...]) -> _DeviceNote:
    found, connection = worker.ask(Survey(files)), worker.connection
    return _DeviceNote(
        known=KnownDevice(found.device, datetime.now(UTC), found.files),
        place=digest_of([connection.ssh, connection.device]),
        settings=_settings(connection),
        sources=found.sources,
        stamp=_stamp(worker, found.sources),
    )


def _require_gpu_kept(target: str, before: KnownDevice, now: Device) -> None:
    if before.device.fingerprint.gpu and not now.fingerprint.gpu:
        raise PlanforgeError(
            f"Target {target} had a GPU ({before.device.fingerprint.gpu}) on {before.seen:%Y-%m-%d} and has "
            f"none now: {(now.no_gpu_reason or 'CUDA lists none').rstrip('.')}. Check the driver. To go on "
            f"without it, with simulated accuracy, run `planforge doctor --target {target} --forget-gpu`."
        )


def _settings(connection: Connection) -> str:
    """A digest of the settings that decide which device answers. Time limits and the cache do not."""
    names = ("runtime", "device", "ssh", "command_prefix", "python", "env")
    return digest_of([getattr(connection, name) for name in names])


def _stamp(worker: Worker, sources: Dependencies) -> str:
    connection = worker.connection
    if connection.shares_files and not _is_wrapped(connection):
        seen = stamp(sources, shell.interpreter(connection), shell.local_environment(connection))
    else:
        seen = worker.ask(Stamp(sources))
    return digest_of([seen, worker_code().digest])


def _is_wrapped(connection: Connection) -> bool:
    """Whether `python` is a script such as a pyenv shim, which hides the real interpreter until it runs."""
    path = shell.find_interpreter(connection)
    if path is None or not os.access(path, os.R_OK):
        return True
    with path.open("rb") as file:
        return file.read(2) == b"#!"


def _read(notes: Notes, worker: Worker) -> _DeviceNote | None:
    try:
        document = {name: _untagged(value) for name, value in notes.get(_name(worker)).items()}
        return typed(_DeviceNote, {**document, "known": document})
    except (AttributeError, ValueError):  # none yet, or a damaged one
        return None


def _untagged(value: Any) -> Any:
    """The first release wrote the worker's wire format, which tags each object with its class's module."""
    match value:
        case {"type": str(), "fields": dict(fields)}:
            return {name: _untagged(each) for name, each in fields.items()}
        case {"dict": list(pairs)}:
            return {name: _untagged(each) for name, each in pairs}
    return value


def _write(notes: Notes, worker: Worker, note: _DeviceNote) -> None:
    document = plain(note)
    notes.put(_name(worker), document.pop("known") | document)


def _name(worker: Worker) -> str:
    return f"device-{worker.name}"
