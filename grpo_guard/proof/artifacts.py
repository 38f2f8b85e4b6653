"""Hashes of a checkpoint or a dataset, which stay outside the pack."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from grpo_guard._core.errors import InputError
from grpo_guard.proof.format1.schema import Artifact
from grpo_guard.store.checkpoints import GUARD_STATE, TRAINER_STATE
from grpo_guard.store.files import read_json
from grpo_guard.store.pack_contents import sha256_of

_MAX_NAMED = 5


def hash_artifact(path: Path) -> Artifact:
    """A folder's hash is that of its `sha256sum` listing, sorted by path. Hidden files are tools' caches."""
    if path.is_file():
        return Artifact(path.name, _sha256(path), path.stat().st_size, {})
    files = sorted(_files(path)) if path.is_dir() else []
    if not files:
        raise InputError(f"{path} is not a file, or a folder that holds one.")
    hashes = {}
    listing = hashlib.sha256()
    size = 0
    for name, file in files:
        hashes[name] = _sha256(file)
        listing.update(os.fsencode(f"{hashes[name]}  {name}\n"))
        size += file.stat().st_size
    return Artifact(path.resolve().name, listing.hexdigest(), size, hashes)


def hash_checkpoint(path: Path) -> Artifact:
    """With the step and the run that it names, if a trainer and the guard saved it."""
    artifact = hash_artifact(path)
    with suppress(InputError, KeyError, TypeError, ValueError):
        artifact = replace(artifact, step=int(read_json(path / TRAINER_STATE)["global_step"]))
    with suppress(InputError, KeyError, TypeError):
        folder = read_json(path / GUARD_STATE)["bookmark"]["folder"]
        artifact = replace(artifact, run_id=PureWindowsPath(folder).name)  # which splits at either slash
    return artifact


def differences(packed: Artifact, copy: Artifact) -> str:
    """For the end of a message: some of the files in which two folders differ."""
    if not packed.files or not copy.files:
        return ""
    names = sorted(name for name in {*packed.files, *copy.files} if packed.files.get(name) != copy.files.get(name))
    if not names:
        return ""
    return f" (see {', '.join(names[:_MAX_NAMED])})"


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    """A link to a file counts as that file, since a model hub's cache is made of them."""

    def fail(error: OSError) -> None:
        raise error

    for root, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in (*folders, *names):
            if name.startswith("."):
                continue
            path = Path(root, name)
            if path.is_file():
                yield path.relative_to(folder).as_posix(), path
            elif path.is_symlink() or not path.is_dir():
                raise InputError(f"{path} cannot be hashed: it is a broken link, a link to a folder, or a device.")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return sha256_of(file)
