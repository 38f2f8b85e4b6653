"""Follows another tool's run while it grows, and gives each step once nothing more of it is to be expected.

Only what is new is read, except in a file that cannot be continued, such as a gzipped one or one JSON document. When a
resume rewrites the log or the dump, all is read again.

verl's `file` logger came with 0.6, and up to 0.7.0 holds back 2 to 4 steps. It writes no ending, and a resume empties
its file, so the earlier steps then have only what the dump shows.
"""

import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from grpo_guard.ingest.following import Rewritten
from grpo_guard.ingest.foreign import ForeignRun, Pair
from grpo_guard.ingest.joining import Joiner
from grpo_guard.ingest.run_log import Keeps, Log
from grpo_guard.ingest.sources import Sources
from grpo_guard.records import Round, StepMetrics

# A step that only one of the two has so far waits this long for the other.
SETTLING_SECONDS = 3.0
# After this long without a change, a line with no end and a step with few rollouts are taken as they are.
IDLE_SECONDS = 60.0
# verl's file logger may hold back about this many rows.
_LOG_LAG_ROWS = 5


class GrowingRun:
    """Reads only what is new in a foreign run."""

    def __init__(self, run: ForeignRun) -> None:
        self.run = run
        self._joiner: Joiner | None = None
        self._past = object()  # replaced whenever what has been given no longer holds
        self._last_step: int | None = None  # that was given
        self._basis: object = None  # all that the steps up to it rested on
        self._changed_at: float | None = None
        self._is_waiting = False

    def follow(self, *, to_the_end: bool = False) -> Log | None:
        """The run as it is now, or None if nothing has changed. Raises LogError.

        A Log with the same `past` as the one before continues it, and its `rollouts` has only the new records. These
        must be taken before the next call.
        """
        try:
            return self._follow(to_the_end)
        except Rewritten:
            self.run.forget_dump()
            self._joiner = self._last_step = None
            self._past = object()
            return self._follow(to_the_end)

    def _follow(self, to_the_end: bool) -> Log | None:
        run = self.run
        run.find()
        if self._changed_at is None:
            self._changed_at = time.monotonic() - _seconds_since_written(run.sources)
        is_first = self._last_step is None

        # A console's last line is a progress bar that is still being drawn, so it is read only if the run is over.
        is_at_rest = is_first and time.monotonic() - self._changed_at > IDLE_SECONDS
        log, has_news = run.read_log(follows=True, to_the_end=to_the_end or is_at_rest)
        has_ended = to_the_end or (log is not None and log.finished)
        has_news |= run.read_dump(log, follows=True, to_the_end=has_ended or is_at_rest)
        if has_news and not is_first:
            self._changed_at = time.monotonic()
        if not (has_news or is_first or self._is_waiting):
            return None

        pair = run.paired(log)
        if isinstance(pair, Pair):
            log = self._with_dump(pair, math.inf if has_ended else time.monotonic() - self._changed_at)
        else:
            log = self._log_alone(pair)
        return replace(log, past=self._past)

    def _log_alone(self, log: Log) -> Log:
        """If its past has changed, it begins a new one without being read again."""
        if self._joiner is not None:
            raise Rewritten
        if self._last_step is not None and _basis_of_log(log, self._last_step) != self._basis:
            self._past = object()
        self._is_waiting = False
        self._last_step = max((batch.steps[-1] for batch in log.batches()), default=0)
        self._basis = _basis_of_log(log, self._last_step)
        return log

    def _with_dump(self, pair: Pair, quiet_seconds: float) -> Log:
        if self._last_step is not None and _basis_of_pair(pair, self._last_step) != self._basis:
            raise Rewritten
        dump, shift = pair.dump, pair.fit.shift
        joiner = self._joiner = self._joiner or Joiner(dump, pair.fit)
        until = _ready_step(pair, quiet_seconds)
        newest = max([*(step + shift for _, step in dump.steps), *pair.logged], default=-1)
        self._is_waiting = newest > until
        self._last_step = int(max(joiner.last_step, min(until, newest)))
        self._basis = _basis_of_pair(pair, self._last_step)

        def records(keeps: Keeps | None = None) -> Iterator[Round | StepMetrics]:
            yield from joiner.records(pair.logged, until, keeps)
            dump.forget(until - shift)

        return self.run.joined(pair, records, lambda: iter(joiner.rows))


def _ready_step(pair: Pair, quiet_seconds: float) -> float:
    """The last step of which nothing more is to be expected, in the log's steps."""
    if quiet_seconds > IDLE_SECONDS:
        return math.inf
    dump = pair.dump
    has_settled = quiet_seconds > SETTLING_SECONDS
    dumped = -math.inf  # the last step that the dump has whole
    steps = [step for split, step in dump.steps if split == "train"]
    if steps:
        usual = dump.size(("train", steps[-2])) if len(steps) > 1 else dump.last_size
        is_whole = dump.size(("train", steps[-1])) >= usual if usual else has_settled
        dumped = steps[-1] + pair.fit.shift - (not is_whole)
        has_settled &= is_whole
    if not pair.logged:
        return dumped
    *earlier, last = list(pair.logged)[-2:]
    stride = last - earlier[0] if earlier else 1
    if dumped > last + _LOG_LAG_ROWS * stride:  # such as trainer_state.json, which is written only with a checkpoint
        return dumped
    return last if has_settled or dumped >= last else last - 1


def _basis_of_log(log: Log, last_step: int) -> object:
    return log.planned_steps, log.setup, _checksum(log, last_step)


def _basis_of_pair(pair: Pair, last_step: int) -> object:
    """A row that the newest step gains later is not worth reading all the rollouts again."""
    log = pair.log
    of_log = log and (log.planned_steps, log.setup.framework, _checksum(log, last_step - 1))
    return pair.dump.roles, pair.dump.weights, pair.fit, of_log


def _checksum(log: Log, last_step: int) -> dict[str, int]:
    """Of each metric's steps and values up to a step."""
    checksums: dict[str, int] = {}
    for batch in log.batches():
        for name, column in batch.values.items():
            known = [
                pair for pair in zip(batch.steps, column, strict=True) if pair[0] <= last_step and pair[1] is not None
            ]
            if known:
                checksums[name] = zlib.crc32(np.array(known, dtype=float).tobytes(), checksums.get(name, 0))
    return checksums


def _seconds_since_written(sources: Sources) -> float:
    times = [path.stat().st_mtime for path in sources.paths() if path.exists()]
    if not times:
        return 0.0
    return max(time.time() - max(times), 0.0)
