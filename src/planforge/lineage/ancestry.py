"""Walking from a step back to what it was made from. Only records are read, never the files themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from planforge.sources.files import ORIGINS
from planforge.steps.core.records import libraries_of
from planforge.store.manifest import CHOSEN_FILE, Manifest
from planforge.store.store import Store

_FILES = {
    "onnx": "the ONNX file",
    "weights": "the external data",
    "cache": "the imported calibration cache",
    "plugin": "plugin library",
    "function": "accuracy function",
    "decode": "the `decode` function's file",
    "decode_module": "the `decode` function's module",
    "timing_cache_read": "the earlier timing cache",
}


@dataclass(frozen=True)
class SourceFile:
    """A file of the user's that a step read."""

    title: str
    sha256: str
    origin: str | None = None
    """The URL that it was downloaded from."""


class DatasetFiles(NamedTuple):
    samples: list[SourceFile]
    labels: list[SourceFile]


class Ancestry:
    """Reads each record once. A record that is missing or damaged raises DamagedRecordError."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = cache(store.manifest)
        self._datasets: dict[tuple[str, str], DatasetFiles] = {}

    def parents(self, step: Manifest) -> dict[str, Manifest]:
        return {role: self.manifest(record_id) for role, record_id in step.parents.items()}

    def line(self, step: Manifest) -> list[Manifest]:
        """A step and all that it descends from, each once, earliest first."""
        earlier = (each for parent in self.parents(step).values() for each in self.line(parent))
        return list({each.id: each for each in (*earlier, step)}.values())

    def sources(self, step: Manifest) -> Iterator[SourceFile]:
        """The user's files, samples and labels that the step read itself, not through its parents."""
        yield from self.files(step)
        for role in step.datasets:
            yield from chain(*self.dataset(step, role))

    def files(self, step: Manifest) -> Iterator[SourceFile]:
        """`files_of`, with their origins."""
        origins = self.store.records.get(step.details[ORIGINS]) if ORIGINS in step.details else {}
        return (replace(file, origin=origins.get(file.sha256)) for file in files_of(step))

    def dataset(self, step: Manifest, role: str) -> DatasetFiles:
        place = (step.datasets[role], role)
        if place not in self._datasets:
            self._datasets[place] = _dataset_files(self.store.records.get(step.datasets[role]), role)
        return self._datasets[place]


def _dataset_files(listing: dict[str, Any], role: str) -> DatasetFiles:
    dataset, what = listing["dataset"], "benchmark" if role == "samples" else role
    origins = listing.get(ORIGINS, {})

    def file(title: str, digest: str) -> SourceFile:
        return SourceFile(title, digest, origins.get(digest))

    samples = [
        file(f"{what} sample {'/'.join(filter(None, (dataset, port, sample_title(sample))))}", digest)
        for sample in listing["samples"]
        for port, digest in sample["files"].items()
    ]
    labels = [  # A file for all samples has a slash before its name. Any other has its sample's name.
        file(f"{what} labels " + (name[1:] if name[0] == "/" else f"of {dataset}/{name}"), digest)
        for name, digest in listing.get("labels", {}).items()
    ]
    return DatasetFiles(samples, labels)


def title_of(role: str) -> str:
    """What to call the file that a step reads or makes under a role such as `weights:model.data`."""
    kind, _, name = role.removeprefix(CHOSEN_FILE).partition(":")
    return f"{_FILES.get(kind, 'the ' + kind.replace('_', ' '))} {name}".rstrip()


def sample_title(sample: dict[str, Any]) -> str:
    """The name to show for an entry in a dataset's listing."""
    return f"{sample['name']}[{sample['row']}]" if "row" in sample else str(sample["name"])


def files_of(step: Manifest) -> Iterator[SourceFile]:
    """The user's files that a step read, other than samples."""
    for role, digest in step.files.items():
        yield SourceFile(title_of(role), digest)
    for index, library in enumerate(libraries_of(step)):
        if library.on_target:
            yield SourceFile(title_of(f"plugin:{index}"), library.sha256)


def products(step: Manifest) -> dict[str, str]:
    """The objects that a step made, and the timing caches that it read and left, by role."""
    return {role: digest for role, digest in (step.outputs | step.state).items() if role not in step.files}
