"""Tells whether the files of a checkpoint are still those beside which the guard saved its state."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard.store.checkpoints import GUARD_STATE, TRAINER_STATE
from grpo_guard.store.files import read_json

_SAMPLE_BYTES = 65_536
# Ours, the one that users edit, and those that other ranks may still be writing.
_NOT_STAMPED = (GUARD_STATE, TRAINER_STATE, "metadata.json", "rng_state", ".")


@dataclass(frozen=True)
class Stamp:
    """What a checkpoint was like when it had just been saved."""

    file: str  # its largest
    content: str  # a hash of that file's size and of a few samples
    written_ns: int  # when that file was written. The guard's state is given the same time.
    log: str | None = None  # a hash of what the trainer had logged


def stamp_of(checkpoint: Path) -> Stamp | None:
    """None for a checkpoint that has no file to know it by."""
    files = [path for path in checkpoint.glob("*") if path.is_file() and not path.name.startswith(_NOT_STAMPED)]
    if not files:
        return None
    largest = max(sorted(files), key=lambda path: path.stat().st_size)
    return Stamp(largest.name, _sampled_hash(largest), largest.stat().st_mtime_ns, _log_hash(checkpoint))


def is_overwritten(checkpoint: Path, stamp: Stamp | None) -> bool:
    """A checkpoint that was copied, or has lost a file, is still the same. One without a stamp is known by its log."""
    if stamp is None:
        losses = [row for row in _log(checkpoint) or () if isinstance(row, dict) and "loss" in row]
        return bool(losses) and not any("guard/verdict" in row for row in losses)
    if _log_hash(checkpoint) not in (None, stamp.log):
        return True
    path = checkpoint / stamp.file
    if not path.is_file():
        return False
    # A run with the same seed writes the same bytes. Unlike a copy, it changes the time of one file and not the other.
    is_in_place = (checkpoint / GUARD_STATE).stat().st_mtime_ns == stamp.written_ns
    return (is_in_place and path.stat().st_mtime_ns != stamp.written_ns) or _sampled_hash(path) != stamp.content


def _sampled_hash(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _log(checkpoint: Path) -> list[object] | None:
    with suppress(InputError, KeyError, TypeError):
        return list(read_json(checkpoint / TRAINER_STATE)["log_history"])
    return None


def _log_hash(checkpoint: Path) -> str | None:
    log = _log(checkpoint)
    return None if log is None else hashlib.sha256(json.dumps(log, sort_keys=True).encode()).hexdigest()
