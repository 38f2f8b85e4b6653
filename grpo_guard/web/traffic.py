"""Lets the threads that read long runs give way to requests. Otherwise each system call of a request waits for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_PAUSE_SECONDS = 1.0


class Traffic:
    """Counts the requests that are being answered."""

    def __init__(self) -> None:
        self._requests = 0
        self._changed = threading.Condition()

    @contextmanager
    def request(self, count: int = 1) -> Iterator[None]:
        """Around the answering of one."""
        self._add(count)
        try:
            yield
        finally:
            self._add(-count)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a part of one that only waits."""
        with self.request(-1):
            yield

    def give_way(self) -> None:
        """Pause while a request is being answered. It is cheap enough to call for every record."""
        if self._requests > 0:
            with self._changed:
                self._changed.wait_for(lambda: self._requests <= 0, _LONGEST_PAUSE_SECONDS)

    def _add(self, count: int) -> None:
        with self._changed:
            self._requests += count
            self._changed.notify_all()
