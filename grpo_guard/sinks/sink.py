"""The thread that keeps a sink away from training.

A sink that fails gets one warning, its events are counted as dropped, and nothing is sent again.
"""

import logging
import queue
import threading
import time
from contextvars import ContextVar

from grpo_guard._core.faults import logger
from grpo_guard.records import Event, Sink

MAX_WAITING_EVENTS = 1_000
# At the end of a run the backlog gets this long, and then the last event, which says how the run ended, as long again.
CLOSING_SECONDS = 3.0
# How long training waits for an awaited sink. One that has once taken longer is not waited for again.
AWAITED_SECONDS = 3.0
# These log the URLs that they call, and a URL may hold a token.
_TALKATIVE = ("apprise", "urllib3.connectionpool", "urllib3.connection", "urllib3.response", "urllib3.util.retry")


class SinkError(Exception):
    """A sink's failure, whose message holds no secret. That of any other error is not shown."""


class _Hush(logging.Filter):
    """Silences those libraries while a sink uses them, and leaves the user's own use of them alone."""

    # Not a flag on the thread: Apprise hands its work, and the context with it, to threads of its own.
    _on = ContextVar("hushed", default=False)

    def __enter__(self) -> None:
        self._on.set(True)
        for name in _TALKATIVE:
            logging.getLogger(name).addFilter(self)

    def __exit__(self, *error: object) -> None:
        self._on.set(False)

    def filter(self, record: logging.LogRecord) -> bool:
        return not self._on.get()


hushed = _Hush()


class SinkThread:
    """Feeds one sink from a bounded queue. What does not fit, or fails, is counted as dropped.

    A sink with `is_awaited` gets few events, and needs each before the trainer goes on.

    Attributes:
        name: The sink's, for messages.
        first_error: Why the first event was dropped.
    """

    def __init__(self, sink: Sink) -> None:
        self.name = str(getattr(sink, "name", type(sink).__name__))
        self.first_error: str | None = None
        self._sink = sink
        self._events: queue.SimpleQueue[tuple[Event, bool]] = queue.SimpleQueue()  # safe in a signal handler
        self._is_awaited = bool(getattr(sink, "is_awaited", False))
        self._handled: queue.SimpleQueue[None] = queue.SimpleQueue()  # an item for each awaited event
        # Each count is changed by one thread only.
        self._offered = 0
        self._refused = 0
        self._sent = 0
        self._failed = 0
        self._deadline: float | None = None
        self._abandoned = False
        self._thread = threading.Thread(target=self._work, name=f"grpo-guard-{self.name}", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        """How many events did not reach the sink."""
        if self._abandoned:
            return self._offered - self._sent
        return self._failed + self._refused

    def offer(self, event: Event, *, last: bool = False) -> None:
        """Queue an event. The `last` one is never refused, and ends the thread."""
        wants = getattr(self._sink, "wants", None)
        if wants is not None and not wants(event) and not last:
            return
        self._offered += 1
        if last:
            self._deadline = time.monotonic() + CLOSING_SECONDS
        # Steps are many and alike, so they leave room for the findings and the status.
        room = MAX_WAITING_EVENTS if event["kind"] == "step" else 2 * MAX_WAITING_EVENTS
        if last or self._events.qsize() < room:
            self._events.put((event, last))
            if self._is_awaited and not last:
                self._await()
        else:
            self._refused += 1
            self._warn("it cannot keep up")

    def finish(self) -> None:
        """Wait for the last event to be sent, and give the sink up if that takes too long."""
        give_up_at = (self._deadline or 0.0) + CLOSING_SECONDS
        self._thread.join(max(give_up_at - time.monotonic(), 0.0))
        if self._thread.is_alive():
            self._abandoned = True
            self._warn("it did not answer before the run ended")

    def _await(self) -> None:
        try:
            self._handled.get(timeout=AWAITED_SECONDS)
        except queue.Empty:
            self._is_awaited = False

    def _work(self) -> None:
        last = False
        while not last:
            event, last = self._events.get()
            if not last and self._deadline and time.monotonic() > self._deadline:
                self._failed += 1
                self._warn("it cannot keep up")
            else:
                self._send(event)
            if self._is_awaited:
                self._handled.put(None)

    def _send(self, event: Event) -> None:
        try:
            with hushed:
                self._sink.send(event)
        except Exception as error:  # noqa: BLE001
            self._failed += 1
            self._warn(_safe_reason(error))
        else:
            self._sent += 1

    def _warn(self, why: str) -> None:
        if self.first_error is None:
            self.first_error = why
            logger.warning("grpo-guard is dropping events for %a: %a. Training goes on.", self.name, why)


def _safe_reason(error: Exception) -> str:
    """Why a sink failed, without the message of an error, which may hold the URL that failed."""
    if isinstance(error, SinkError):
        return str(error)
    if isinstance(error, OSError) and isinstance(error.strerror, str) and error.strerror:
        return error.strerror
    return type(error).__name__
