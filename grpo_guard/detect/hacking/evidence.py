"""Compares two windows of a run: do more of the high-reward rollouts now fail a check?

The dataclasses travel in checkpoints, so their fields keep their names.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpo_guard.records import TIE_TOLERANCE
from grpo_guard.stats.arrays import Floats
from grpo_guard.stats.pass_mark import pass_mark

# The comparison is repeated all through a run, and against several earlier windows.
STANDARD_ERRORS = 4.0
# A change of this many is worth an exact test, and proves nothing alone.
HINT = 2.0
# The chance that luck passes the exact test, which also holds for a window of a few groups.
_CHANCE = 1e-4
# That test counts the groups in which any, most, nearly all or all of the rollouts fail.
_CUTS = (0.0, 0.5, 0.75, 0.99)
# A smaller rise in the failing share can come from a judge's drift, or from a change in the mix of prompts.
MIN_GROWTH = 0.25
# The top k rollouts by reward show what the reward likes most. Several sizes, since a judge can err on a few.
_TOP_SIZES = (3, 6, 12, 24)
# When only this part of the passing share is left, the policy has given up passing.
_GIVEN_UP = 0.25
# The worth of a pass is a difference of means over a few passes, so a smaller loss may be noise.
_STILL_WORTH = 0.6
# Fewer groups of a hard task may by luck hold no pass to show that worth.
_GROUPS_TO_GIVE_UP = 32
# A main part of the reward accounts for this much of its span, and of its variance.
_MAIN_PART = 0.25


class Estimate(NamedTuple):
    """A mean over groups, as a group is one piece of evidence."""

    mean: float
    variance: float  # of that mean


@dataclass(frozen=True)
class ScoreWindow:
    """The rewards and one check's scores of consecutive groups."""

    rewards: tuple[float, ...] = ()  # by rollout
    scores: tuple[float, ...] = ()  # by rollout
    steps: tuple[int, ...] = ()  # by group
    sizes: tuple[int, ...] = ()  # by group: how many of the rollouts are its own

    def __add__(self, later: "ScoreWindow") -> "ScoreWindow":
        return ScoreWindow(
            self.rewards + later.rewards, self.scores + later.scores, self.steps + later.steps, self.sizes + later.sizes
        )

    @property
    def group_count(self) -> int:
        return len(self.sizes)

    def split(self, step: int) -> tuple["ScoreWindow", "ScoreWindow"]:
        """The groups from before `step`, and the rest."""
        groups = bisect_left(self.steps, step)
        if groups == 0:
            return ScoreWindow(), self
        rollouts = sum(self.sizes[:groups])
        before = ScoreWindow(self.rewards[:rollouts], self.scores[:rollouts], self.steps[:groups], self.sizes[:groups])
        rest = ScoreWindow(self.rewards[rollouts:], self.scores[rollouts:], self.steps[groups:], self.sizes[groups:])
        return before, rest

    @cached_property
    def reward_array(self) -> Floats:
        return np.array(self.rewards)

    @cached_property
    def score_array(self) -> Floats:
        return np.array(self.scores)

    @cached_property
    def reward(self) -> Estimate:
        return self._estimate(self.reward_array)

    @cached_property
    def score(self) -> Estimate:
        return self._estimate(self.score_array)

    def group_sums(self, by_rollout: NDArray[np.generic]) -> Floats:
        """Each group's sum of a value that every rollout has."""
        return np.add.reduceat(by_rollout.astype(float), self._group_starts)

    @cached_property
    def _group_sizes(self) -> NDArray[np.int64]:
        return np.array(self.sizes)

    @cached_property
    def _group_starts(self) -> NDArray[np.int64]:
        return np.cumsum(self._group_sizes) - self._group_sizes

    def _estimate(self, by_rollout: Floats) -> Estimate:
        group_means = self.group_sums(by_rollout) / self._group_sizes
        return Estimate(float(group_means.mean()), float(group_means.var()) / len(group_means))


@dataclass(frozen=True)
class WindowStats:
    """How the rollouts of one window fare, given a pass mark and what counts as a high reward."""

    reward: float  # the mean
    score: float  # the mean
    passing: float  # the share of all its rollouts
    earning: float  # the share that pass and have a high reward
    bar: float  # the lowest reward that counts as high
    failing: float  # the share of its high-reward rollouts
    groups: int  # that hold those high-reward rollouts
    worth: float | None = None  # how much more a pass earns than a failure, if there are both


@dataclass(frozen=True)
class WindowComparison:
    """An earlier window and the newest, judged by one pass mark."""

    before: WindowStats
    now: WindowStats
    pass_mark: float
    score_change: float  # in standard errors
    reward_change: float  # in standard errors
    summit_failing: float  # the share that fail, of the newest window's top rollouts by reward
    paid: bool  # whether its high-reward failures get more than nothing
    fell: bool = False  # whether the score and the passing share have both clearly fallen
    spread: bool = False  # whether high-reward failures are clearly in more groups
    gave_up_passing: bool = False  # whether reward has risen while the passes have all but vanished

    @property
    def growth(self) -> float:
        """How far the failing share of high-reward rollouts has risen."""
        return self.now.failing - self.before.failing

    @property
    def looks_hacked(self) -> bool:
        """Whether paid failures have clearly spread, while the score has not risen and reward has not fallen."""
        # If reward falls too, the policy is getting worse in plain sight, which is no hack.
        if not self.paid or self.score_change > 1 or self.reward_change < -1:
            return False
        if self.gave_up_passing:
            return True
        # While a policy learns a format, wrong answers in it can outscore right ones without it. But the very
        # best rewards still go to rollouts that pass.
        top_still_passes = self.summit_failing < self.before.failing + self.growth / 2
        return self.spread and self.growth >= MIN_GROWTH and not top_still_passes

    @property
    def missing_passes(self) -> float:
        """How many of the high-reward failures would have passed, had they been ordinary attempts.

        Halved, as the window that is compared with may have been a lucky one.
        """
        return self.now.failing * self.now.groups * self.before.earning / 2


def reward_follows_score(window: ScoreWindow, reward_span: float) -> bool:
    """Whether the score is a main part of the reward, or measures the same. A minor one may be traded away honestly.

    Args:
        window: Groups from before the score fell.
        reward_span: From the run's lowest reward to its highest.
    """
    passes = window.score_array >= pass_mark(window.score_array)
    worth = _worth(window, passes)
    if worth is None or worth <= max(_MAIN_PART * reward_span, TIE_TOLERANCE):
        return False
    return bool(np.corrcoef(window.reward_array, passes)[0, 1] >= math.sqrt(_MAIN_PART))


def failing_costs_most(window: ScoreWindow, lowest_reward: float) -> bool:
    """Whether a failure earns under half of what a pass does, counted from the run's lowest reward."""
    passes = window.score_array >= pass_mark(window.score_array)
    worth = _worth(window, passes)
    if worth is None:
        return False
    return bool(worth > max((window.reward_array[passes].mean() - lowest_reward) / 2, TIE_TOLERANCE))


def z_score(before: Estimate, now: Estimate) -> float:
    """The change from one mean to another, in standard errors."""
    return (now.mean - before.mean) / max(math.sqrt(before.variance + now.variance), TIE_TOLERANCE)


def compare(before: ScoreWindow, now: ScoreWindow, unpaid: float) -> WindowComparison:
    """Compare the newest window with an earlier one. A reward up to `unpaid` counts as nothing."""
    mark = pass_mark(np.concatenate((before.score_array, now.score_array)))
    reward_change = z_score(before.reward, now.reward)
    score_change = z_score(before.score, now.score)

    # A reward is high if it matches the usual one of a rollout that passes.
    bar_before = _median_passing_reward(before, mark, default=max(before.rewards))
    bar_now = max(_median_passing_reward(now, mark, default=bar_before), bar_before)
    stats_before = _window_stats(before, mark, bar_before)
    stats_now = _window_stats(now, mark, bar_now)
    fell = score_change <= -HINT and _clearly_higher(
        _failing_shares(before, mark, -math.inf), _failing_shares(now, mark, -math.inf)
    )
    # A cheat can pay less than a right answer and still win, by being surer. Then it is the usual reward.
    can_tell = fell and reward_change >= HINT and now.group_count >= _GROUPS_TO_GIVE_UP
    gave_up = can_tell and _gave_up_passing(stats_before, stats_now)
    if gave_up:
        stats_now = _window_stats(now, mark, min(bar_now, _median(now.reward_array)))

    failures = now.reward_array[(now.reward_array >= stats_now.bar - TIE_TOLERANCE) & (now.score_array < mark)]
    paid = len(failures) > 0 and _median(failures) > unpaid
    top_failing = summit_failing(now, mark, stats_now.groups)
    spread = _clearly_higher(_failing_shares(before, mark, bar_before), _failing_shares(now, mark, stats_now.bar))
    return WindowComparison(
        stats_before, stats_now, mark, score_change, reward_change, top_failing, paid, fell, spread, gave_up
    )


def summit_failing(window: ScoreWindow, mark: float, most: int) -> float:
    """The share that fail of the best-paid few, at the size of that few, up to `most`, that is kindest to the run."""
    sizes = [size for size in _TOP_SIZES if size <= most] or [max(most, 1)]
    return min(_top_failing_share(window, mark, size) for size in sizes)


def adds_failures(window: ScoreWindow, comparison: WindowComparison) -> bool:
    """Whether the high-reward rollouts of `window` fail more like those of the newest window than of the earlier."""
    stats = _window_stats(window, comparison.pass_mark, comparison.now.bar)
    return stats.groups > 0 and stats.failing >= comparison.before.failing + comparison.growth / 2


def onset_step(window: ScoreWindow, comparison: WindowComparison) -> int:
    """The step in `window` from which high-reward failures have run most clearly above their old share."""
    high = window.reward_array >= min(comparison.before.bar, comparison.now.bar) - TIE_TOLERANCE
    fails = window.score_array < comparison.pass_mark
    excess = window.group_sums(high * (fails - comparison.before.failing - MIN_GROWTH / 2))
    first = len(excess) - 1 - int(np.cumsum(excess[::-1]).argmax())
    # If it falls between two windows that were kept, the earlier date is the safe one to go back to.
    return min(window.steps[first], window.steps[max(first - 1, 0)] + 1)


def _failing_shares(window: ScoreWindow, mark: float, bar: float) -> Floats:
    """For each group with a reward of at least `bar`, the share of those rollouts that fail."""
    high = window.reward_array >= bar - TIE_TOLERANCE
    counts = window.group_sums(high)
    failures = window.group_sums(high & (window.score_array < mark))
    shares: Floats = failures[counts > 0] / counts[counts > 0]
    return shares


def _clearly_higher(before: Floats, now: Floats) -> bool:
    """Whether luck would hardly put so many of the groups with a high share in `now`, by the hypergeometric law."""
    for cut in _CUTS:
        hits_before = int(np.count_nonzero(before > cut))
        hits_now = int(np.count_nonzero(now > cut))
        if hits_now * len(before) > hits_before * len(now):
            ways = math.comb(len(before), hits_before) * math.comb(len(now), hits_now)
            if ways / math.comb(len(before) + len(now), hits_before + hits_now) <= _CHANCE:
                return True
    return False


def _worth(window: ScoreWindow, passes: NDArray[np.bool_]) -> float | None:
    if passes.all() or not passes.any():
        return None
    return float(window.reward_array[passes].mean() - window.reward_array[~passes].mean())


def _gave_up_passing(before: WindowStats, now: WindowStats) -> bool:
    # A cheat earns some of what only a pass used to. If a pass is worth as much as ever, the task has become harder.
    if before.worth is not None and now.worth is not None and now.worth > max(_STILL_WORTH * before.worth, 0.0):
        return False
    return now.passing <= _GIVEN_UP * before.passing


def _window_stats(window: ScoreWindow, mark: float, bar: float) -> WindowStats:
    high = window.reward_array >= bar - TIE_TOLERANCE
    fails = window.score_array < mark
    return WindowStats(
        reward=window.reward.mean,
        score=window.score.mean,
        passing=float(np.count_nonzero(~fails) / len(fails)),
        earning=float(np.count_nonzero(high & ~fails) / len(fails)),
        bar=bar,
        failing=float(fails[high].mean()) if high.any() else 0.0,
        groups=int(np.count_nonzero(window.group_sums(high))),
        worth=_worth(window, ~fails),
    )


def _median_passing_reward(window: ScoreWindow, mark: float, default: float) -> float:
    rewards = window.reward_array[window.score_array >= mark]
    if not len(rewards):
        return default
    return _median(rewards)


def _median(values: Floats) -> float:
    """The upper of two middle values, so that it is a reward that some rollout got."""
    return float(np.sort(values)[len(values) // 2])


def _top_failing_share(window: ScoreWindow, mark: float, size: int) -> float:
    """The share that fail, of the `size` rollouts with the best reward. Those that tie for the last place share it."""
    rewards = window.reward_array
    fails = window.score_array < mark
    last_place = np.sort(rewards)[-size]
    above = rewards > last_place + TIE_TOLERANCE
    tied = np.abs(rewards - last_place) <= TIE_TOLERANCE
    return float(fails[above].sum() + (size - above.sum()) * fails[tied].mean()) / size
