"""Ed25519 keys in PEM files, and DSSE envelopes. The libraries are imported only where a key is used."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from planforge.runtime.errors import InputError, PlanforgeError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

PASSPHRASE_VARIABLE = "PLANFORGE_KEY_PASSPHRASE"
PAYLOAD_TYPE = "application/vnd.in-toto+json"

Key = TypeVar("Key")


class OtherSignerError(PlanforgeError):
    """None of the keys given signed an envelope."""


class BrokenEnvelopeError(PlanforgeError):
    """An envelope is not what its signer wrote."""


def generate(path: Path) -> Path:
    """Write a private key that only its owner can read. Returns the path of the public key beside it."""
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    public = Path(f"{path}.pub")
    if taken := next(filter(os.path.lexists, (path, public)), None):
        raise InputError(f"{taken} already exists, and a key is never overwritten. Name another file.")
    key, passphrase = Ed25519PrivateKey.generate(), _passphrase()
    encryption = pem.BestAvailableEncryption(passphrase) if passphrase else pem.NoEncryption()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption))
    public.write_bytes(key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
    return public


def load_private_key(path: Path) -> "Ed25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    key = _load(
        path, lambda data: load_pem_private_key(data, _passphrase() if b"ENCRYPTED" in data else None)
    )
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{path} is not an Ed25519 private key in PEM form, or {PASSPHRASE_VARIABLE} does not unlock it. "
            "`planforge keygen FILE` makes one."
        )
    return key


def load_public_key(path: Path) -> "Ed25519PublicKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    key = _load(path, load_pem_public_key)
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(
            f"{path} is not an Ed25519 public key in PEM form. Name the .pub file of the signing key."
        )
    return key


def key_id(key: "Ed25519PublicKey") -> str:
    return str(_verifier(key).keyid)


def sign(statement: bytes, key: "Ed25519PrivateKey") -> dict[str, Any]:
    from securesystemslib.dsse import Envelope
    from securesystemslib.signer import CryptoSigner  # type: ignore[attr-defined]

    envelope = Envelope(statement, PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key))
    return envelope.to_dict()


def open_envelope(path: Path, keys: Sequence["Ed25519PublicKey"]) -> bytes:
    """The in-toto Statement in an envelope. Raises unless one of the keys signed it."""
    from securesystemslib.dsse import Envelope
    from securesystemslib.exceptions import Error

    try:
        envelope = Envelope.from_dict(json.loads(path.read_bytes()))
        if not envelope.signatures.keys() & set(map(key_id, keys)):
            signers = ", ".join(each[:12] for each in envelope.signatures) or "nobody"
            raise OtherSignerError(f"{path} was signed by {signers}, not by the key given")
        envelope.verify(list(map(_verifier, keys)), threshold=1)
    except (Error, ValueError, LookupError, TypeError, AttributeError):
        raise BrokenEnvelopeError(f"the signature in {path} does not hold") from None
    if envelope.payload_type != PAYLOAD_TYPE:
        raise BrokenEnvelopeError(f"{path} holds {envelope.payload_type}, not an in-toto Statement")
    return envelope.payload


def _verifier(key: "Ed25519PublicKey") -> Any:
    from securesystemslib.signer import SSlibKey  # type: ignore[attr-defined]

    return SSlibKey.from_crypto(key)


def _load(path: Path, parse: Callable[[bytes], Key]) -> Key | None:
    from cryptography.exceptions import UnsupportedAlgorithm

    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the key {path}: {error.strerror}. Correct its path.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None


def _passphrase() -> bytes | None:
    return os.fsencode(os.environ.get(PASSPHRASE_VARIABLE, "")) or None
