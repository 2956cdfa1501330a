"""The table of export formats, and what their writers share.

To add a format, write a function from `ExportRequest` to `Exported` and give it a row in `FORMATS`.
"""

import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

from planforge.planning.planner import Planner
from planforge.releases.release import PROVENANCE_FILES, Release
from planforge.runtime.deploy.deployment import RELEASES, inside
from planforge.runtime.errors import InputError
from planforge.runtime.progress import SILENT, Reporter
from planforge.store.blobs import Objects


@dataclass(frozen=True)
class Format:
    description: str
    writer: str
    """`module:function` in this package. It is imported on use, since every command loads this table."""
    takes_tensorrt_version: bool = False


FORMATS = {
    "folder": Format("the release's files", "formats:write_folder"),
    "cache": Format("INT8 calibration caches", "caches:write", takes_tensorrt_version=True),
    "triton": Format("a Triton model repository", "triton:write"),
    "ultralytics": Format("engines for Ultralytics' YOLO()", "ultralytics:write"),
    "deepstream": Format("engines with nvinfer's config and labels", "deepstream:write"),
}


@dataclass(frozen=True)
class ExportRequest:
    planner: Planner
    reference: str
    """NAME or NAME@ID."""
    target: str
    out: Path
    reporter: Reporter = SILENT
    tensorrt: str | None = None
    """The version of TensorRT that will read the files, if not the target's."""
    offline: bool = False

    def release(self) -> Release:
        """The release to export, held to its gates. With no ID, what is built is released first."""
        from planforge.releases.publish import resolve

        return resolve(self.planner, self.reference, self.target, self.reporter, self.offline)

    def copy(self, release: Release, name: str, destination: Path) -> Path:
        """Copy one file of a release out of the store, and check its SHA-256."""
        Objects(release.stored(self.planner.store, name).parent).copy_out(release.files[name], destination)
        return destination


@dataclass(frozen=True)
class Exported:
    release: str | None
    files: list[Path]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What was assumed, and where the other tool will not do as the release does."""


def export(kind: str, request: ExportRequest) -> Exported:
    """Files of the same names in the folder are replaced, each atomically. Others are left alone."""
    out = request.out
    if request.tensorrt and not FORMATS[kind].takes_tensorrt_version:
        takers = " or ".join(f"`--format {k}`" for k, each in FORMATS.items() if each.takes_tensorrt_version)
        raise InputError(f"--tensorrt-version is for {takers}: an engine loads where it was built.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if out.resolve().is_relative_to(request.planner.store.root.resolve()) or RELEASES in out.resolve().parts:
        raise InputError(f"{out} is inside the store or a deployed release. Give --out another folder.")
    with request.planner.store.reading():
        exported: Exported = pkgutil.resolve_name(f"{__package__}.{FORMATS[kind].writer}")(request)
    for warning in exported.warnings:
        request.reporter.log("warning", warning)
    return exported


def write_folder(request: ExportRequest) -> Exported:
    release = request.release()
    names = sorted(release.files, key=PROVENANCE_FILES.__contains__)  # last, since they describe the others
    notes = [
        f"{member.calibration_cache} records the ranges that were measured. An engine built from it is not "
        "the one that was judged; `--format cache` gives one to build from."
        for member in release.models.values()
        if member.calibration_cache
    ]
    files = [request.copy(release, name, inside(request.out, name)) for name in names]
    return Exported(str(release), files, notes)
