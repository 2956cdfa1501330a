"""The releases that a project has, and the places that each target deploys to."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from planforge.project.schema import ProjectSettings
from planforge.project.shipping import ReleaseSettings
from planforge.project.specs import Scope, targets_of
from planforge.runtime.errors import InputError
from planforge.runtime.files import expanded
from planforge.settings import require_among


def releases_of(project: ProjectSettings) -> dict[str, ReleaseSettings]:
    """The releases in the project file, and one for each model that is in none of them."""
    listed = {model for settings in project.releases.values() for model in settings.models}
    own = {model: ReleaseSettings(models=(model,)) for model in project.models if model not in listed}
    return own | project.releases


def release_targets(project: ProjectSettings, settings: ReleaseSettings) -> list[str]:
    """The targets for which all of a release's models are built."""
    built = [targets_of(project, model) for model in settings.models]
    return [target for target in project.targets if all(target in targets for targets in built)]


def require_known(project: ProjectSettings, name: str, choices: Collection[str], what: str) -> str:
    try:
        return require_among(name, list(choices), what)
    except ValueError as error:
        raise InputError(f"In {project.path} {error}") from None


def choose_target(project: ProjectSettings, target: str | None) -> str:
    """The target named, or the project's only one."""
    if target is None and len(project.targets) > 1:
        raise InputError(f"Name a target with --target: {', '.join(project.targets)}.")
    return require_known(project, target or next(iter(project.targets)), project.targets, "target")


@dataclass(frozen=True)
class Place:
    """A deployment folder on a host. It names no target, so a host keeps its history if it changes one."""

    host: str | None
    """None is this machine."""
    folder: str
    """On this machine it is relative to the project's folder if inside it, so that a project can move."""

    def __str__(self) -> str:
        return f"{self.host}:{self.folder}" if self.host else self.folder

    def path(self, project: ProjectSettings, *names: str) -> str:
        """A path under the folder, in the form that the host's worker needs."""
        home = PurePosixPath() if self.host else project.path.parent
        return str(home.joinpath(self.folder, *names))


def places_of(project: ProjectSettings, target: str, hosts: Sequence[str] = ()) -> list[Place]:
    """A target's deployment folders: all of them, or those on the hosts named."""
    section = project.targets[target]
    if section.deploy_to is None:
        raise InputError(
            f"Target {target} has nowhere to deploy to. Give it `deploy_to: FOLDER` in {project.path}."
        )
    known = section.hosts or (section.ssh,)
    for host in hosts:
        require_known(project, host, list(filter(None, known)), f"host of target {target} called")
    remote = str(PurePosixPath(section.deploy_to))
    return [
        Place(host, remote if host else _local(project, section.deploy_to))
        for host in dict.fromkeys(hosts or known)
    ]


def _local(project: ProjectSettings, folder: str) -> str:
    home = Path(os.path.normpath(project.path.parent))
    path = Path(os.path.normpath(home / expanded(folder)))
    if path.is_relative_to(os.path.normpath(project.store)):
        raise InputError(
            f"{path} is inside the store, where `gc` may delete it. Give `deploy_to` another folder."
        )
    return str(path.relative_to(home) if path.is_relative_to(home) else path)


def release_scopes(settings: ReleaseSettings, target: str) -> list[Scope]:
    """The engines that a release chooses from, by model."""
    return [
        Scope([each], list(filter(None, [settings.variant_of(each)])), [target]) for each in settings.models
    ]
