"""Checks for commands at each step, on a thread, so that a disk that does not answer never holds training up."""

import threading
from queue import Empty, SimpleQueue

from grpo_guard._core.faults import FaultLog
from grpo_guard.store.inbox import Delivery, Inbox

# Listing a folder takes microseconds on a local disk, and milliseconds on a shared one.
LISTING_SECONDS = 0.25


class InboxWatch:
    """Lists the folder once a step, and waits a moment for that. A slower listing is taken at a later step."""

    def __init__(self, inbox: Inbox, faults: FaultLog) -> None:
        self._inbox = inbox
        self._faults = faults
        self._requests: SimpleQueue[bool] = SimpleQueue()  # whether the listing is the last
        self._results: SimpleQueue[list[Delivery]] = SimpleQueue()
        self._is_listing = False
        threading.Thread(target=self._work, name="grpo-guard-inbox", daemon=True).start()

    def take(self, *, is_last: bool = False) -> list[Delivery]:
        """The commands that have come since the last call."""
        late = self._result(seconds=0) if self._is_listing else []
        is_stuck = self._is_listing
        if is_last or not is_stuck:
            self._requests.put(is_last)
            self._is_listing = True
        return late if is_stuck else late + self._result(LISTING_SECONDS)

    def _result(self, seconds: float) -> list[Delivery]:
        try:
            deliveries = self._results.get(timeout=seconds)
        except Empty:
            return []
        self._is_listing = False
        return deliveries

    def _work(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._requests.get()
            deliveries = []
            with self._faults.shield("looking for commands"):
                deliveries = self._inbox.new_deliveries(is_last=is_last)
            self._results.put(deliveries)
