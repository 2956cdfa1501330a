"""Small JSON documents that are replaced as things change: last results, failures, known devices."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from planforge.runtime.files import write_atomically
from planforge.store.documents import encode

Value = TypeVar("Value")
_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class Notes:
    """A folder of documents by name. Any of them can be worked out again, so a damaged one counts as none."""

    folder: Path

    def get(self, name: str) -> Any:
        try:
            return json.loads(self._path(name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def read(self, name: str, kind: type[Value]) -> Value | None:
        """One that parses may still not be what was written."""
        try:
            return _adapter(kind).validate_json(self._path(name).read_bytes())  # type: ignore[no-any-return,arg-type]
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
