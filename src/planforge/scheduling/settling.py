"""Telling a file that is still being copied, or a folder that is still being filled, from a finished one."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from planforge.datasets.listing import sources_of
from planforge.datasets.settings import DatasetSettings
from planforge.project.schema import ProjectSettings
from planforge.runtime.errors import InputError
from planforge.steps.core.step import Step


class Settling:
    """Finds inputs that changed lately. Take `now` before planning, so settled files are as hashed."""

    def __init__(self, project: ProjectSettings, now: float) -> None:
        self._project = project
        self._settled_before = now - project.watch.settle
        self._datasets: dict[str, str | None] = {}

    def unsettled(self, steps: Iterable[Step]) -> str | None:
        """An input of these steps that changed within `watch.settle` seconds, if there is one."""
        for step in steps:
            found = self._changed_lately(file.path for file in step.files.values())
            for selection in step.datasets.values():
                picked = [*selection.files, *(file.path for file in selection.label_files.values())]
                found = found or self._in_dataset(selection.dataset, picked)
            if found:
                return found
        return self._changed_lately([str(self._project.path)])

    def _in_dataset(self, name: str, picked: Iterable[str]) -> str | None:
        if name not in self._datasets:
            # Check all files, since a new one changes the selection. Expected outputs are not a dataset.
            settings = self._project.datasets.get(name)
            try:
                paths = chain(_everything_in(settings), picked) if settings else picked
                self._datasets[name] = self._changed_lately(paths)
            except InputError:
                self._datasets[name] = f"dataset {name}"
        return self._datasets[name]

    def _changed_lately(self, paths: Iterable[str]) -> str | None:
        for path in paths:
            try:
                # Not the modification time, which `cp -p`, rsync and tar set back.
                if os.stat(path).st_ctime > self._settled_before:  # noqa: PTH116
                    return path
            except OSError:
                continue  # a list file may name absent files, and a deletion shows in the folder's time
        return None


def _everything_in(settings: DatasetSettings) -> Iterator[str]:
    """A dataset's folders, then its files, so that a copy in progress is found with few stats."""
    for source in sources_of(settings).values():
        yield str(root := source.path)
        if not source.listed:
            leaves = {name.rpartition("/")[0] for name in source.files} | source.folders
            folders = {folder for leaf in leaves for folder in (Path(leaf), *Path(leaf).parents)}
            yield from (str(root / folder) for folder in folders)
        yield from source.files.values()
