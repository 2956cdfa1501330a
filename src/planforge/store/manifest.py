"""The record that a step leaves: what it read, what it made, and where its inputs came from."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

from planforge.store.documents import digest_of

CANDIDATE = "candidate:"
"""Starts the role of a parent that a step chose from its candidates as it ran."""
CHOSEN_FILE = "chosen_"
"""Starts the role of an output that a step took over from the candidate that it chose."""


def timestamp() -> str:
    """Now, in a form that sorts as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Slot(NamedTuple):
    """A step's place in a project. Names are recorded, never keyed, so renaming rebuilds nothing."""

    kind: str
    model: str
    variant: str | None = None
    target: str | None = None

    @property
    def note_name(self) -> str:
        return "+".join(part or "" for part in self)

    def __str__(self) -> str:
        path = "/".join(part for part in (self.model, self.variant, self.kind) if part)
        return f"{path} for {self.target}" if self.target else path


@dataclass(frozen=True)
class Manifest:
    """Dicts map a role, such as "onnx" or "engine", to a SHA-256, unless they say otherwise."""

    slot: Slot
    key: str
    recipe: int
    files: dict[str, str]
    """The user's files that it read: the model, its weights, plugins, an imported cache."""
    datasets: dict[str, str]
    """The record that lists the samples it read."""
    settings: dict[str, Any]
    parents: dict[str, str]
    """The manifests of the steps whose outputs it read."""
    outputs: dict[str, str]
    """The objects that it made. Later steps key on these."""
    state: dict[str, str]
    """Objects that it read or left but that no key covers: timing caches."""
    details: dict[str, str]
    """Records too long to read with every plan, such as an engine's layers."""
    facts: dict[str, Any]
    """Read these with the step's `Facts` class."""
    created: str
    seconds: float
    run: str | None
    libraries: dict[str, str]

    @cached_property
    def id(self) -> str:
        return digest_of(self)

    @property
    def needed(self) -> set[str]:
        """The roles of the parents that its key covers."""
        return {role for role in self.parents if not role.startswith(CANDIDATE)}

    @classmethod
    def from_record(cls, record_id: str, record: dict[str, Any]) -> "Manifest":
        manifest = cls(**{**record, "slot": Slot(*record["slot"])})
        manifest.__dict__["id"] = record_id  # what was stored, whatever fields later versions add
        return manifest
