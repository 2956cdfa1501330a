"""Writing a release out, for those who ship it another way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from planforge.calibration.cache import assume_reader
from planforge.planning.planner import Planner
from planforge.releases.export import triton
from planforge.releases.export.caches import JudgedCache, current_caches, released_caches
from planforge.releases.publish import resolve
from planforge.releases.release import PROVENANCE_FILES, Release
from planforge.runtime.deploy.deployment import RELEASES, inside
from planforge.runtime.errors import InputError
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.blobs import Objects
from planforge.store.store import Store

Format = Literal["folder", "cache", "triton"]


@dataclass(frozen=True)
class Exported:
    release: str | None
    files: list[Path]
    notes: list[str] = field(default_factory=list)


def export(
    planner: Planner,
    reference: str,
    target: str,
    kind: Format,
    out: Path,
    reporter: Reporter = SILENT,
    tensorrt: str | None = None,
) -> Exported:
    """Files of the same names in `out` are replaced, each whole or not at all. Others are left alone.

    `tensorrt` is the version that will read the caches, if not the target's.
    """
    if tensorrt and kind != "cache":
        raise InputError("--tensorrt-version is for `--format cache`: an engine loads where it was built.")
    _require_own_folder(planner.store, out)
    if kind == "cache":
        release = resolve(planner, reference, target, reporter) if "@" in reference else None
        caches = (
            released_caches(planner.store, release) if release else current_caches(planner, reference, target)
        )
        return _as_caches(release, caches, tensorrt or _reader(planner, target, reporter), out)
    release = resolve(planner, reference, target, reporter)
    with planner.store.reading():
        if kind == "triton":
            return _as_triton(planner.store, release, out)
        return Exported(
            str(release),
            [_copy(planner.store, release, name, inside(out, name)) for name in _provenance_last(release)],
        )


def _require_own_folder(store: Store, out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if out.resolve().is_relative_to(store.root.resolve()) or RELEASES in out.resolve().parts:
        raise InputError(f"{out} is inside the store or a deployed release. Give --out another folder.")


def _provenance_last(release: Release) -> list[str]:
    return sorted(release.files, key=PROVENANCE_FILES.__contains__)


def _copy(store: Store, release: Release, name: str, destination: Path) -> Path:
    Objects(release.stored(store, name).parent).copy_out(release.files[name], destination)
    return destination


def _as_triton(store: Store, release: Release, out: Path) -> Exported:
    configs = {model: triton.config(model, member) for model, member in release.models.items()}
    written, plugins = [], []
    for model, member in release.models.items():
        folder = inside(out, model)
        written.append(_copy(store, release, member.engine, folder / "1" / "model.plan"))
        for plugin in member.plugins:
            if not plugin.on_target:
                written.append(_copy(store, release, plugin.library, inside(folder, plugin.library)))
            plugins.append(plugin.library if plugin.on_target else str(written[-1]))
        write_atomically(folder / "config.pbtxt", configs[model].encode())
        written.append(folder / "config.pbtxt")
    return Exported(str(release), written, list(triton.notes(release, plugins)))


def _reader(planner: Planner, target: str, reporter: Reporter) -> str:
    device = planner.devices.require(target).device.fingerprint
    return device.tensorrt if device.runtime == "tensorrt" else assume_reader(reporter)


def _as_caches(release: Release | None, caches: list[JudgedCache], version: str, out: Path) -> Exported:
    written = [inside(out, f"{each.model}.calibration.cache") for each in caches]
    for path, each in zip(written, caches, strict=True):
        write_atomically(path, each.cache.for_tensorrt(version).to_bytes())
    return Exported(str(release) if release else None, written, [each.note for each in caches])
