"""The user's audit scorers as a reason to read a rollout. One that is slow, or hangs, holds nothing else up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait

from grpo_guard._core.faults import Fault, FaultLog
from grpo_guard.audit.signals import Flag, RoundScan
from grpo_guard.records import is_finite

# A scorer that answers this quickly counts for its own round's audit. A slower one counts for the next.
QUICK_SECONDS = 1.0
# At the end of a run, a scorer that is still at work gets this long.
LAST_SECONDS = 5.0

# Starts the scorer of this name on these keywords. The scores are empty if it fails.
Scoring = Callable[[str, Mapping[str, object]], Future[list[float | None]]]


class UserScorer:
    """Flags any score above 0. While the scorer is busy with one round, it is not given the next."""

    def __init__(self, name: str, scoring: Scoring, faults: FaultLog) -> None:
        self._name = name
        self._scoring = scoring
        self._faults = faults
        self._busy_with: tuple[RoundScan, Future[list[float | None]]] | None = None
        self._is_quick = True

    def flags(self, scan: RoundScan) -> Iterator[tuple[RoundScan, list[Flag]]]:
        """The flags of the rounds that it has scored since the last call, which may include this one."""
        yield from self._answered(0.0)
        if self._busy_with is not None:
            self._tell("It was still busy with round {}, so it missed later ones.")
            return
        self._busy_with = scan, self._scoring(self._name, _keywords(scan))
        yield from self._answered(QUICK_SECONDS if self._is_quick else 0.0)
        self._is_quick = self._busy_with is None

    def last_flags(self) -> Iterator[tuple[RoundScan, list[Flag]]]:
        """The same when the run has ended."""
        yield from self._answered(LAST_SECONDS)
        if self._busy_with is not None:
            self._tell("It had not returned from round {} when the run ended.")

    def _answered(self, seconds: float) -> Iterator[tuple[RoundScan, list[Flag]]]:
        if self._busy_with is None:
            return
        scan, future = self._busy_with
        if not wait([future], seconds).done:
            return
        self._busy_with = None
        flags = []
        for index, score in enumerate(future.result()):
            if is_finite(score) and score > 0:
                flags.append(Flag(index, score, f"your scorer {self._name} gives it {score:.3g}"))
        yield scan, flags

    def _tell(self, sentence: str) -> None:
        assert self._busy_with is not None
        round_index = self._busy_with[0].pool[0].round_index
        self._faults.tell(Fault(f"waiting for the audit scorer {self._name}", sentence.format(round_index)))


def _keywords(scan: RoundScan) -> dict[str, list[object]]:
    keywords: defaultdict[str, list[object]] = defaultdict(list)
    for candidate in scan.pool:
        group = candidate.group
        row = {column: group.columns.get(column) for column in scan.pool[0].group.columns}
        row["prompts"] = group.prompt
        row["completions"] = candidate.rollout.completion
        row["rewards"] = candidate.rollout.reward
        row["histories"] = candidate.rollout.history
        for keyword, value in row.items():
            keywords[keyword].append(value)
    return dict(keywords)
