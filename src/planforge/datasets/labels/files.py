"""Which files hold a dataset's labels. The planner hashes them, so none is parsed here."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from planforge.datasets.formats import PICTURES
from planforge.datasets.labels.data_yaml import YoloSplit, read_data_yaml
from planforge.datasets.settings import DatasetSettings
from planforge.datasets.sources import counted, read_source, some_of
from planforge.runtime.errors import InputError

LabelFormat = Literal["COCO JSON", "YOLO files", "data.yaml", "masks", "CoNLL"]

_IN_FOLDERS: dict[LabelFormat, tuple[str, ...]] = {"YOLO files": (".txt",), "masks": PICTURES.suffixes}
NAMES_FILE = "classes.txt"  # as LabelImg and Label Studio write it


@dataclass(frozen=True)
class LabelFiles:
    format: LabelFormat
    path: Path
    """As the project file names it."""
    by_sample: Mapping[str, str] = field(default_factory=dict)
    """The file of each sample that has one of its own."""
    shared: tuple[Path, ...] = ()
    """The files that concern all samples."""
    split: str = ""
    tags: tuple[str, ...] = ()
    """Those that a CoNLL file uses."""
    unmatched: tuple[str, ...] = ()
    """The files that belong to no picture of the whole dataset. Empty where a list picks the pictures."""

    @property
    def warnings(self) -> list[str]:
        if not self.unmatched:
            return []
        return [
            f"there is no picture for {counted(len(self.unmatched), 'label files')} of {self.path.name} "
            f"({some_of(Path(file).name for file in self.unmatched)}). Give each its picture's name and "
            "subfolder, or remove it"
        ]

    @property
    def by_name(self) -> dict[str, str]:
        """Every file, under a name that survives a move."""
        return {f"/{file.name}": str(file) for file in self.shared} | dict(self.by_sample)

    @property
    def is_empty(self) -> bool:
        return self.format == "data.yaml" and not self.by_sample


def find_labels(settings: DatasetSettings, samples: Collection[str]) -> LabelFiles | None:
    """The label files of the samples with these names."""
    if path := settings.data_yaml:
        return _of_split(read_data_yaml(path, settings.split), settings.split, samples)
    if not (path := settings.labels):
        return None
    if not path.exists():
        raise InputError(f"the labels {path} do not exist; put them there, or correct `labels`")
    if not path.is_dir():
        return LabelFiles("COCO JSON", path, shared=(path,))
    for kind, suffixes in _IN_FOLDERS.items():
        files = _by_stem(path, suffixes)
        own = {name: file for name in samples if (file := files.get(_stem(name)))}
        if own and (kind == "YOLO files" or path != settings.path):
            names = [file for file in (path / NAMES_FILE, path.parent / NAMES_FILE) if file.is_file()]
            unmatched = _unmatched(files, settings) if len(own) < len(files) else ()
            return LabelFiles(kind, path, own, tuple(names[:1]), unmatched=unmatched)
    others = _by_stem(path, (".txt", ".json", ".xml", *PICTURES.suffixes)).values()
    raise InputError(
        f"{path} labels none of the pictures: it has "
        f"{some_of(Path(file).name for file in others) or 'no .txt file'}, and the dataset has "
        f"{some_of(samples)}. Each picture's labels are a YOLO .txt file or a mask of its name, in the same "
        "subfolder"
    )


def _of_split(split: YoloSplit, name: str, samples: Iterable[str]) -> LabelFiles:
    own = {sample: file for sample in samples if (file := split.label_files.get(sample))}
    present = {file for folder in split.label_folders for file in _by_stem(folder, (".txt",)).values()}
    unmatched = tuple(sorted(present.difference(split.label_files.values())))
    return LabelFiles("data.yaml", split.path, own, (split.path,), name, unmatched=unmatched)


def _unmatched(files: Mapping[str, str], settings: DatasetSettings) -> tuple[str, ...]:
    """A picture counts even if `share` or `samples` passes over it."""
    if not (isinstance(settings.path, Path) and settings.path.is_dir()):
        return ()
    stems = set(map(_stem, read_source(settings.path).files))
    return tuple(file for stem, file in files.items() if stem not in stems)


def _by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, str]:
    """A folder's files, by their paths within it less the suffix."""
    found = (
        f"{parent}/{name}"
        for parent, _, names in os.walk(folder)
        for name in names
        if name.lower().endswith(suffixes) and not name.startswith(".") and name != NAMES_FILE
    )
    start = len(str(folder)) + 1
    return {_stem(file[start:]): file for file in sorted(found)}


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
