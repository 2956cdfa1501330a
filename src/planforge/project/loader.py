"""Finding and validating a project file, and reporting all of its errors at once."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from planforge.locations import without_credentials
from planforge.project.document import Document, Location, read_document
from planforge.project.schema import ANCHOR_PREFIX, DEFAULT_TARGET, ProjectSettings
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded
from planforge.settings import Settings, hint

FILE_NAME = "planforge.yaml"
PATH_VARIABLE = "PLANFORGE_PROJECT"
DEFAULT_STORE: Path = ProjectSettings.model_fields["store"].default


def project_path(given: Path | str | None = None) -> Path:
    path = expanded(given or os.environ.get(PATH_VARIABLE) or FILE_NAME).absolute()
    return path / FILE_NAME if path.is_dir() else path


def load_project(given: Path | str | None = None) -> ProjectSettings:
    path = project_path(given)
    if not path.is_file():
        raise InputError(
            f"There is no project file at {path}. Write one with `planforge init MODEL.onnx`, "
            "or name yours with --project."
        )
    document = read_document(path)
    if not isinstance(document.content, dict):
        raise InputError(f"{path} holds no sections such as `models:`. `planforge init` writes an example.")
    problems = list(document.problems)
    try:
        project = _validated(document.content, path)
    except ValidationError as error:
        problems += _problems(error, document)
    if problems:
        listed = [f"{path}:{line}: {message}" for line, message in sorted(set(problems))]
        raise InputError("\n".join(listed))
    return project


def project_from(content: dict[str, Any], path: Path) -> ProjectSettings:
    """Validates a project that exists only in memory, as though it were a file at `path`."""
    try:
        return _validated(content, path)
    except ValidationError as error:
        problems = {message for _, message in _problems(error, Document(content))}
        raise InputError("\n".join(sorted(problems))) from None


def _validated(content: dict[str, Any], path: Path) -> ProjectSettings:
    content = {key: value for key, value in content.items() if not key.startswith(ANCHOR_PREFIX)}
    declared = {"targets": [DEFAULT_TARGET], "datasets": [], "models": []} | {
        key: list(value) for key, value in content.items() if isinstance(value, dict)
    }
    store = content.get("store")  # URLs stand for paths in it. If it is wrong, validation says so.
    store = path.parent / expanded(store if isinstance(store, str | Path) else DEFAULT_STORE)
    places = {"folder": path.parent, "path": path, "store": store}
    return ProjectSettings.model_validate(content, context=declared | places)


def _problems(error: ValidationError, document: Document) -> Iterator[tuple[int, str]]:
    found: dict[Location, list[ErrorDetails]] = {}
    for details in error.errors(include_url=False):
        found.setdefault(_as_written(details, document.content), []).append(details)
    for location, alternatives in found.items():
        # A value that may be written in several forms fails each of them. The closest is the one meant.
        closest = max(alternatives, key=lambda details: not details["type"].endswith("_type"))
        has_closer = any(other != location and other[: len(location)] == location for other in found)
        if not (has_closer and closest["type"].endswith("_type")):
            yield document.line_of(location), _explained(closest, location)


def _as_written(details: ErrorDetails, content: Any) -> Location:
    """An error's location in the file's own keys, without the union tags that pydantic adds."""
    written: list[str | int] = []
    for part in details["loc"]:
        is_key = isinstance(content, dict) and part in content
        if is_key or (isinstance(content, list) and isinstance(part, int) and part < len(content)):
            content = content[part]
            written.append(part)
    return (*written, details["loc"][-1]) if details["type"] == "missing" else tuple(written)


def _explained(details: ErrorDetails, location: Location) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    found = details["input"]
    match details["type"]:
        case "extra_forbidden":
            message = f"unknown key; {hint(str(location[-1]), _keys_at(ProjectSettings, location[:-1]))}"
        case "missing":
            message = "this key is required; add it"
        case "value_error":
            message = str(details["ctx"]["error"])
        case "model_type" | "dict_type":
            message = f"expected a section of `key: value` lines, found {_shortened(found)}"
        case "tuple_type" | "list_type":
            message = f"expected a list such as [a, b], found {_shortened(found)}"
        case "path_type":
            message = f"expected a path, found {_shortened(found)}"
        case "too_short":
            message = "this cannot be empty; fill it in or remove the key"
        case _:
            expected = details["msg"].replace("Input should be", "expected").split(", unable to")[0]
            message = f"{expected}, found {_shortened(found)}"
    return f"{place}: {message}" if place else message


def _shortened(value: Any) -> str:
    text = "nothing" if value is None else without_credentials(repr(value))
    return text if len(text) <= 60 else text[:57] + "..."


def _keys_at(annotation: Any, location: Location) -> list[str]:
    """The keys that the schema allows at a location."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
        return _keys_at(fields.get(str(location[0])), location[1:]) if location else list(fields)
    is_index = bool(location) and isinstance(location[0], int)
    is_container = get_origin(annotation) is dict or (get_origin(annotation) is tuple and is_index)
    rest = location[1:] if is_container else location
    return [key for argument in get_args(annotation) for key in _keys_at(argument, rest)]
