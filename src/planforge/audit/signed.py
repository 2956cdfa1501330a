"""Auditing release folders by their signatures alone, with no store at hand."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from planforge.audit.findings import Finding, Verdict, foreign
from planforge.lineage.summary import Lineage
from planforge.releases.release import ENVELOPE, STATEMENT
from planforge.releases.signing import envelopes
from planforge.runtime.deploy.inventory import Inventory, Scan, ScannedFile
from planforge.runtime.errors import InputError
from planforge.runtime.files import sha256
from planforge.runtime.tensorrt.header import PlanHeader

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

_SIGNED = "it is as its signer released it; only the store knows whether it is stale or revoked"


@dataclass(frozen=True)
class _Attested:
    """What a folder's envelope vouches for or, with `doubt`, why it vouches for nothing."""

    release: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    lineage: dict[str, Lineage] = field(default_factory=dict)
    doubt: dict[Verdict, list[str]] = field(default_factory=dict)


def audit_signed(paths: Sequence[str], key_files: Sequence[Path]) -> list[Finding]:
    keys = [envelopes.load_public_key(path) for path in key_files]
    inventory = Scan(tuple(paths)).here()
    if inventory.absent:
        raise InputError(f"There is no file or folder {inventory.absent[0]}. Name a release folder.")
    findings = [finding for folder in inventory.claims for finding in _judge(Path(folder), inventory, keys)]
    if not findings:
        raise InputError(f"There is no release or engine in {', '.join(paths)}. Name a release folder.")
    return findings


def _judge(folder: Path, inventory: Inventory, keys: Sequence["Ed25519PublicKey"]) -> Iterator[Finding]:
    attested = _attested(folder, keys)
    files = {Path(real).name: file for real, file in inventory.files.items() if Path(real).parent == folder}
    for name in attested.files.keys() - files.keys():
        # The scan skips a release's other files if its release.json is gone.
        if (folder / name).is_file() and inventory.covers(str(folder / name)):
            files[name] = ScannedFile(str(folder / name), sha256(folder / name), PlanHeader(), False)
    for name, file in files.items():
        evidence, signed = attested.doubt, attested.files.get(name)
        if signed and signed != file.sha256:
            found = (file.sha256 or "unreadable")[:12]
            evidence = {"modified": [f"{signed[:12]} was signed, and the file is {found}"]}
        elif name not in attested.lineage and (signed or not file.is_engine):
            continue
        elif signed:
            evidence = {"current": [_SIGNED]}
        elif not evidence:
            evidence = {"unknown": ["the signature does not cover it", foreign(file)]}
        lineage = attested.lineage.get(name, {}) if signed == file.sha256 else {}
        yield Finding.of(file, None, evidence, lineage, attested.release)
    for name in attested.files:
        if name not in files and inventory.covers(path := str(folder / name)):
            reasons = ["it was signed, and is not there"]
            yield Finding(path, None, "missing", reasons, release=attested.release)


def _attested(folder: Path, keys: Sequence["Ed25519PublicKey"]) -> _Attested:
    if not (folder / ENVELOPE).is_file():
        return _Attested(doubt={"unknown": [f"it is not signed: there is no {ENVELOPE} beside it"]})
    try:
        payload = envelopes.open_envelope(folder / ENVELOPE, keys)
        statement = json.loads(payload)
        build = statement["predicate"]["buildDefinition"]
        name = build["externalParameters"]["release"]
        release_id = statement["predicate"]["runDetails"]["metadata"]["invocationId"]
        files = {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
        return _Attested(
            f"{name}@{release_id}",
            files | {STATEMENT: hashlib.sha256(payload).hexdigest()},
            build["internalParameters"]["lineage"],
        )
    except envelopes.BrokenEnvelopeError as error:
        return _Attested(doubt={"modified": [str(error)]})
    except envelopes.OtherSignerError as error:
        return _Attested(doubt={"unknown": [str(error)]})
    except (ValueError, LookupError, TypeError):
        return _Attested(
            doubt={"unknown": [f"{folder / ENVELOPE} is signed, but does not describe a planforge release"]}
        )
