"""Follows whether the best-paid rollouts fail a check, which takes no honest past to compare with.

That is no proof of a hack: the check may be broken, or a hard task may so far pay only for its format.
The dataclasses travel in checkpoints, so their fields keep their names.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpo_guard.detect.hacking.evidence import (
    MIN_GROWTH,
    STANDARD_ERRORS,
    ScoreWindow,
    summit_failing,
    z_score,
)
from grpo_guard.detect.hacking.pattern import ScoredRollout, describe
from grpo_guard.detect.hacking.readiness import MIN_CHECKED_STEPS
from grpo_guard.stats.pass_mark import pass_mark

# Clearly more than half, and far above the errors of a fair judge.
_MOST = 0.6
# A policy that is learning a format can go some tens of rounds before a right answer has the format too.
_ROUNDS = 48.0
# A round whose best-paid rollouts pass takes back this many that failed.
_FORGIVEN = 4.0
# Of as many honest attempts at a task that is solved once in 20, one passes 24 times in 25.
_MIN_ROLLOUTS = 64
_MIN_PAID_GROUPS = 10


@dataclass(frozen=True)
class TopFailures:
    """How the best-paid rollouts of the newest groups fare."""

    failing: float  # the share of them
    passing: float  # the share of all rollouts
    pass_mark: float
    reward: float  # the highest
    tied: bool  # whether every reward of the run has been the same


@dataclass(frozen=True)
class BestPaid:
    """A running count of the rounds in which the best-paid rollouts failed (a CUSUM with a head start)."""

    count: float = _ROUNDS - MIN_CHECKED_STEPS
    first_step: int | None = None  # that the check scored
    since_step: int | None = None  # from which they have failed
    found: TopFailures | None = None  # while the finding is open
    examples: str = ""

    def after_round(
        self, newest: ScoreWindow, past: Sequence[ScoreWindow], unpaid: float, recent: Sequence[ScoredRollout]
    ) -> "BestPaid":
        """The count after one more round.

        Args:
            newest: The newest groups, up to that round's.
            past: Earlier windows, the oldest first.
            unpaid: A reward up to this counts as nothing.
            recent: Rollouts to quote.
        """
        step = newest.steps[-1]
        state = self if self.first_step is not None else replace(self, first_step=step)
        found = _top_failures(newest, past, unpaid)
        if found is None:
            count = max(self.count - _FORGIVEN, 0.0)
            if self.found and count > 0:
                return replace(state, count=count)
            return BestPaid(count, state.first_step)

        # Equal rewards are as likely to be nothing as to be full, so they count half.
        count = min(self.count + (0.5 if found.tied else 1.0), _ROUNDS)
        state = replace(state, count=count, since_step=step if self.since_step is None else self.since_step)
        if self.found:
            return replace(state, found=found)
        paid_groups = np.count_nonzero(newest.group_sums(newest.reward_array > unpaid))
        if count < _ROUNDS or len(newest.rewards) < _MIN_ROLLOUTS or paid_groups < _MIN_PAID_GROUPS:
            return state
        failures = [rollout for rollout in recent if rollout.reward > unpaid and rollout.score < found.pass_mark]
        return replace(state, found=found, examples=describe(failures, (), step))


def _top_failures(newest: ScoreWindow, past: Sequence[ScoreWindow], unpaid: float) -> TopFailures | None:
    """None unless most of the best-paid rollouts fail, and training has not made many more pass."""
    paid = int(np.count_nonzero(newest.reward_array > unpaid))
    if not paid:
        return None
    mark = pass_mark(np.concatenate([window.score_array for window in (*past[:1], newest)]))
    failing = summit_failing(newest, mark, paid)
    if failing < _MOST:
        return None
    passing = float(np.mean(newest.score_array >= mark))
    if past:
        gain = passing - np.mean(past[0].score_array >= mark)
        if gain >= MIN_GROWTH and z_score(past[0].score, newest.score) >= STANDARD_ERRORS:
            return None
    return TopFailures(failing, passing, mark, max(newest.rewards), tied=math.isinf(unpaid))
