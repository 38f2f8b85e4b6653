"""Reopens a run folder as it stood when a checkpoint was saved."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from grpo_guard.store import streams
from grpo_guard.store.audits import LATEST_AUDIT, audit_paths
from grpo_guard.store.catalog import is_run_folder
from grpo_guard.store.files import size_of, write_atomic
from grpo_guard.store.rollout_files import rollout_files
from grpo_guard.store.streams import OnResume, Stream

_FINGERPRINT_BYTES = 4096


@dataclass(frozen=True)
class Bookmark:
    """How far a run folder had been written."""

    folder: Path
    sizes: Mapping[str, int]  # by file
    fingerprint: str
    last_round: int
    reputation: str | None = None  # the whole file, since it is rewritten and not appended to
    last_eval_round: int = 0
    lost: Mapping[str, int] = field(default_factory=dict)  # up to here, as in run.json


def bookmark(folder: Path, last_round: int, last_eval_round: int = 0) -> Bookmark:
    """Where the folder's files end now, given the index of the newest round of each split."""
    sizes = {name: size_of(folder / name) for name in _files(OnResume.CUT)}
    path = folder / streams.REPUTATION.file
    reputation = path.read_text(encoding="utf-8", errors="replace") if path.exists() else None
    return Bookmark(folder, sizes, _fingerprint(folder, sizes), last_round, reputation, last_eval_round)


def find_folder(mark: Bookmark, reports: Path) -> Path | None:
    """The folder in `reports` that still holds the records up to the bookmark. Both may have been moved.

    None as well when an earlier resume, from an older checkpoint, has set those records aside.
    """
    folder = reports / mark.folder.name
    is_whole = all(size_of(folder / name) >= mark.sizes.get(name, 0) for name in _files(OnResume.CUT))
    if is_whole and is_run_folder(folder) and _fingerprint(folder, mark.sizes) == mark.fingerprint:
        return folder
    return None


def set_aside_later_records(folder: Path, mark: Bookmark) -> int:
    """Move all that was written after the bookmark under `set_aside/`. Returns the number of steps moved."""
    aside = _new_attempt(folder)
    (aside / streams.AUDIT_FOLDER).mkdir()
    shutil.copy2(folder / streams.RUN.file, aside)
    for name in _files(OnResume.CUT):
        _move_tail(folder / name, mark.sizes.get(name, 0), aside / name)
    if rollout_files(folder):
        from grpo_guard.store.rollout_store import set_aside_rollouts  # only now, as it loads Arrow

        set_aside_rollouts(folder, {"train": mark.last_round, "eval": mark.last_eval_round}, aside)

    audits = folder / streams.AUDIT_FOLDER
    whole_files = [path for index, path in audit_paths(audits).items() if index > mark.last_round]
    whole_files.append(audits / LATEST_AUDIT)
    whole_files += [folder / name for name in _files(OnResume.SET_ASIDE)]
    for path in filter(Path.exists, whole_files):
        path.rename(aside / path.relative_to(folder))
    if mark.reputation is not None:
        write_atomic(folder / streams.REPUTATION.file, mark.reputation, durable=True)

    steps = aside / streams.STEPS.file
    return steps.read_bytes().count(b"\n") if steps.exists() else 0


def set_aside_later_rows(folder: Path, stream: Stream[object], step_key: str, after_step: int) -> None:
    """For a callback used alone, which has no bookmark: move a stream's closing rows that are past `after_step`."""
    path = folder / stream.file
    if not path.exists():
        return
    keep = 0
    with path.open("rb") as file:
        for line in iter(file.readline, b""):
            with suppress(ValueError, KeyError, TypeError):  # a torn line
                if json.loads(line)[step_key] <= after_step:
                    keep = file.tell()
    if keep < size_of(path):
        _move_tail(path, keep, _new_attempt(folder) / path.name)


def _files(on_resume: OnResume) -> list[str]:
    return [stream.file for stream in streams.ALL if stream.on_resume is on_resume]


def _new_attempt(folder: Path) -> Path:
    number = 1
    while (folder / streams.SET_ASIDE_FOLDER / f"attempt-{number}").exists():
        number += 1
    aside = folder / streams.SET_ASIDE_FOLDER / f"attempt-{number}"
    aside.mkdir(parents=True)
    return aside


def _move_tail(path: Path, keep: int, destination: Path) -> None:
    if size_of(path) <= keep:
        return
    with path.open("r+b") as stream:
        stream.seek(keep)
        with destination.open("wb") as tail:
            shutil.copyfileobj(stream, tail)
        stream.truncate(keep)  # only once the copy is whole


def _fingerprint(folder: Path, sizes: Mapping[str, int]) -> str:
    """A hash of the last steps within `sizes`. They hold timings, so no two attempts share them."""
    size = sizes.get(streams.STEPS.file, 0)
    if not size:
        return ""
    with (folder / streams.STEPS.file).open("rb") as file:
        start = file.seek(max(0, size - _FINGERPRINT_BYTES))
        return hashlib.sha256(file.read(size - start)).hexdigest()
