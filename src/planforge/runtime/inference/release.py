"""Finding an engine, with its plugins and runtime cache, in a release folder or on its own."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Dict

from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded
from planforge.runtime.messages import Plan, Plugin

RECORD = "release.json"
FORMAT = 1

Entry = Dict[str, Any]
"""One model's part of release.json."""


def find_plan(path: Path, model: str | None = None) -> Plan:
    return find_model(path, model)[0]


def find_model(path: Path, model: str | None = None) -> tuple[Plan, Entry | None]:
    """An engine that is in no release has no entry."""
    # Links are followed once, here: `current` may be switched to another release while this one loads.
    folder = (path if path.is_dir() else path.parent).resolve()
    if path.is_dir():
        return _choose(_read_release(folder), model, folder)
    if not path.is_file():
        raise InputError(f"There is no engine file or release folder at {path}.")
    if model is not None:
        raise InputError(f"{path} is one engine. `model` chooses among those of a release folder.")
    engine = folder / path.name
    models = _read_release(folder).values() if (folder / RECORD).is_file() else ()
    return next(((plan, entry) for plan, entry in models if plan.engine == engine), (Plan(engine), None))


def _choose(models: dict[str, tuple[Plan, Entry]], model: str | None, folder: Path) -> tuple[Plan, Entry]:
    if model is None and len(models) == 1:
        return next(iter(models.values()))
    if model is None or model not in models:
        raise InputError(
            f"The release in {folder} holds {', '.join(models)}. Choose one of them with `model`."
        )
    return models[model]


def _read_release(folder: Path) -> dict[str, tuple[Plan, Entry]]:
    path = folder / RECORD
    if not path.is_file():
        raise InputError(f"{folder} has no {RECORD}. Name a release folder or an engine file.")
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
        if version == FORMAT:
            return {name: (_plan(folder, entry), entry) for name, entry in record["models"].items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Deploy or export the release again.") from error
    raise InputError(
        f"{path} has format {version}, and this planforge reads format {FORMAT}. Upgrade planforge."
    )


def _plan(folder: Path, entry: Entry) -> Plan:
    cache = entry.get("runtime_cache")
    return Plan(
        engine=folder / entry["engine"],
        plugins=tuple(
            Plugin(folder / expanded(plugin["library"]), tuple(plugin.get("register") or ()))
            for plugin in entry.get("plugins") or ()
        ),
        runtime_cache=folder / cache if cache else None,
        dla_core=entry.get("dla_core"),
    )
