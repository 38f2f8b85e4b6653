"""Chooses the folder that a run writes to, and keeps other runs out of it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_guard.store.catalog import RunCatalog
from grpo_guard.store.files import locked
from grpo_guard.store.reader import RunReader
from grpo_guard.store.resume import Bookmark, find_folder, set_aside_later_records
from grpo_guard.store.run_info import Resume, RunInfo

TRAINER_LOCK = ".lock"
ANALYSIS_LOCK = ".analysis.lock"
# An analysis process whose trainer has died stores what it holds, and ends within this time.
ORPHAN_SECONDS = 30.0


@dataclass(frozen=True)
class Claim:
    """A run folder that is this process's to write, until it closes `lock`."""

    folder: Path
    info: RunInfo
    lock: ExitStack
    resumed: bool

    def renew(self) -> None:
        """Make the folder again, after someone has deleted it."""
        self.lock.close()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock.enter_context(locked(self.folder / TRAINER_LOCK, timeout=0))


def claim_new(reports: Path, info: RunInfo) -> Claim:
    """A new folder in `reports`. `info` gets its name as the run's id."""
    folder = RunCatalog(reports).create_run_folder()
    lock = ExitStack()
    lock.enter_context(locked(folder / TRAINER_LOCK, timeout=0))
    return Claim(folder, replace(info, run_id=folder.name, keeps_infinities=True), lock, resumed=False)


def claim_again(reports: Path, info: RunInfo, mark: Bookmark) -> Claim | None:
    """The bookmark's folder, cut back to it. None if that is gone, has moved on, or is being written by a live run."""
    folder = find_folder(mark, reports)
    if folder is None:
        return None
    with ExitStack() as lock:
        try:
            has_locks = lock.enter_context(locked(folder / TRAINER_LOCK, timeout=0))
            with locked(folder / ANALYSIS_LOCK, timeout=ORPHAN_SECONDS + 5):
                earlier = RunReader(folder).info()
        except TimeoutError:
            return None
        if not has_locks and earlier.status == "running" and not earlier.silent:
            return None
        resume = Resume(info.step, set_aside_later_records(folder, mark), earlier.status, earlier.reason)
        info = replace(
            info,
            run_id=earlier.run_id,
            notes=tuple(dict.fromkeys((*earlier.notes, *info.notes))),
            faults=earlier.faults,
            resumes=(*earlier.resumes, resume),
            keeps_infinities=earlier.keeps_infinities,
            parent=earlier.parent,
            lost=mark.lost,
            text_weight=earlier.text_weight,
        )
        return Claim(folder, info, lock.pop_all(), resumed=True)
