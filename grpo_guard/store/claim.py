"""Choose the folder that a run writes to, and keep other runs out of it."""

from dataclasses import dataclass, replace
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from grpo_guard.store import run_folder as layout
from grpo_guard.store.resume import Bookmark, find_folder, set_aside_later_records
from grpo_guard.store.run_folder import Resume, RunInfo


@dataclass(frozen=True)
class Claim:
    folder: Path
    info: RunInfo
    lock: BaseFileLock
    resumed: bool


def claim_new(reports: Path, info: RunInfo) -> Claim:
    folder = layout.create_run_folder(reports)
    lock = _lock(folder)
    lock.acquire(blocking=False)
    return Claim(folder, replace(info, run_id=folder.name), lock, resumed=False)


def claim_again(reports: Path, info: RunInfo, mark: Bookmark) -> Claim | None:
    """None if the folder is gone, has moved on from another checkpoint, or is being written by a live run."""
    folder = find_folder(mark, reports)
    if folder is None:
        return None
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    earlier = layout.read_info(folder)
    resume = Resume(info.step, set_aside_later_records(folder, mark), earlier.status, earlier.reason)
    notes = tuple(dict.fromkeys((*earlier.notes, *info.notes)))
    info = replace(info, run_id=earlier.run_id, notes=notes, faults=earlier.faults, resumes=(*earlier.resumes, resume))
    return Claim(folder, info, lock, resumed=True)


def _lock(folder: Path) -> BaseFileLock:
    return FileLock(folder / ".lock", thread_local=False)
