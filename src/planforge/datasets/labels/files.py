"""Which files hold a dataset's labels. The planner hashes them, so none is parsed here."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from planforge.datasets.formats import PICTURES
from planforge.datasets.labels.data_yaml import read_data_yaml
from planforge.datasets.labels.folders import by_stem, names_file, unmatched
from planforge.datasets.settings import DatasetSettings
from planforge.runtime.errors import InputError

LabelFormat = Literal["COCO JSON", "YOLO files", "data.yaml", "masks", "CoNLL"]

_IN_FOLDERS: dict[LabelFormat, tuple[str, ...]] = {"YOLO files": (".txt",), "masks": PICTURES.suffixes}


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
        found = read_data_yaml(path, settings.split).label_files
        return LabelFiles("data.yaml", path, _present(found, samples), (path,), settings.split)
    if not (path := settings.labels):
        return None
    if not path.exists():
        raise InputError(f"the labels {path} do not exist; put them there, or correct `labels`")
    if not path.is_dir():
        return LabelFiles("COCO JSON", path, shared=(path,))
    for kind, suffixes in _IN_FOLDERS.items():
        files, _ = by_stem(path, samples, suffixes)
        if any(files.values()) and (kind == "YOLO files" or path != settings.path):
            names = names_file(path)
            return LabelFiles(kind, path, _present(files, samples), (names,) if names else ())
    raise unmatched(path, by_stem(path, (), (".txt", ".json", ".xml", *PICTURES.suffixes))[1], samples)


def _present(files: Mapping[str, str | None], samples: Iterable[str]) -> dict[str, str]:
    return {name: file for name in samples if (file := files.get(name))}
