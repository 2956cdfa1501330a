"""The base class and value types of every section of the project file."""

import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)

from planforge.runtime.files import expanded


class Settings(BaseModel):
    """A frozen section that refuses unknown keys. A field's docstring is its help in the JSON Schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _fill_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class _OneOrMore(BeforeValidator):
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        whole = handler(core_schema)
        return {"anyOf": [whole, whole["items"]]}


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", value.strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB or 4GiB")
    # GB counts as GiB, as it does in trtexec and in GPU specifications.
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _whole(value: Any) -> Any:
    if isinstance(value, bool) or "." in str(value):  # 1.000 may mean a thousand
        raise ValueError("expected a whole number, in digits alone")
    return value


def _dimensions(value: Any) -> Any:
    separator = r"\s*[xX,\N{MULTIPLICATION SIGN}]\s*"
    return re.split(separator, value.strip("() ")) if isinstance(value, str) else value


def is_url(value: Any) -> bool:
    return isinstance(value, str) and "://" in value and bool(re.match(r"\s*(\w+::)*\w[\w+.-]+://", value))


def _no_url(value: Any) -> Any:
    if is_url(value):
        raise ValueError("only a model and a dataset's files may be URLs; give a path on this machine")
    return value


def _beside_project(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character; put a path with backslashes in single quotes")
    return folder / expanded(path)


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", value):
        raise ValueError(
            f"{value!r} cannot be a name, which becomes a file name and an asset key; use up to 64 "
            "letters, digits, '_', '-' and '.', starting with a letter or digit"
        )
    return value


def hint(wrong: str, choices: Collection[str]) -> str:
    """Suggests the choice closest to a misspelt name, or lists the choices if none is close."""
    by_case = {choice.lower(): choice for choice in choices}
    for nearest in get_close_matches(wrong.lower(), by_case, n=1):
        return f"did you mean {by_case[nearest]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"


def require_among(name: str, choices: Collection[str], what: str) -> str:
    if name not in choices:
        raise ValueError(f"there is no {what} {name!r}; {hint(name, choices)}")
    return name


def _declared(what: str) -> AfterValidator:
    """Checks a name against the raw file, so that a wrong one is reported along with every other error."""

    def check(name: str, info: ValidationInfo) -> str:
        declared = (info.context or {}).get(f"{what}s")
        return name if declared is None else require_among(name, declared, what)

    return AfterValidator(check)


def also_written_as(form: Any, convert: Callable[[Any], Any]) -> BeforeValidator:
    """Annotates a value that has other spellings. `form` is all of them, for the JSON Schema."""
    return BeforeValidator(convert, json_schema_input_type=form)


def short_for(key: str, section: type[Settings], form: Any = str) -> BeforeValidator:
    """Annotates a section that may be written as the value of its `key` alone."""
    return also_written_as(section | form, lambda value: {key: value} if isinstance(value, form) else value)


AnyCase = BeforeValidator(_lowered)
"""Annotates a choice that may be typed in capitals."""
OneOrMore = _OneOrMore(_listed)
"""Annotates a list that may be typed as its only item."""

Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Least = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Size = Annotated[int, Field(gt=0), also_written_as(int | str, _bytes)]
Dimensions = Annotated[tuple[Count, ...], also_written_as(list[int] | str, _dimensions)]
LeastDimensions = Annotated[tuple[Least, ...], also_written_as(list[int] | str, _dimensions)]
LocalPath = Annotated[Path, AfterValidator(_beside_project), BeforeValidator(_no_url)]
Name = Annotated[str, AfterValidator(_name)]
DatasetName = Annotated[str, _declared("dataset")]
ModelName = Annotated[str, _declared("model")]
TargetName = Annotated[str, _declared("target")]
