"""Where things lie on the remote, and what a document from there must look like before it is believed."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, StrictBool

from planforge.steps.engine import EngineStep
from planforge.steps.registry import STEPS
from planforge.steps.timing_cache import LEFT, cache_name
from planforge.store.documents import digest_of, typed
from planforge.store.journals import LEDGER, REVOCATIONS
from planforge.store.manifest import Manifest, Slot

OBJECTS, RECORDS, JOURNALS = "objects", "records", "journals"
RESULTS, FINDINGS, ENGINES, DEVICES = "results", "findings", "engines", "devices"
"""Indexes. Each has empty files named SUBJECT/TIME-RECORD, so that writers only ever add to it."""

_POINTER = re.compile(r"(?:([0-9a-f]{64})/)?(\d{1,20})-([0-9a-f]{64})")


def pointer(subject: str, time: str, record: str) -> str:
    return f"{subject}/{re.sub('[^0-9]', '', time)[:20]}-{record}"


def pointed_at(names: Iterable[str]) -> list[tuple[str | None, str]]:
    """The subjects and records of an index's files, newest first. Any other name is ignored."""
    matches = sorted(filter(None, map(_POINTER.fullmatch, names)), key=lambda match: (match[2], match[3]))
    return [(match[1], match[3]) for match in reversed(matches)]


def engine_subjects(slot: Slot, settings: dict[str, Any]) -> list[str]:
    """The engines that share a timing cache, and those of the slot, which is all that version 0.2 lists."""
    return list(dict.fromkeys([cache_name(slot, settings), digest_of([slot, settings["device"]])]))


def pointers_to(step: Manifest) -> Iterable[tuple[str, str]]:
    """Each index that lists a step, with its name there."""
    yield RESULTS, pointer(step.key, step.created, step.id)
    if "engine" in step.parents:
        yield FINDINGS, pointer(step.parents["engine"], step.created, step.id)
    if step.slot.kind == EngineStep.kind and LEFT in step.state:
        for subject in engine_subjects(step.slot, step.settings):
            yield ENGINES, pointer(subject, step.created, step.id)


def _time(value: str) -> str:
    if datetime.fromisoformat(value).tzinfo is None:
        raise ValueError("it has no time zone")
    return value


_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
_Time = Annotated[str, AfterValidator(_time)]


class _ManifestNames(BaseModel, defer_build=True):
    slot: tuple[_Name, _Name, _Name | None, _Name | None]
    key: _Digest
    files: dict[str, _Digest]
    datasets: dict[str, _Digest]
    parents: dict[str, _Digest]
    outputs: dict[str, _Digest]
    state: dict[str, _Digest]
    details: dict[str, _Digest]
    created: _Time


class _MemberNames(BaseModel, defer_build=True):
    manifests: dict[str, _Digest]


class ReleaseContents(BaseModel, defer_build=True):
    """What a release's record refers to. The ledger checks the rest when it reads one."""

    files: dict[str, _Digest]
    """Some are objects, and the others records."""
    models: dict[str, _MemberNames]

    @property
    def manifests(self) -> set[str]:
        return {each for member in self.models.values() for each in member.manifests.values()}


class _LedgerLine(BaseModel, defer_build=True):
    event: Literal["release", "deploy", "rollback"]
    outcome: Literal["started", "done", "abandoned", "failed", "unreachable"]
    name: _Name
    target: _Name
    release: _Name
    record: _Digest | None = None
    host: str | None = None
    folder: str | None = None
    pinned: StrictBool = False
    reason: str | None = None
    run: str | None = None
    time: _Time
    by: str


class _RevocationLine(BaseModel, defer_build=True):
    sha256: _Digest
    reason: str
    steps: list[_Digest]
    time: _Time
    by: str


_LINES: dict[str, type[BaseModel]] = {LEDGER: _LedgerLine, REVOCATIONS: _RevocationLine}


def is_entry(journal: str, entry: dict[str, Any]) -> bool:
    try:
        _LINES[journal].model_validate(entry)
    except ValueError:
        return False
    return True


def manifest_from(record_id: str, record: Any) -> Manifest:
    """Raises ValueError unless it is a manifest whose names are all safe to use as file names."""
    _ManifestNames.model_validate(record)
    typed(Manifest, record)
    try:
        manifest = Manifest.from_record(record_id, record)
        STEPS[manifest.slot.kind].facts.of(manifest)
    except (TypeError, KeyError) as error:  # a later planforge added a field, or a step
        raise ValueError(str(error)) from None
    return manifest


def records_of(step: Manifest) -> set[str]:
    """The records that a step refers to, other than manifests."""
    return {*step.datasets.values(), *step.details.values()}
