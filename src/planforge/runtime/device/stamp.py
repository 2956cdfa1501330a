"""A cheap digest of all that a device's fingerprint depends on, so that an idle build need not probe it.

A probe loads TensorRT and CUDA, which takes seconds. `Survey` probes once and notes where those came from;
`stamp` then only looks at these places, and at what the kernel says of the machine.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import site
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from planforge.runtime.files import expanded, sha256
from planforge.runtime.messages import Device, Job, Probe, Request

RELEVANT_NAME = re.compile(r"tensorrt|cuda|nvidia|nvinfer|nvonnx|nvgpu|nvhost|numpy|\.pth$", re.IGNORECASE)
RELEVANT_VARIABLE = re.compile(r"CUDA|NVIDIA|LD_|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|TRT_|PLANFORGE_CUDA")
SYSTEM_TEXTS = (
    "/proc/sys/kernel/random/boot_id",
    "/proc/driver/nvidia/version",
    "/proc/device-tree/model",
    "/etc/nv_tegra_release",
    "/var/lib/nvpmodel/status",  # a Jetson's power mode
)
SYSTEM_FILES = ("/etc/ld.so.cache", "/etc/nvpmodel.conf")
GPU_FOLDERS = ("/proc/driver/nvidia/gpus", "/sys/bus/pci/drivers/nvidia")


@dataclass(frozen=True)
class Dependencies:
    """Where a probe's answer came from: the folders that were searched, and the files that were loaded."""

    folders: tuple[str, ...]
    files: tuple[str, ...]


@dataclass(frozen=True)
class SurveyResult:
    device: Device
    files: dict[str, str | None]
    sources: Dependencies


@dataclass(frozen=True)
class Survey(Request[SurveyResult]):
    """Probe the device, hash some of its files, and say what to watch for a change in the answer."""

    files: tuple[str, ...] = ()

    def run(self, job: Job) -> SurveyResult:
        device = Probe().run(job)
        libraries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        folders = filter(None, [*sys.path, site.getusersitepackages(), *libraries])
        paths = {name: expanded(name).absolute() for name in self.files}
        digests = {name: sha256(path) if path.is_file() else None for name, path in paths.items()}
        watched = sorted({*_loaded_files(), *map(str, paths.values())})
        return SurveyResult(device, digests, Dependencies(tuple(folders), tuple(watched)))


@dataclass(frozen=True)
class Stamp(Request[str]):
    """Compute `stamp` on a host whose files the caller cannot read."""

    sources: Dependencies

    def run(self, job: Job) -> str:
        return stamp(self.sources, sys.executable, os.environ)


def stamp(sources: Dependencies, python: str, environment: Mapping[str, str]) -> str:
    interpreter = shutil.which(python, path=environment.get("PATH")) or python
    facts = (
        interpreter,
        sorted(item for item in environment.items() if RELEVANT_VARIABLE.match(item[0])),
        [_text(path) for path in SYSTEM_TEXTS],
        [_names(folder) for folder in GPU_FOLDERS],
        [name for name in _names("/dev") if RELEVANT_NAME.search(name)],
        [_identity(path) for path in (interpreter, *SYSTEM_FILES, *sources.files)],
        [_packages(folder) for folder in sources.folders],
    )
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _loaded_files() -> set[str]:
    mapped = (line.partition("/") for line in _text("/proc/self/maps").splitlines())
    libraries = {slash + rest for _, slash, rest in mapped if ".so" in rest}
    modules = (module for name, module in list(sys.modules.items()) if name.count(".") <= 1)
    files = {str(vars(module).get("__file__")) for module in modules if hasattr(module, "__dict__")}
    return {path for path in libraries | files if RELEVANT_NAME.search(path)}


def _packages(folder: str) -> list[object]:
    """The relevant packages in a folder. A package's mtime is ignored, since bytecode changes it."""
    paths = [f"{folder}/{name}" for name in _names(folder) if RELEVANT_NAME.search(name)]
    return [path if Path(path).is_dir() else (path, _identity(path)) for path in paths]


def _identity(path: str) -> tuple[int, int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _text(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []
