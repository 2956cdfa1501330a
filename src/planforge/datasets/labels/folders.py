"""Folders that hold a label file for each picture, in the pictures' own layout."""

import os
from collections.abc import Iterable
from pathlib import Path

from planforge.datasets.sources import some_of
from planforge.runtime.errors import InputError

_NAMES_FILE = "classes.txt"  # as LabelImg and Label Studio write it


def by_stem(
    folder: Path, pictures: Iterable[str], suffixes: tuple[str, ...]
) -> tuple[dict[str, str | None], list[str]]:
    """Each picture's file or None, and the files that belong to no picture."""
    start = len(str(folder)) + 1
    found = (
        f"{parent}/{name}"
        for parent, _, names in os.walk(folder)
        for name in names
        if name.lower().endswith(suffixes) and not name.startswith(".") and name != _NAMES_FILE
    )
    present = {file[start:].rpartition(".")[0]: file for file in sorted(found)}
    files = {picture: present.get(picture.rpartition(".")[0]) for picture in pictures}
    return files, sorted(set(present.values()) - set(files.values()))


def names_file(folder: Path) -> Path | None:
    return next(
        (file for file in (folder / _NAMES_FILE, folder.parent / _NAMES_FILE) if file.is_file()), None
    )


def unmatched(folder: Path, files: Iterable[str], pictures: Iterable[str]) -> InputError:
    found = some_of(Path(file).name for file in files) or "no .txt file"
    return InputError(
        f"{folder} labels none of the pictures: it has {found}, and the dataset has {some_of(pictures)}. "
        "Each picture's labels are a YOLO .txt file or a mask of its name, in the same subfolder"
    )
