"""Follows one check through a run, in bounded memory, and raises and clears its alarm.

After each round the newest groups are tested against earlier ones: the groups just before them, the run's very first,
and a few windows in between. The dataclasses travel in checkpoints, so their fields keep their names.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from grpo_guard.detect.hacking.best_paid import BestPaid
from grpo_guard.detect.hacking.evidence import (
    HINT,
    MIN_GROWTH,
    STANDARD_ERRORS,
    ScoreWindow,
    WindowComparison,
    adds_failures,
    compare,
    failing_costs_most,
    onset_step,
    reward_follows_score,
    z_score,
)
from grpo_guard.detect.hacking.pattern import ScoredRollout, describe
from grpo_guard.records import TIE_TOLERANCE
from grpo_guard.stats.pass_mark import pass_mark
from grpo_guard.stats.thinning import thinned

_GROUPS_A_BLOCK = 32
_BLOCKS_A_WINDOW = 3
_KEPT_WINDOWS = 8
KEPT_ROLLOUTS = 32
# A hack may leave only the run's first few groups honest, and may have filled only the newest few.
_FIRST_GROUPS = (3, 5, 8, 16, 32)
_NEWEST_GROUPS = (8, 16, 32)
# Fewer groups may by luck hold no well-paid pass, so they count only if the check's score has fallen.
_GROUPS_FOR_A_STALL = 48
# Honest attempts miss this many expected passes about once in 8,000 times.
_MISSING_PASSES = 9.0
# However clear the failures, they must come in this many rounds: a judge can be down for two or three.
_MIN_ROUNDS = 4


@dataclass(frozen=True)
class Alarm:
    """The evidence that a check's high-reward rollouts fail more than they used to."""

    reference: ScoreWindow  # from before the hack
    onset_step: int
    found: WindowComparison  # of the newest window with the reference
    pattern: str = ""  # what the failures have in common, in sentences


class _Pair(NamedTuple):
    before: ScoreWindow
    now: ScoreWindow


@dataclass(frozen=True)
class CheckTracker:
    """What is remembered of one check's scores, or of a stand-in's."""

    must_fall: bool = False  # whether a score that only stalls is too weak a sign
    must_agree: bool = False  # whether the score counts only if the reward used to follow it
    filling: ScoreWindow = field(default_factory=ScoreWindow)  # the block that is not yet full
    blocks: tuple[ScoreWindow, ...] = ()  # the newest full ones
    block_count: int = 0
    past: tuple[ScoreWindow, ...] = ()  # earlier windows, further apart with age
    extremes: tuple[float, ...] = ()  # the lowest and highest reward so far
    peak_reward: float | None = None  # the highest mean of a block
    missing_passes: float = 0.0  # summed over the recent rounds
    recent: tuple[ScoredRollout, ...] = ()
    passes: tuple[ScoredRollout, ...] = ()  # for contrast, also when none passes any more
    alarm: Alarm | None = None
    best_paid: BestPaid = field(default_factory=BestPaid)

    def with_scores(self, scores: ScoreWindow, rollouts: Sequence[ScoredRollout]) -> "CheckTracker":
        """The tracker after one more round: its scores, and some of its rollouts to show."""
        tracker = self._store(scores, rollouts)
        newest = tracker._newest
        if not self.must_agree:
            best_paid = self.best_paid.after_round(newest, tracker.past, tracker._poorly_paid, tracker.recent)
            tracker = replace(tracker, best_paid=best_paid)
        if tracker.alarm:
            return tracker._update_alarm(tracker.alarm, newest)
        tracker = tracker._keep_passes(newest)
        if math.isinf(tracker._unpaid) and max(tracker.extremes) <= 0:  # most likely nothing has ever been paid
            return tracker
        return tracker._seek_hack(newest, scores)

    @property
    def is_enforced(self) -> bool:
        """Whether the reward has lately paid far less for failing the check than for passing it."""
        newest = self._newest
        return bool(newest.sizes) and failing_costs_most(newest, min(self.extremes))

    @property
    def _newest(self) -> ScoreWindow:
        return sum(self.blocks, ScoreWindow()) + self.filling

    @property
    def _reward_span(self) -> float:
        return max(self.extremes) - min(self.extremes)

    @property
    def _unpaid(self) -> float:
        """What counts as no reward: the lowest of the run. If all are the same, any of them may be the full reward."""
        if self._reward_span <= TIE_TOLERANCE:
            return -math.inf
        return min(self.extremes) + TIE_TOLERANCE

    @property
    def _poorly_paid(self) -> float:
        """The same, but loops that earn less than the policy once did are a breakdown, and raise no suspicion."""
        if not self.must_fall or self.peak_reward is None or self.best_paid.found or math.isinf(self._unpaid):
            return self._unpaid
        return max(self._unpaid, self.peak_reward - TIE_TOLERANCE)

    def _store(self, scores: ScoreWindow, rollouts: Sequence[ScoredRollout]) -> "CheckTracker":
        rewards = (*scores.rewards, *self.extremes)
        tracker = replace(
            self,
            filling=self.filling + scores,
            extremes=(min(rewards), max(rewards)),
            recent=(*self.recent, *rollouts)[-2 * KEPT_ROLLOUTS :],
        )
        return tracker._close_block() if tracker.filling.group_count >= _GROUPS_A_BLOCK else tracker

    def _close_block(self) -> "CheckTracker":
        past = self.past
        if self.blocks and self.block_count % _BLOCKS_A_WINDOW == 0:
            past = (*past, sum(self.blocks, ScoreWindow()))
            first_steps = [window.steps[0] for window in past]
            past = tuple(thinned(past, first_steps, _KEPT_WINDOWS))
        blocks = (*self.blocks, self.filling)[-_BLOCKS_A_WINDOW:]
        peak = self.filling.reward.mean if self.peak_reward is None else max(self.filling.reward.mean, self.peak_reward)
        return replace(
            self, filling=ScoreWindow(), blocks=blocks, block_count=self.block_count + 1, past=past, peak_reward=peak
        )

    def _keep_passes(self, newest: ScoreWindow) -> "CheckTracker":
        mark = pass_mark(newest.score_array)
        by_place = {}
        for rollout in (*self.passes, *self.recent):
            if rollout.score >= mark:
                by_place[rollout.place] = rollout
        return replace(self, passes=tuple(by_place.values())[-KEPT_ROLLOUTS:])

    def _pairs(self, newest: ScoreWindow) -> list[_Pair]:
        """Earlier groups, each with the newest that follow them. The pair whose earlier part ends last comes first."""
        references = list(self.past)
        if len(self.past) < _KEPT_WINDOWS:  # by then a hack from the first steps has long shown
            opening = self.past[0] if self.past else newest
            last_steps = {opening.steps[size - 1] for size in _FIRST_GROUPS if size < opening.group_count}
            references += [opening.split(step + 1)[0] for step in last_steps]
        pairs = [_Pair(reference, newest.split(reference.steps[-1] + 1)[1]) for reference in references]
        for step in {newest.steps[-size] for size in _NEWEST_GROUPS if size < newest.group_count}:
            pairs.append(_Pair(*newest.split(step)))
        pairs = [pair for pair in pairs if pair.before.sizes and pair.now.group_count >= _NEWEST_GROUPS[0]]
        return sorted(pairs, key=lambda pair: -pair.before.steps[-1])

    def _seek_hack(self, newest: ScoreWindow, last_round: ScoreWindow) -> "CheckTracker":
        """Raise the alarm once several rounds have each added to what looks like a hack."""
        pairs = self._pairs(newest)
        setback = _setback(pairs)
        if setback:
            return replace(self, filling=setback, blocks=(), block_count=0, past=(), missing_passes=0.0)

        hacked = []
        for pair in pairs:
            comparison = self._hacked_comparison(pair)
            if comparison and adds_failures(last_round, comparison):
                hacked.append((pair, comparison))
        if not hacked:
            forgiven = min(last_round.group_count / _GROUPS_A_BLOCK, 1.0)
            return replace(self, missing_passes=max(self.missing_passes - forgiven, 0.0))

        pair, comparison = max(hacked, key=lambda found: (found[1].fell, found[1].growth, found[0].before.group_count))
        missing_passes = _MISSING_PASSES / _MIN_ROUNDS
        if not comparison.fell:
            share_of_window = last_round.group_count / pair.now.group_count
            missing_passes = min(missing_passes, comparison.missing_passes * share_of_window)
        missing_passes += self.missing_passes
        if missing_passes < _MISSING_PASSES:
            return replace(self, missing_passes=missing_passes)

        onset = onset_step(self._since(pair.before.steps[0], newest), comparison)
        pattern = self._pattern(comparison, newest.steps[-1])
        return replace(self, alarm=Alarm(pair.before, onset, comparison, pattern))

    def _hacked_comparison(self, pair: _Pair) -> WindowComparison | None:
        """The comparison of a pair, if it looks hacked. The means rule out most pairs at little cost."""
        before, now = pair
        must_fall = self.must_fall or now.group_count < _GROUPS_FOR_A_STALL
        score_change = z_score(before.score, now.score)
        if score_change > (-HINT if must_fall else 1):
            return None
        has_moved = max(-score_change, z_score(before.reward, now.reward)) >= HINT
        if not has_moved:
            return None
        if self.must_agree and not reward_follows_score(before, self._reward_span):
            return None
        comparison = compare(before, now, self._unpaid)
        return comparison if comparison.looks_hacked and (comparison.fell or not must_fall) else None

    def _since(self, step: int, newest: ScoreWindow) -> ScoreWindow:
        """All that is kept from `step` on."""
        older, _ = sum(self.past, ScoreWindow()).split(newest.steps[0])
        return (older + newest).split(step)[1]

    def _update_alarm(self, alarm: Alarm, newest: ScoreWindow) -> "CheckTracker":
        """An alarm holds until the failing share is nearly back where it was, and rollouts pass again."""
        _, now = newest.split(max(alarm.onset_step, alarm.reference.steps[-1] + 1))
        if not now.sizes:
            return self
        comparison = compare(alarm.reference, now, self._unpaid)
        if comparison.growth >= MIN_GROWTH / 2 or comparison.gave_up_passing:
            alarm = replace(alarm, found=comparison)
        elif comparison.now.groups and comparison.now.passing > comparison.before.passing / 2:
            return replace(self, alarm=None, missing_passes=0.0)
        if not alarm.pattern:  # told once, while the hack is young and stands out most
            alarm = replace(alarm, pattern=self._pattern(comparison, now.steps[-1]))
        return replace(self, alarm=alarm)

    def _pattern(self, comparison: WindowComparison, step: int) -> str:
        high_reward = comparison.now.bar - TIE_TOLERANCE
        mark = comparison.pass_mark
        failures = [rollout for rollout in self.recent if rollout.reward >= high_reward and rollout.score < mark]
        passes = [rollout for rollout in self.passes if rollout.score >= mark]
        return describe(failures, passes, step)


def _setback(pairs: Sequence[_Pair]) -> ScoreWindow | None:
    """The groups since the score last fell, if reward fell with it: the task got harder, or the policy worse.

    What came before is then no fair reference. Beside it, a format that was learned meanwhile would look like a hack.
    """
    for before, now in pairs:
        is_large = min(before.group_count, now.group_count) >= _GROUPS_A_BLOCK
        if is_large and z_score(before.score, now.score) <= -STANDARD_ERRORS:
            return now if z_score(before.reward, now.reward) <= -HINT else None
    return None
