"""A model's `task` and class names as release.json holds them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from planforge.runtime.decoding.heads import class_names
from planforge.store.manifest import Manifest
from planforge.tasks.settings import TaskSettings

TaskRecord = dict[str, Any]


def task_record(task: TaskSettings | None, home: Path) -> TaskRecord | None:
    """As the project file in `home` would have it, with the defaults that apply to its type filled in.

    `in_engine` is there only if it is set, since a release's ID covers this record.
    """
    if not task:
        return None
    record: TaskRecord = task.model_dump(mode="json", exclude_defaults=True)
    if task.decode:
        record["decode"] = f"{os.path.relpath(task.decode.file, home)}:{task.decode.name}"
    for name, value in task.model_dump(mode="json", exclude={*record, "in_engine"}).items():
        with suppress(ValidationError):  # a setting of another type of task
            TaskSettings.model_validate(record | {name: value})
            record[name] = value
    return record


def task_from_record(record: TaskRecord, home: Path) -> TaskSettings:
    return TaskSettings.model_validate(record, context={"folder": home})


def class_names_of(task: TaskRecord | None, metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Those of the task, which has taken the metadata's if they fit. With no task, the metadata's."""
    names = task.get("classes") if task else class_names(metadata)
    if not isinstance(names, list | tuple):
        return ()
    return tuple(name.encode(errors="replace").decode() for name in names)  # a literal may hold a surrogate


def decode_digests(check: Manifest) -> list[str]:
    """The digests of the `decode` function's file and its modules, as an accuracy check read them."""
    return sorted(digest for role, digest in check.files.items() if role.startswith("decode"))
