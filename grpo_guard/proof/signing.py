"""Signs a manifest as an in-toto statement in a DSSE envelope, and checks such a signature."""

import base64
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SigningError
from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined]

from grpo_guard._core.errors import InputError
from grpo_guard.proof.manifest import SIGNATURE, Problem
from grpo_guard.store.pack_contents import MANIFEST, Contents, Unreadable

SIGNER = "signer.pub"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
MIN_RSA_BITS = 2048

# Both sign without a random draw, so that a signed pack also has the same bytes each time.
PrivateKey = ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey
PublicKey = ed25519.Ed25519PublicKey | rsa.RSAPublicKey
_KINDS = f"an Ed25519 key or an RSA key of {MIN_RSA_BITS} bits or more, in PEM or OpenSSH form"


def load_private_key(path: Path, ask_passphrase: Callable[[], str]) -> PrivateKey:
    """The key in a PEM or OpenSSH file. `ask_passphrase` is called only if it is encrypted."""
    content = path.read_bytes()
    load = serialization.load_ssh_private_key if b"OPENSSH" in content else serialization.load_pem_private_key
    try:
        try:
            key = load(content, None)
        except TypeError:  # how cryptography says that the key is encrypted
            key = load(content, ask_passphrase().encode())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not a private key, or its passphrase is wrong. Signing needs {_KINDS}.") from None
    if not isinstance(key, PrivateKey) or not _strong(key.public_key()):
        raise InputError(f"{path} is not {_KINDS}. `ssh-keygen -t ed25519` makes one.")
    return key


def load_public_key(path: Path) -> PublicKey:
    """The key in a PEM or OpenSSH file."""
    key = _public_key(path.read_bytes())
    if key is None:
        raise InputError(f"{path} is not the public half of {_KINDS}.")
    return key


def public_bytes(key: PublicKey) -> bytes:
    """As a line of an OpenSSH `.pub` file."""
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH) + b"\n"


def fingerprint(key: PublicKey) -> str:
    """As `ssh-keygen -l` prints it."""
    blob = base64.b64decode(public_bytes(key).split()[1])
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def sign(manifest: bytes, key: PrivateKey) -> bytes:
    """The content of the signature's file."""
    envelope = Envelope(_statement(manifest), PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key, _library_key(key.public_key())))
    return _envelope_bytes(envelope)


def check_signature(contents: Contents, trusted: PublicKey | None) -> str | Problem:
    """The signer's fingerprint. With no trusted key, it checks against the key that the pack itself holds."""
    for name in (SIGNATURE, SIGNER):
        if name not in contents.files:
            return Problem("missing", name, "so the pack is not signed")
    try:
        key = _public_key(contents.read(SIGNER))
        stored = contents.read(SIGNATURE)
        manifest = contents.read(MANIFEST)
    except Unreadable as error:
        return Problem("changed", error.name)
    if key is None:
        return Problem("changed", SIGNER)
    if trusted and fingerprint(trusted) != fingerprint(key):
        return Problem("wrong", SIGNER, f"it is the key {fingerprint(key)}, and you gave {fingerprint(trusted)}")
    try:
        envelope = Envelope.from_dict(json.loads(stored))
        envelope.verify([_library_key(key)], threshold=1)
    except (SigningError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return Problem("changed", SIGNATURE, "the signature is not valid")
    if (envelope.payload_type, envelope.payload) != (PAYLOAD_TYPE, _statement(manifest)):
        return Problem("changed", MANIFEST, "it is not the manifest that was signed")
    # The manifest cannot list this file, so it must hold nothing but the one signature.
    is_bare = len(envelope.signatures) == 1 and not envelope.signatures[fingerprint(key)].unrecognized_fields
    if not is_bare or stored != _envelope_bytes(envelope):
        return Problem("changed", SIGNATURE)
    return fingerprint(key)


def _statement(manifest: bytes) -> bytes:
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": MANIFEST, "digest": {"sha256": hashlib.sha256(manifest).hexdigest()}}],
        "predicateType": "urn:grpo-guard:proof-pack:1",
        "predicate": {},
    }
    return json.dumps(statement, sort_keys=True).encode()


def _envelope_bytes(envelope: Envelope) -> bytes:
    return json.dumps(envelope.to_dict(), indent=2, sort_keys=True).encode() + b"\n"


def _public_key(content: bytes) -> PublicKey | None:
    load = serialization.load_pem_public_key if b"-----BEGIN" in content else serialization.load_ssh_public_key
    try:
        key = load(content.strip())
    except (ValueError, UnsupportedAlgorithm):
        return None
    if isinstance(key, PublicKey) and _strong(key):
        return key
    return None


def _strong(key: PublicKey) -> bool:
    return not isinstance(key, rsa.RSAPublicKey) or key.key_size >= MIN_RSA_BITS


def _library_key(key: PublicKey) -> SSlibKey:
    scheme = "rsa-pkcs1v15-sha256" if isinstance(key, rsa.RSAPublicKey) else "ed25519"
    return SSlibKey.from_crypto(key, fingerprint(key), scheme)
