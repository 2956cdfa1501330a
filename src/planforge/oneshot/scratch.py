"""A project that lasts for one call, with a store of its own."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from planforge.planning.planner import Planner
from planforge.project.loader import FILE_NAME, project_from
from planforge.project.schema import DEFAULT_TARGET
from planforge.runtime.errors import InputError

Section = dict[str, Any]

TARGET = DEFAULT_TARGET


@contextmanager
def scratch_project(target: Section, models: Section, datasets: Section | None = None) -> Iterator[Planner]:
    """A planner for a temporary project with these sections. Paths are relative to the working folder."""
    with tempfile.TemporaryDirectory(prefix="planforge-") as store:
        content = {"store": store, "targets": {TARGET: target}, "datasets": datasets or {}, "models": models}
        yield Planner(project_from(content, Path.cwd() / FILE_NAME))


def given(**settings: Any) -> Section:
    """A project file's section with these settings, leaving out those that are None or empty."""
    return {name: value for name, value in settings.items() if value not in (None, (), [], {})}


def require_writable(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Before a long build, refuse outputs that cannot be written or would overwrite an input."""
    read, written = set(map(Path.resolve, inputs)), set()
    for output in outputs:
        if output.resolve() in read:
            raise InputError(f"{output} is one of the inputs and would be overwritten. Name another output.")
        if output.resolve() in written:
            raise InputError(f"{output} would be written twice. Give each output a name of its own.")
        written.add(output.resolve())
        if output.is_dir():
            raise InputError(f"{output} is a folder. Name the file to write.")
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
        except OSError as error:
            raise InputError(f"{output} cannot be written: {error.strerror}. Name another place.") from None


def models_files(planner: Planner) -> Iterator[Path]:
    for name, model in planner.project.models.items():
        yield from (Path(file.path) for file in planner.sources.model(name).files.values())
        if model.calibration and model.calibration.cache:
            yield model.calibration.cache
