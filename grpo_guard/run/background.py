"""The thread of the training process that writes the run's numbers, so that no step waits for the disk."""

import threading
import time
from collections.abc import Callable

from grpo_guard._core.faults import FaultLog, Losses
from grpo_guard.run.backlog import MEBIBYTE, Backlog, Entry

# Over ten thousand steps. What is rare and matters most, such as a finding, has the reserve to itself.
MAX_BYTES = 32 * MEBIBYTE
RESERVE_BYTES = 8 * MEBIBYTE
# Each tick costs the training process a wake-up, and a step may take minutes.
TICK_SECONDS = 2.0

Write = Callable[[], object]


class BackgroundWriter:
    """Runs submitted jobs one by one, and `tick` between them every few seconds.

    Each job comes with the words for what it does, under which its error is recorded in `faults`.
    """

    def __init__(self, faults: FaultLog, tick: Write) -> None:
        self._faults = faults
        self._tick = tick
        self._backlog: Backlog[tuple[str, Write]] = Backlog(faults, "The disk is too slow, or does not answer.")
        self._is_open = True
        threading.Thread(target=self._work, name="grpo-guard-writer", daemon=True).start()

    def submit(self, where: str, job: Write, size: int, at_stake: Losses, *, is_rare: bool = False) -> None:
        """Queue a job that holds `size` bytes, or drop it if too many are waiting."""
        limit = MAX_BYTES
        if is_rare:
            limit += RESERVE_BYTES
        self._backlog.put((where, job), size, at_stake, limit)

    def wake(self) -> None:
        """Begin on what is queued now, and not at the next tick."""
        with self._backlog.changed:
            self._backlog.changed.notify_all()

    def wait_for(self, where: str, job: Write) -> bool:
        """Run `job` after all earlier ones, and wait for it, but not for ever. Returns whether it was done."""
        return self._backlog.wait_for(self._backlog.put((where, job), 0, {}, None), where)

    def wait_at_most(self, seconds: float, where: str, job: Write) -> None:
        """Run `job` after all earlier ones, and wait for it. It is no fault if it is not done in this time."""
        self._backlog.wait_at_most(self._backlog.put((where, job), 0, {}, None), seconds)

    def abandon(self) -> None:
        """Drop the jobs that are waiting, and count their records as lost."""
        self._backlog.abandon()

    def close(self, where: str, last_job: Write | None) -> None:
        """End the thread once it has run the waiting jobs and then `last_job`, whenever that may be."""
        if last_job is not None:
            self._backlog.put((where, last_job), 0, {}, None)
        self._is_open = False
        self.wake()

    def _work(self) -> None:
        next_tick = 0.0
        while self._is_open or self._backlog.entries:
            entry = self._oldest()
            if self._is_open and time.monotonic() >= next_tick:
                with self._faults.shield("writing run.json"):
                    self._tick()
                next_tick = time.monotonic() + TICK_SECONDS
            if entry is not None and not entry.is_over:
                where, job = entry.work
                with self._faults.shield(where, entry.at_stake):
                    job()
                self._backlog.finish(entry)

    def _oldest(self) -> Entry[tuple[str, Write]] | None:
        with self._backlog.changed:
            if not self._backlog.entries:
                self._backlog.changed.wait(TICK_SECONDS)
            return self._backlog.entries[0] if self._backlog.entries else None
