"""Remembering that a step failed, so that `status` can say why and nothing retries it for ever."""

from contextlib import suppress
from dataclasses import dataclass

from planforge.runtime.errors import PlanforgeError, UnreachableError
from planforge.store.manifest import Slot
from planforge.store.store import Store


class TransientError(PlanforgeError):
    """A failure that says nothing about the step itself, such as a full disk."""


@dataclass(frozen=True)
class Failure:
    message: str
    exit_status: int = 1
    passing: bool = False
    """Whether the same key may well succeed next time."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, PlanforgeError):
            return cls(str(error), error.exit_status, isinstance(error, TransientError | UnreachableError))
        return cls(f"planforge itself failed with {error!r}; the run in `planforge ui` has the traceback")


@dataclass(frozen=True)
class _FailureNote:
    key: str
    failure: Failure


class Failures:
    def __init__(self, store: Store) -> None:
        self._notes = store.notes("failures")

    def get(self, slot: Slot, key: str) -> Failure | None:
        note = self._notes.read(slot.note_name, _FailureNote)
        return note.failure if note and note.key == key else None

    def put(self, slot: Slot, key: str, failure: Failure) -> None:
        with suppress(OSError):  # the failure may be that the disk is full
            self._notes.put(slot.note_name, _FailureNote(key, failure))

    def clear(self, slot: Slot) -> None:
        self._notes.drop(slot.note_name)
