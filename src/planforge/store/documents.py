"""Writing JSON so that equal values have equal digests, and folders of small JSON documents."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from planforge.runtime.files import write_atomically

Value = TypeVar("Value")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def plain(value: Any) -> Any:
    """Settings, dataclasses and tuples as the dicts and lists that reading them back would give."""
    return to_jsonable_python(value, inf_nan_mode="strings")


def typed(kind: type[Value], value: Any) -> Value:
    """The reverse of `plain`."""
    return cast(Value, _adapter(kind).validate_python(value))


def encode(value: Any) -> bytes:
    return json.dumps(value, default=plain, sort_keys=True, separators=(",", ":")).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(encode(value)).hexdigest()


@dataclass(frozen=True)
class Notes:
    """Replaceable JSON documents by name. Each can be worked out again, so a damaged one counts as none."""

    folder: Path

    def get(self, name: str) -> Any:
        try:
            return json.loads(self._path(name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def read(self, name: str, kind: type[Value]) -> Value | None:
        """The document as a `kind`, or None if it is missing or does not fit that type."""
        try:
            return cast(Value, _adapter(kind).validate_json(self._path(name).read_bytes()))
        except (FileNotFoundError, ValidationError):
            return None

    def put(self, name: str, value: Any) -> None:
        write_atomically(self._path(name), encode(value))

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"
