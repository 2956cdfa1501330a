"""The two typed parts of a step's manifest: the settings that it ran with, and the facts that it found."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from planforge.accuracy.settings import AccuracySettings
from planforge.datasets.inputs import Input
from planforge.runtime.messages import Fingerprint, Plugin
from planforge.sources.plugins import Library
from planforge.store.documents import plain, typed
from planforge.store.manifest import Manifest
from planforge.tasks.settings import TaskSettings


class Facts(BaseModel, frozen=True, defer_build=True):
    """Only the fields that were set are stored. A new field needs a default, since old manifests lack it."""

    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls.model_validate(manifest.facts)

    def stored(self) -> dict[str, Any]:
        return dict(plain(self.model_dump(exclude_unset=True)))

    @property
    def outcome(self) -> str | None:
        """A word or two to go beside the step's name in a lineage."""
        return None


class CheckFacts(Facts, frozen=True):
    """The result of a step that passes or fails."""

    verdict: Literal["pass", "fail"] | None
    """None if nothing could be checked."""
    failures: tuple[str, ...]

    @property
    def outcome(self) -> str:
        return self.verdict or "not judged"


class StepConfig(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """Every field is part of the key, unless it has `exclude`. A new field needs a default."""

    revisions: tuple[str, ...] = ()


class DeviceConfig(StepConfig, frozen=True):
    """The settings of a step that a target's worker takes part in."""

    device: Fingerprint
    libraries: tuple[Library, ...]
    plugins: tuple[Plugin, ...] = Field(default=(), exclude=True)
    """Where each of `libraries` lies."""


class AccuracyBudget(BaseModel, frozen=True, defer_build=True):
    """What outputs are judged by, and how samples become inputs."""

    accuracy: AccuracySettings
    inputs: tuple[Input, ...]
    task: TaskSettings | None = None


# Stored settings have no paths, so a config with a user's function cannot be read back whole.


def revisions_of(step: Manifest) -> set[str]:
    return set(step.settings.get("revisions", ()))


def libraries_of(step: Manifest) -> list[Library]:
    return typed(list[Library], step.settings.get("libraries", ()))


def inputs_of(step: Manifest) -> list[Input]:
    """How a step fed the model. Each has its `image` spelled out, even one that takes arrays."""
    return typed(list[Input], (step.settings.get("budget") or step.settings)["inputs"])
