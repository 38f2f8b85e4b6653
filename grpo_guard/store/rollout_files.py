"""The names of the Parquet files in a run's `rollouts/`. Each holds some consecutive rounds of one split.

A file never changes. One that is merged or thinned is replaced by a file of a higher version, and only then removed.
So whenever its writer is killed, or a reader looks, each round is in exactly one file that is not superseded.

They are plain Parquet, which DuckDB, pandas and `datasets` read as they are, once the run has ended. While it goes on,
those can meet a file that has just gone, or see a round twice.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from grpo_guard.records import Split
from grpo_guard.store import streams

T = TypeVar("T")

# The key of a file's own metadata, which is JSON.
METADATA_KEY = "grpo_guard"
# A live run replaces a few files a second at most, and most of them are small.
_ATTEMPTS = 20

_NAME = re.compile(r"(train|eval)-([0-9]{1,18})-([0-9]{1,18})-v([0-9]{1,18})\.parquet")


@dataclass(frozen=True)
class RolloutFile:
    """One Parquet file of a run, as its name describes it."""

    run: Path  # the run's folder
    split: Split
    first: int  # the index of its first round
    last: int
    version: int = 0

    @property
    def path(self) -> Path:
        return (
            self.run / streams.ROLLOUT_FOLDER / f"{self.split}-{self.first:07d}-{self.last:07d}-v{self.version}.parquet"
        )


def rollout_files(run: Path) -> list[RolloutFile]:
    """A run's files that are not superseded: those of training in order, and then those of evaluations."""
    current: list[RolloutFile] = []
    for file in _all_files(run):
        if not current or current[-1].split != file.split or current[-1].last < file.first:
            current.append(file)
    return current


def remove_leftovers(run: Path) -> None:
    """Remove the superseded files and the drafts that a killed writer has left. Only the run's writer may."""
    for file in set(_all_files(run)).difference(rollout_files(run)):
        file.path.unlink()
    for draft in run.glob(f"{streams.ROLLOUT_FOLDER}/.*.tmp"):
        draft.unlink()


def with_steady_files(run: Path, read: Callable[[list[RolloutFile]], T]) -> T:
    """Call `read` with a run's files. If it fails since a live run has just replaced one, it is called again."""
    for _ in range(_ATTEMPTS - 1):
        files = rollout_files(run)
        try:
            return read(files)
        except Exception:
            if all(file.path.exists() for file in files):
                raise
    return read(rollout_files(run))


def common_type(one: str, other: str) -> str:
    """The SQL type of a dataset column for which two files, or two values, have these."""
    types = {one, other}
    if types in ({"BOOLEAN"}, {"BIGINT"}):
        return one
    return "DOUBLE" if types <= {"BIGINT", "DOUBLE"} else "VARCHAR"


def _all_files(run: Path) -> list[RolloutFile]:
    """In order, with each file before those that it supersedes."""
    files = []
    for path in run.glob(f"{streams.ROLLOUT_FOLDER}/*.parquet"):
        name = _NAME.fullmatch(path.name)
        if name is None or path.is_symlink():
            continue
        split: Split = "train" if name[1] == "train" else "eval"
        files.append(RolloutFile(run, split, int(name[2]), int(name[3]), int(name[4])))
    return sorted(files, key=lambda file: (file.split != "train", file.first, -file.last, -file.version))
