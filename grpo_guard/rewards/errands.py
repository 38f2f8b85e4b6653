"""Work on a round that needs the user's own code, and so is sent back to the training process.

That code may be slow, or hang. Nothing waits long for it, and it is given one round at a time.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from grpo_guard._core.faults import Fault, FaultLog
from grpo_guard._core.functions import ScoreFunction
from grpo_guard.rewards.calling import exit_as_error

C = TypeVar("C")

# Work that is done this quickly counts for its own round. Slower work is taken in with the next.
QUICK_SECONDS = 2.0
# Later records are held up by that, so all such waits together take this long, and this share of the other time.
_MAX_WAITING_SECONDS = 5.0
_WAITING_SHARE = 0.25
# At the end of a run, work that is still going on gets this long.
LAST_SECONDS = 10.0

# It must be picklable, and is given the user's audit scorers and behaviors by name.
Job = Callable[[Mapping[str, ScoreFunction]], object]
# Starts a job, under the words for what it does. If it fails, that is a fault, and its result is None.
Dispatch = Callable[[str, Job], Future[Any]]


@dataclass(frozen=True)
class _Started(Generic[C]):
    context: C
    round_index: int
    result: Future[Any]


class Errand(Generic[C]):
    """The calls of one user's function. Each method yields the results that have come, each with its `context`.

    Args:
        what: Completes "running" and "waiting for", such as "the audit scorer f".
    """

    def __init__(self, what: str, dispatch: Dispatch, faults: FaultLog) -> None:
        self._what = what
        self._dispatch = dispatch
        self._faults = faults
        self._started: _Started[C] | None = None
        self._is_quick = True
        self._allowance = _MAX_WAITING_SECONDS
        self._counted_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Whether a result is still to be collected."""
        return self._started is not None

    def start(self, context: C, round_index: int, job: Job) -> None:
        """Start on a round without waiting at all. It must not be busy."""
        self._started = _Started(context, round_index, self._dispatch(f"running {self._what}", job))

    def poll(self) -> Iterator[tuple[C, Any]]:
        """The result, if it has come."""
        return self._collect(0.0)

    def run(self, context: C, round_index: int, job: Job) -> Iterator[tuple[C, Any]]:
        """Start on a round. If the one before is still being worked on, this one's result is None."""
        yield from self.poll()
        if self._started is not None:
            self._tell(f"It was still busy with round {self._started.round_index}, so it missed later ones.")
            yield context, None
            return
        self.start(context, round_index, job)
        began = time.monotonic()
        self._allowance = min(self._allowance + _WAITING_SHARE * (began - self._counted_at), _MAX_WAITING_SECONDS)
        seconds = 0.0
        if self._is_quick:
            seconds = min(QUICK_SECONDS, max(self._allowance, 0.0))
        results = list(self._collect(seconds))
        self._counted_at = time.monotonic()
        self._allowance -= self._counted_at - began
        self._is_quick = self._started is None
        yield from results

    def finish(self, deadline: float | None = None) -> Iterator[tuple[C, Any]]:
        """The run has ended. A result that does not come soon, or by this time of `time.monotonic`, is None."""
        yield from self._collect(LAST_SECONDS if deadline is None else max(deadline - time.monotonic(), 0.0))
        started, self._started = self._started, None
        if started is not None:
            self._tell(f"It had not returned from round {started.round_index} when the run ended.")
            yield started.context, None

    def _collect(self, seconds: float) -> Iterator[tuple[C, Any]]:
        started = self._started
        if started is not None and wait([started.result], seconds).done:
            self._started = None
            yield started.context, started.result.result()

    def _tell(self, sentence: str) -> None:
        self._faults.tell(Fault(f"waiting for {self._what}", sentence))


def carry_out(where: str, job: Job, scorers: Mapping[str, ScoreFunction], faults: FaultLog) -> object:
    """In the training process: a job's result, or None if it fails."""
    with faults.shield(where), exit_as_error():
        return job(scorers)
    return None
