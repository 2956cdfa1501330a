"""A model's `task` as release.json holds it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from planforge.store.manifest import Manifest
from planforge.tasks.settings import TaskSettings

TaskRecord = dict[str, Any]


def task_record(task: TaskSettings | None, home: Path) -> TaskRecord | None:
    """As the project file in `home` would have it, with the defaults that apply to its type filled in."""
    if not task:
        return None
    record: TaskRecord = task.model_dump(mode="json", exclude_defaults=True)
    if task.decode:
        record["decode"] = f"{os.path.relpath(task.decode.file, home)}:{task.decode.name}"
    for name, value in task.model_dump(mode="json", exclude=set(record)).items():
        with suppress(ValidationError):  # a setting of another type of task
            TaskSettings.model_validate(record | {name: value})
            record[name] = value
    return record


def task_from_record(record: TaskRecord, home: Path) -> TaskSettings:
    return TaskSettings.model_validate(record, context={"folder": home})


def decode_digests(check: Manifest) -> list[str]:
    """The digests of the `decode` function's file and its modules, as an accuracy check read them."""
    return sorted(digest for role, digest in check.files.items() if role.startswith("decode"))
