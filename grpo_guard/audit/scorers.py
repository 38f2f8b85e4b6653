"""The user's audit scorers as a reason to read a rollout. One that is slow, or hangs, holds nothing else up.

A scorer gets a whole round as lists: `prompts`, `completions`, `rewards`, `histories` and the dataset's columns. It
runs on a thread of the training process, so it must not draw from a global random generator.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import ScoreFunction
from grpo_guard._core.json_values import to_plain
from grpo_guard.audit.signals import Flag, RoundScan
from grpo_guard.records import is_finite
from grpo_guard.rewards.errands import Dispatch, Errand
from grpo_guard.rewards.functions import as_scores

Scored = Iterator[tuple[RoundScan, list[Flag]]]


class UserScorer:
    """Flags any score above 0. While the scorer is busy with one round, it is not given the next."""

    def __init__(self, name: str, dispatch: Dispatch, faults: FaultLog) -> None:
        self._name = name
        self._errand: Errand[RoundScan] = Errand(f"the audit scorer {name}", dispatch, faults)

    def flags(self, scan: RoundScan) -> Scored:
        """The flags of the rounds that it has scored since the last call, which may include this one."""
        job = partial(_call, self._name, to_plain(_keywords(scan)))
        return self._flagged(self._errand.run(scan, scan.pool[0].round_index, job))

    def last_flags(self) -> Scored:
        """The same when the run has ended."""
        return self._flagged(self._errand.finish())

    def _flagged(self, results: Iterable[tuple[RoundScan, list[float | None] | None]]) -> Scored:
        for scan, scores in results:
            flags = []
            for index, score in enumerate(scores or ()):
                if is_finite(score) and score > 0:
                    flags.append(Flag(index, score, f"your scorer {self._name} gives it {score:.3g}"))
            yield scan, flags


def _call(name: str, keywords: Mapping[str, Any], scorers: Mapping[str, ScoreFunction]) -> list[float | None]:
    count = len(keywords["completions"])  # before the scorer can change the list
    return as_scores(scorers[name](**keywords), count)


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
