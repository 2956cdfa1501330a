"""Finding a model's plugin libraries for a target."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from planforge.project.model import OnTarget, PluginSettings
from planforge.project.schema import ProjectSettings
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded
from planforge.runtime.messages import Plugin
from planforge.sources.files import Sources
from planforge.targets.devices import KnownDevice

USUAL_FOLDERS = (".", "build", "lib", "plugins", "plugins/build")


@dataclass(frozen=True)
class Library:
    """A plugin library as a step's key has it: by its contents, not by its path."""

    sha256: str
    symbols: tuple[str, ...]
    on_target: bool


def files_on_target(project: ProjectSettings, target: str) -> tuple[str, ...]:
    """The libraries that a target holds itself, and so must hash itself."""
    chosen = (_for_target(plugin, target) for model in project.models.values() for plugin in model.plugins)
    return tuple(sorted({library.on_target for library in chosen if isinstance(library, OnTarget)}))


def find_library(project: ProjectSettings, settings: PluginSettings, target: str) -> Path | str:
    """A plugin's library for a target: a `Path` on this machine, or a `str` for a path on the target."""
    chosen = _for_target(settings, target)
    if chosen is None:
        raise InputError(f"a plugin has no `library` for target {target}; add one, or leave that target out")
    if isinstance(chosen, OnTarget):
        return chosen.on_target
    return find_here(chosen, project.path.parent, settings.search_paths)


def find_here(library: str, home: Path, search_paths: Sequence[Path] = ()) -> Path:
    """Find a library on this machine. A bare file name is also looked for in the usual folders."""
    name = expanded(library)
    folders = [home, *search_paths]
    if len(name.parts) == 1:
        folders += [home / usual for usual in USUAL_FOLDERS]
        folders += [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
        folders += [Path("/usr/local/lib")]
    candidates = list(dict.fromkeys(folder / name for folder in folders))
    for candidate in candidates:
        if candidate.is_file():
            return candidate.absolute()
    raise InputError(
        f"the plugin library {library} is in none of {', '.join(str(path.parent) for path in candidates)}; "
        "build it, or correct its path"
    )


def library_of(
    location: Path | str, settings: PluginSettings, sources: Sources, device: KnownDevice
) -> tuple[Library, Plugin]:
    here = isinstance(location, Path)
    digest = sources.file(location, "the plugin library").sha256 if here else device.files.get(str(location))
    if digest is None:
        raise InputError(
            f"the plugin library {location} was not on the target when that was last reached; "
            "put it there, or correct `on_target`"
        )
    return Library(digest, settings.symbols, not here), Plugin(location, settings.symbols)


def _for_target(settings: PluginSettings, target: str) -> str | OnTarget | None:
    return settings.library.get(target) if isinstance(settings.library, dict) else settings.library
