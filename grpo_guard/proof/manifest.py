"""A pack's manifest of SHA-256 hashes: writing it, and checking a pack's files against it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grpo_guard.store.files import require_known_format
from grpo_guard.store.pack_contents import MANIFEST, Contents, Unreadable, unportable

FORMAT_VERSION = 2
SIGNATURE = "manifest.dsse.json"  # it signs the manifest, which therefore cannot list it


@dataclass(frozen=True)
class Problem:
    """One thing that is amiss with a file of a pack."""

    # "wrong" is a file that matches the manifest, but not what the records or the key give.
    kind: Literal["changed", "missing", "added", "unreadable", "wrong"]
    name: str
    detail: str = ""


def listed_names(contents: Contents) -> list[str]:
    """The files that the manifest must list."""
    return sorted(set(contents.files) - {MANIFEST, SIGNATURE})


def manifest_of(hashes: Mapping[str, str | None], format_version: int = FORMAT_VERSION) -> bytes:
    """The checksum tells a damaged manifest from a damaged file. It is no defence: anyone can compute it."""
    checksum = hashlib.sha256(json.dumps([format_version, hashes], sort_keys=True).encode()).hexdigest()
    document = {"format_version": format_version, "files": hashes, "checksum": checksum}
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def format_of(contents: Contents) -> int:
    """The format of a pack whose manifest `check_files` could read."""
    return int(json.loads(contents.read(MANIFEST))["format_version"])


def check_files(contents: Contents) -> list[Problem] | None:
    """None if the manifest cannot be read. It opens what lies in the pack, never a path that the manifest names."""
    try:
        stored = contents.read(MANIFEST)
    except Unreadable:
        return None
    try:
        row = json.loads(stored)
        version = row["format_version"]
        hashes = row["files"]
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    if type(version) is not int or version < 1:
        return None
    require_known_format(row, FORMAT_VERSION, Path(MANIFEST))
    if not isinstance(hashes, dict) or not all(isinstance(value, str) for value in hashes.values()):
        return None
    problems = []
    if stored != manifest_of(hashes, version):
        problems.append(Problem("changed", MANIFEST))
    misnamed = unportable(contents.files)
    for name in sorted({*listed_names(contents), *hashes}):
        if name not in contents.files:
            problems.append(Problem("missing", name))
        elif name not in hashes:
            problems.append(Problem("added", name))
        elif contents.sha256(name) != hashes[name]:
            problems.append(Problem("changed", name))
        elif name in misnamed:
            problems.append(Problem("wrong", name, "unpacked, it could take another file's place"))
    return problems
