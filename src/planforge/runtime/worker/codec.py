"""Turning the runtime's dataclasses into JSON values and back.

Any dataclass in a module of the runtime can be sent, so a new request or field needs no change here. A
message cannot make the receiver import or construct anything else.
"""

from __future__ import annotations

import base64
import dataclasses
import importlib
from pathlib import Path
from typing import Any, Callable, TypeVar

T = TypeVar("T")
PACKAGE = "planforge.runtime."


def encode(value: Any) -> Any:
    """Sequences become arrays. Every JSON object is tagged, so that no user's dict can pass for a class."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {"dict": encode(list(value.items()))}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if type(value).__module__ == "numpy":
        return encode(value.tolist())
    return {"type": _name_of(type(value)), "fields": {k: encode(v) for k, v in _fields(value).items()}}


def decode(document: Any) -> Any:
    """The inverse of `encode`, with every sequence a tuple. Raises ValueError for anything else."""
    try:
        return _decode(document)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        raise ValueError(f"not a message of this version of planforge: {error!r}") from error


def substitute(value: Any, kind: type[T], change: Callable[[T], object]) -> Any:
    """A copy of `value` in which each instance of `kind`, however deep, went through `change`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (tuple, list)):
        return tuple(substitute(item, kind, change) for item in value)
    if isinstance(value, dict):
        return {key: substitute(item, kind, change) for key, item in value.items()}
    if dataclasses.is_dataclass(type(value)):
        return type(value)(**substitute(_fields(value), kind, change))
    return value


def find(value: Any, kind: type[T]) -> list[T]:
    """Each instance of `kind` in `value`."""
    found: list[T] = []
    substitute(value, kind, found.append)
    return found


def _decode(document: Any) -> Any:
    if isinstance(document, list):
        return tuple(_decode(item) for item in document)
    if not isinstance(document, dict):
        return document
    if "dict" in document:
        return dict(_decode(document["dict"]))
    if "path" in document:
        return Path(document["path"])
    if "bytes" in document:
        return base64.b64decode(document["bytes"])
    return _class_named(document["type"])(**{k: _decode(v) for k, v in document["fields"].items()})


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _name_of(kind: type) -> str:
    if not (dataclasses.is_dataclass(kind) and kind.__module__.startswith(PACKAGE)):
        raise TypeError(f"{kind.__module__}.{kind.__name__} is not a dataclass of the runtime")
    return f"{kind.__module__[len(PACKAGE) :]}.{kind.__name__}"


def _class_named(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    kind = getattr(importlib.import_module(PACKAGE + module), attribute)
    if _name_of(kind) != name:
        raise TypeError(f"{name} is defined elsewhere")
    return kind
