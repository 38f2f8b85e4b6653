"""Work that the training process has handed over and that is not yet done. It is bounded in bytes and in time.

Training never waits for the disk within a step. These are the bounds, with what is given up past each, and the name
under which that is counted:

- 16 MiB of waiting rounds, or 20 s after the run's end (`analysis/process.py`): rounds are not ranked for the audits,
  though the random sample is still drawn. `unranked_rollouts`.
- 128 MiB, and two rounds (`analysis/link.py`): new rounds lose their completions. `texts`.
- 32 MiB more: new rounds and rows of the monitor are dropped. `rollouts` and `other_records`.
- 32 MiB of steps and log rows (`background.py`): new ones are dropped. `steps` and `other_records`.

In each of the two backlogs, findings, actions and evaluations have 8 MiB more to themselves. So the trainer holds 208
MiB at most, and the analysis process 168, unless two rounds alone are larger than 128. The counts are in the handle's
`dropped`, in `run.json`, in the report and in a pack's bad news. Records that a full disk refuses are counted too.

A checkpoint and the end of `train()` wait for each backlog for 120 s at most, and give up once nothing has moved for 30
s. What is left at the end counts as dropped. A checkpoint that gave up resumes in a new run folder.
"""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from grpo_guard._core.faults import Fault, FaultLog, Losses

T = TypeVar("T")

MEBIBYTE = 2**20
# How long training waits for the work, at a checkpoint and at its end.
CATCH_UP_SECONDS = 120.0
# It gives up sooner once the work has not moved for this long.
STUCK_SECONDS = 30.0


@dataclass(eq=False)
class Entry(Generic[T]):
    """One piece of work."""

    work: T
    size: int  # in bytes
    at_stake: Losses  # what is lost if it is never done
    is_over: bool = False  # done, dropped or given up
    is_done: bool = False
    result: object = None


class Backlog(Generic[T]):
    """Entries in order. One stays until it is done, so that it counts against the bound and can be done again.

    Args:
        faults: Counts what is dropped.
        stuck: Why the work may be stuck, for the user.

    Attributes:
        changed: Guards the entries. Its lock is re-entrant, as a signal handler may end the run at any moment.
    """

    def __init__(self, faults: FaultLog, stuck: str) -> None:
        self.changed = threading.Condition()
        self.entries: deque[Entry[T]] = deque()
        self.size = 0
        self._faults = faults
        self._stuck = stuck
        self._is_hopeless = False
        self._moved_at = time.monotonic()

    def put(self, work: T, size: int, at_stake: Losses, limit: int | None) -> Entry[T]:
        """Add work, or drop it if the backlog would then be over `limit` bytes."""
        entry = Entry(work, size, at_stake)
        with self.changed:
            if limit is not None and self.entries and self.size + size > limit:
                entry.is_over = True
                self.drop(at_stake)
                return entry
            if not self.entries:
                self.note_progress()
            self.entries.append(entry)
            self.size += size
        return entry

    def drop(self, losses: Losses) -> None:
        """Count what there is no room for."""
        self._faults.lose(losses)
        self._faults.tell(Fault("keeping up with the run", f"{self._stuck} Some records were dropped."))

    def finish(self, entry: Entry[T], result: object = None, *, is_done: bool = True) -> None:
        """The oldest entry is done, or else has been given up."""
        with self.changed:
            self.note_progress()
            if entry.is_over:  # it was given up meanwhile
                return
            self.size -= self.entries.popleft().size
            entry.result = result
            entry.is_done = is_done
            entry.is_over = True
            self.changed.notify_all()

    def stop_waiting(self) -> None:
        """End all waits, now and later, since nothing will ever do the work."""
        with self.changed:
            self._is_hopeless = True
            self.changed.notify_all()

    def note_progress(self) -> None:
        self._moved_at = time.monotonic()

    @property
    def seconds_stuck(self) -> float:
        return time.monotonic() - self._moved_at if self.entries else 0.0

    def wait_for(self, entry: Entry[T], where: str) -> bool:
        """Whether an entry was done in time. If the work has been stuck for long already, this returns at once."""
        deadline = time.monotonic() + CATCH_UP_SECONDS
        with self.changed:
            self.changed.notify_all()
            while not entry.is_over and not self._is_hopeless:
                seconds = min(deadline - time.monotonic(), STUCK_SECONDS - self.seconds_stuck)
                if seconds <= 0:
                    break
                self.changed.wait(seconds)
        if not entry.is_done:
            self._faults.tell(Fault(where, f"{self._stuck} The guard gave up waiting."))
        return entry.is_done

    def wait_at_most(self, entry: Entry[T], seconds: float) -> None:
        """Wait a short time for an entry. It is no fault if it is not done by then."""
        with self.changed:
            self.changed.notify_all()
            self.changed.wait_for(lambda: entry.is_over, seconds)

    def abandon(self) -> None:
        """Drop all that is left, and count it."""
        lost: Counter[str] = Counter()
        with self.changed:
            for entry in self.entries:
                entry.is_over = True
                lost.update(entry.at_stake)
            self.entries.clear()
            self.size = 0
            self.changed.notify_all()
        self._faults.lose(lost)
