"""A pack's manifest of SHA-256 hashes: writing it, and checking a pack against it."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from grpo_guard.store.files import StoreError, parse, read_json
from grpo_guard.store.run_folder import require_known_format

MANIFEST = "manifest.json"
SUMMARY = "summary.md"
RECORDS = "records"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    files: Mapping[str, str]  # path in the pack -> SHA-256
    format_version: int = FORMAT_VERSION

    def content(self) -> bytes:
        return json.dumps(asdict(self), indent=2, sort_keys=True).encode() + b"\n"


@dataclass(frozen=True)
class Verification:
    files: int
    problems: tuple[tuple[str, str], ...]  # "changed", "missing" or "added", and the path
    manifest_sha256: str | None


def write_manifest(pack: Path) -> None:
    hashes = {name: _sha256(path) or "" for name, path in _entries(pack).items()}
    (pack / MANIFEST).write_bytes(Manifest(hashes).content())


def verify(pack: Path) -> Verification:
    """Opens only the plain files that lie in the pack, never a path that the manifest names."""
    if not any(os.path.lexists(pack / name) for name in (MANIFEST, SUMMARY, RECORDS)):
        raise StoreError(f"{pack} is not a proof pack: it has no {MANIFEST}. `grpo-guard proof` builds one.")
    entries = _entries(pack)
    if MANIFEST not in entries:
        return Verification(0, (("missing", MANIFEST),), None)
    fingerprint = _sha256(entries.pop(MANIFEST))
    manifest = _read(pack / MANIFEST) if fingerprint else None
    if manifest is None:
        return Verification(0, (("changed", MANIFEST),), fingerprint)
    problems = [("changed", MANIFEST)] if hashlib.sha256(manifest.content()).hexdigest() != fingerprint else []
    for name in sorted({*entries, *manifest.files}):
        if name not in entries:
            problems.append(("missing", name))
        elif name not in manifest.files:
            problems.append(("added", name))
        elif _sha256(entries[name]) != manifest.files[name]:
            problems.append(("changed", name))
    return Verification(len(manifest.files), tuple(problems), fingerprint)


def _read(path: Path) -> Manifest | None:
    """None if it is damaged. One from a later release is an error, and no sign of tampering."""
    try:
        row = read_json(path)
    except StoreError:
        return None
    if not isinstance(row, dict) or not isinstance(row.get("format_version"), int):
        return None
    require_known_format(row, FORMAT_VERSION, path)
    try:
        return parse(Manifest, row, path)
    except StoreError:
        return None


def _entries(pack: Path) -> dict[str, Path]:
    """All but folders. A link to a folder is an entry, and is not followed."""

    def fail(error: OSError) -> None:
        raise error

    paths = (Path(root, name) for root, folders, files in os.walk(pack, onerror=fail) for name in (*folders, *files))
    return {path.relative_to(pack).as_posix(): path for path in paths if path.is_symlink() or not path.is_dir()}


def _sha256(path: Path) -> str | None:
    """None for a link, pipe or device."""
    if path.is_symlink() or not path.is_file():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
