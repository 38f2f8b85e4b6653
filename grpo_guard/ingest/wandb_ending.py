"""How a W&B run ended, from its exit code and the console output that W&B captured."""

import re

from grpo_guard.ingest.ending import EndingWatch, without_colours
from grpo_guard.ingest.metadata import LogMetadata

_LINE_END = re.compile(r"\r\n|\r|\n")
_LONGEST_LINE = 2**16
# W&B gives 255 to Ctrl-C. The others are how a shell reports SIGINT, SIGKILL and SIGTERM.
_EXITS_BY_SIGNAL = (255, 130, 137, 143)


class WandbEnding:
    """Takes a run's console output and its rows, in the order in which W&B stored them."""

    def __init__(self) -> None:
        self._watch = EndingWatch()
        self._unfinished: dict[int, str] = {}  # the last line of each stream
        self._error_at_last_row: str | None = None

    def printed(self, text: str, stream: int = 0) -> None:
        """Take any piece of the output."""
        *lines, rest = _LINE_END.split(self._unfinished.get(stream, "") + text)
        self._unfinished[stream] = rest[:_LONGEST_LINE]
        for line in lines:
            self._watch.feed(without_colours(line))

    def row_was_logged(self) -> None:
        """W&B holds the newest row back until the run ends, so only the second row shows that an error was survived."""
        error = self._watch.error
        if error is None or error == self._error_at_last_row:
            self._watch.training_went_on()
            error = None
        self._error_at_last_row = error

    def note(self, exit_code: int | None, metadata: LogMetadata, *, fell_short: bool, failure: str = "") -> None:
        """Set the metadata's `error` and `was_signalled`.

        Args:
            exit_code: None if the run has not said that it has ended.
            metadata: Of this run.
            fell_short: Whether the run is known not to have reached its last planned step.
            failure: What to say of a failure without a traceback, in place of its exit code.
        """
        error = self._watch.error
        metadata.was_signalled = self._watch.was_signalled or exit_code in _EXITS_BY_SIGNAL
        if exit_code is None:
            metadata.error = None if error == self._error_at_last_row else error
        elif exit_code == 0:
            # A script may close its run in a `finally`, which reports 0 after a crash too.
            metadata.error = error if fell_short else None
        elif metadata.was_signalled:
            metadata.error = None
        else:
            metadata.error = error or failure or f"The script ended with exit code {exit_code}"
