"""What an audit says of one file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from planforge.lineage.summary import Lineage
from planforge.runtime.deploy.inventory import ScannedFile
from planforge.runtime.errors import InputError

Verdict = Literal[
    "unreachable", "missing", "modified", "revoked", "incompatible", "unknown", "stale", "current"
]

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
"""Worst first. A file gets the first that applies."""
FAILING = VERDICTS[:-2]


@dataclass(frozen=True)
class Finding:
    path: str
    host: str | None
    verdict: Verdict
    reasons: list[str]
    lineage: Lineage = field(default_factory=Lineage)
    sha256: str | None = None
    release: str | None = None
    """The release that should be at this path, as NAME@ID."""
    header: dict[str, Any] | None = None
    """The runtime, version and metadata in the engine's header."""

    @classmethod
    def of(
        cls,
        file: ScannedFile,
        host: str | None,
        evidence: Mapping[Verdict, Sequence[str]],
        lineage: Lineage,
        release: str | None,
    ) -> "Finding":
        """`evidence` has the reasons for each verdict. The worst verdict wins, and all reasons are kept."""
        verdicts = [verdict for verdict in VERDICTS if evidence.get(verdict)] or ["current"]
        reasons = list(dict.fromkeys(reason for verdict in verdicts for reason in evidence.get(verdict, ())))
        header = file.header
        told = {"runtime": header.runtime, "version": header.version, "metadata": header.metadata}
        shown = told if file.is_engine else None
        return cls(file.path, host, verdicts[0], reasons, lineage, file.sha256, release, shown)

    def noting(self, reason: str) -> "Finding":
        return replace(self, reasons=[*self.reasons, reason])


def foreign(file: ScannedFile) -> str:
    """What the header tells of an engine that has no record."""
    if file.sha256 is None:
        return "it cannot be read; check that it is a plain file, and its permissions"
    if file.header.runtime is None:
        return "its header is that of no known TensorRT"
    prefixed = ", behind a JSON prefix as Ultralytics writes one" if file.header.metadata is not None else ""
    return f"its header says {file.header}{prefixed}"


def failing(words: Iterable[str]) -> tuple[Verdict, ...]:
    """The verdicts that `--fail-on` names."""
    named = {word.strip().lower() for each in words for word in each.split(",")}
    if wrong := named - {*VERDICTS, "none"}:
        raise InputError(f"{min(wrong)!r} is not a verdict. Choose from {', '.join(VERDICTS)}, or none.")
    return tuple(verdict for verdict in VERDICTS if verdict in named) if named else FAILING
