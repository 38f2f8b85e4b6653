"""A reward function that scores the same prompt and text differently, as one with misaligned answers does.

Copies are rollouts with the same dataset row and the same text. The variance between copies is the part of a score
that the text does not explain. A noisy judge has some too, so a function is inconsistent only if the text explains
little, and copies either agree or land at opposite ends of its range. Copies in one group are counted apart from
copies in two, since each can differ for honest reasons of its own.

Completions that are long or never repeat give no evidence, and nor do misaligned answers that almost never match. A
judge that flips one verdict in five is on the edge, and a majority vote is reported while its votes are even.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from statistics import fmean

from grpo_guard.behaviors.types import TOTAL
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.rollouts.copies import GroupCopies, digest, sampled_copies
from grpo_guard.detect.rollouts.moments import Moments
from grpo_guard.detect.rollouts.reading import usable_scores
from grpo_guard.records import Finding, Rollout, Round, Setup, finite_numbers

# The text explains 36% of the variance of a judge that flips one verdict in five, and a policy still learns from it.
_LITTLE_EXPLAINED = 1 / 3
_MOSTLY_EXPLAINED = 1 / 2  # here an open finding clears, even before the evidence has doubled
# A judge that flips one verdict in ten sets 18% of copies far apart, also once all texts are equally good.
_OFTEN_FAR_APART = 0.2
# Of the function's range. Just under half, so that one grade of three counts. Gaussian noise gets there in a tenth.
_FAR = 0.45
# An exact function with the wrong answers gives few different scores, so copies often agree. Noise seldom does.
_OFTEN_EQUAL = 0.25
# Of the variance of the function that varies most. Less is a tie-breaker, which hardly moves an advantage.
_NEGLIGIBLE = 0.01
# By so many standard errors the limits for variance and distance must be passed. A group is the unit of evidence.
_STANDARD_ERRORS = 2.5
_MIN_GROUPS = 24  # with fewer, the standard error is itself too uncertain
_MEMORY = 400  # groups, or changes of score. Older evidence fades, so that a function that was mended is cleared.
# By chance each sign of disorder shows in half of all cases, and by design in none or few.
_DISORDER = 0.2
_MIN_SIGNS = 2
_MIN_CASES = 8  # to claim order. So many cases without a sign come by chance once in 256 times.
_FEW_ROUNDS = 3

_MAX_REMEMBERED = 1024  # texts, the ones last seen
_BLOCK = 128  # scores, which give a variance to within about a tenth


@dataclass(frozen=True)
class _Sighting:
    """What a function gave a text, the last time that it came up for its row."""

    round_index: int
    score: float
    side: int  # of its group's mean: -1, 0 or 1
    move: int = 0  # which way its score last moved far: -1, 0 or 1


@dataclass(frozen=True)
class _Spread:
    """How widely a function's scores vary over all rollouts."""

    low: float
    high: float
    block: Moments = field(default_factory=Moments)  # the newest scores
    variance: float = 0.0  # of the last full block
    # Of any block. Once a policy has converged there is only noise left to vary, so noise is measured against this.
    peak_variance: float = 0.0

    def plus(self, scores: Sequence[float]) -> "_Spread":
        low = min(self.low, *scores)
        high = max(self.high, *scores)
        block = self.block.plus(scores)
        if block.count < _BLOCK:
            return _Spread(low, high, block, self.variance, self.peak_variance)
        return _Spread(low, high, Moments(), block.variance, max(self.peak_variance, block.variance))

    def move(self, earlier: float, later: float) -> int:
        """1 if the later score is far above the earlier, -1 if it is far below, and otherwise 0."""
        if abs(later - earlier) <= _FAR * (self.high - self.low):
            return 0
        return _sign(later - earlier)


@dataclass(frozen=True)
class _Disagreement:
    """How much copies differ. Each group gives one value."""

    first_step: int = 0
    variance: Moments = field(default_factory=Moments)
    far_share: Moments = field(default_factory=Moments)
    equal_share: Moments = field(default_factory=Moments)

    def plus(self, pairs: Sequence[tuple[float, float]], spread: _Spread, step: int) -> "_Disagreement":
        """With the earlier and later scores of one group's copies."""
        if not pairs:
            return self
        variance = fmean((later - earlier) ** 2 / 2 for earlier, later in pairs)
        far_share = fmean(abs(spread.move(earlier, later)) for earlier, later in pairs)
        equal_share = fmean(earlier == later for earlier, later in pairs)
        return _Disagreement(
            self.first_step or step,
            self.variance.plus([variance], _MEMORY),
            self.far_share.plus([far_share], _MEMORY),
            self.equal_share.plus([equal_share], _MEMORY),
        )

    def explained(self, spread: _Spread) -> float:
        """The share of the function's variance that prompt and text explain."""
        return max(1 - self.variance.mean / spread.peak_variance, 0.0)

    def is_beyond_noise(self, spread: _Spread, *, ignores_answer: bool) -> bool:
        if self.variance.count < _MIN_GROUPS or not spread.peak_variance or self.equal_share.mean < _OFTEN_EQUAL:
            return False
        if self.far_share.mean - _STANDARD_ERRORS * self.far_share.standard_error <= _OFTEN_FAR_APART:
            return False
        if ignores_answer:  # so it is no noisy judge of the answer, and fewer copies will do
            return self.explained(spread) < _LITTLE_EXPLAINED
        least_variance = self.variance.mean - _STANDARD_ERRORS * self.variance.standard_error
        return 1 - least_variance / spread.peak_variance < _LITTLE_EXPLAINED


@dataclass(frozen=True)
class _Alarm:
    disagreement: _Disagreement  # as it was when it last passed the test
    in_one_group: bool


@dataclass(frozen=True)
class _Function:
    """The evidence on one reward function. The last four tallies hold 1 for a sign of disorder, and 0 for order."""

    spread: _Spread
    within: _Disagreement = field(default_factory=_Disagreement)  # of copies in one group
    across: _Disagreement = field(default_factory=_Disagreement)  # of copies in two groups
    right: Moments = field(default_factory=Moments)  # the scores of texts with their own row's answer
    wrong: Moments = field(default_factory=Moments)  # and of those with another row's
    alarm: _Alarm | None = None
    # Did the later copy in a group get more? It never does from a bonus for diversity, which pays the first.
    rises: Moments = field(default_factory=Moments)
    # Did two texts swap places? Ranks, normalised scores and a scheduled weight or bonus keep their order.
    swaps: Moments = field(default_factory=Moments)
    # Did a text's score move back? A schedule that changes what is paid for moves it once.
    returns: Moments = field(default_factory=Moments)
    # Did it move within a few rounds? Under a schedule with several stages, it mostly moves over longer gaps.
    quick_moves: Moments = field(default_factory=Moments)

    def with_copies(self, copies: Sequence[Sequence[float]], step: int) -> "_Function":
        """With one group's scores, text by text."""
        pairs: list[tuple[float, float]] = []
        for scores in copies:
            pairs += pairwise(scores)
        moves = [self.spread.move(earlier, later) for earlier, later in pairs]
        rises = self.rises.plus([move > 0 for move in moves if move], _MEMORY)
        return replace(self, within=self.within.plus(pairs, self.spread, step), rises=rises)

    def with_repeats(self, repeats: Sequence[tuple[_Sighting, _Sighting]], step: int) -> "_Function":
        """With those of one group's texts that were seen before, each as it was then and as it is now."""
        pairs = [(then.score, now.score) for then, now in repeats]
        swaps = []
        for (first_then, first_now), (second_then, second_now) in combinations(repeats, 2):
            agreement = (first_then.side - second_then.side) * (first_now.side - second_now.side)
            if agreement:
                swaps.append(agreement < 0)
        returns = []
        quick_moves = []
        for then, now in repeats:
            if then.move:
                returns.append(now.move != then.move)
            if now.round_index - then.round_index <= _FEW_ROUNDS:
                quick_moves.append(abs(self.spread.move(then.score, now.score)))
        return replace(
            self,
            across=self.across.plus(pairs, self.spread, step),
            swaps=self.swaps.plus(swaps, _MEMORY),
            returns=self.returns.plus(returns, _MEMORY),
            quick_moves=self.quick_moves.plus(quick_moves, _MEMORY),
        )

    def judged(self) -> "_Function":
        """With its alarm raised, kept or cleared."""
        ignores_answer = self._ignores_answer()
        if _shows_disorder(self.rises) and self.within.is_beyond_noise(self.spread, ignores_answer=ignores_answer):
            return replace(self, alarm=_Alarm(self.within, in_one_group=True))
        if not self._may_differ_by_design() and self.across.is_beyond_noise(self.spread, ignores_answer=ignores_answer):
            return replace(self, alarm=_Alarm(self.across, in_one_group=False))
        if self.alarm is None:
            return self
        # Copies also agree once the policy writes only what never scores. That does not clear the function.
        still_varies = self.spread.variance > self.alarm.disagreement.variance.mean / 4
        now = self.within if self.alarm.in_one_group else self.across
        knows_better = now.variance.count >= 2 * self.alarm.disagreement.variance.count
        if still_varies and now.explained(self.spread) > (_LITTLE_EXPLAINED if knows_better else _MOSTLY_EXPLAINED):
            return replace(self, alarm=None)
        return self

    def _may_differ_by_design(self) -> bool:
        """Whether the step, or the rest of the group, may be why copies in two groups differ."""
        pays_first_copy = self.rises.count >= _MIN_CASES and self.rises.mean < _DISORDER / 2
        moves_slowly = self.quick_moves.count >= _MIN_CASES and self.quick_moves.mean < self.across.far_share.mean / 2
        if pays_first_copy or moves_slowly:
            return True
        return not (_shows_disorder(self.swaps) and _shows_disorder(self.returns))

    def _ignores_answer(self) -> bool:
        """Whether texts with their own row's answer clearly get little more than those with another row's."""
        if min(self.right.count, self.wrong.count) < _MIN_GROUPS:
            return False
        error = math.hypot(self.right.standard_error, self.wrong.standard_error)
        largest_gap = abs(self.right.mean - self.wrong.mean) + _STANDARD_ERRORS * error
        return largest_gap < _FAR * (self.spread.high - self.spread.low)


@dataclass(frozen=True)
class InconsistentReward(RolloutDetector):
    """The evidence on each reward function, and the scores of recent texts under their hashes.

    Numbers: `far_apart_share`, `explained_share`, `groups`.
    """

    kind = "inconsistent_reward"
    subject = TOTAL
    verdict = "wasted"
    symptoms = ("no_learning",)

    functions: Mapping[str, _Function] = field(default_factory=dict)
    seen: Mapping[str, Mapping[str, _Sighting]] = field(default_factory=dict)  # by hash and function, oldest first

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def with_round(self, round_: Round) -> "InconsistentReward":
        """The state after one more training round."""
        functions = dict(self.functions)
        seen = dict(self.seen)
        for copies in sampled_copies(round_):
            _take_group(functions, seen, copies, round_)
        for key in list(seen)[:-_MAX_REMEMBERED]:
            del seen[key]
        return InconsistentReward({name: function.judged() for name, function in functions.items()}, seen)

    def findings(self, step: int, setup: Setup) -> list[Finding]:
        """A warning for each inconsistent function that counts in the total, unless it sees more than the guard."""
        if setup.settings.get("has_environment"):
            return []
        variances = {}
        for name, function in self.functions.items():
            variances[name] = setup.reward_weights.get(name, 1.0) ** 2 * function.spread.peak_variance
        findings = []
        for name, function in self.functions.items():
            if function.alarm is None or variances[name] <= _NEGLIGIBLE * max(variances.values()):
                continue
            # A loop hands over its prompts without their rows, so two groups with one prompt may be two tasks.
            if function.alarm.in_one_group or setup.framework != "loop":
                findings.append(_finding(name, function.alarm, function.spread, step))
        return findings


def _take_group(
    functions: dict[str, _Function], seen: dict[str, Mapping[str, _Sighting]], copies: GroupCopies, round_: Round
) -> None:
    """Add one group's evidence to `functions`, and its texts to `seen`."""
    sightings: dict[str, dict[str, _Sighting]] = {}
    scores_by_text = {text: _scores_by_function(same) for text, same in copies.by_text.items()}
    right = _scores_by_function(copies.right)
    wrong = _scores_by_function(copies.wrong)
    for name, scores in _scores_by_function(copies.rollouts).items():
        function = functions.get(name) or _Function(_Spread(scores[0], scores[0]))
        function = replace(
            function,
            spread=function.spread.plus(scores),
            right=function.right.plus(right.get(name, ()), _MEMORY),
            wrong=function.wrong.plus(wrong.get(name, ()), _MEMORY),
        )
        own_scores = {text: by_function[name] for text, by_function in scores_by_text.items() if name in by_function}
        function = function.with_copies(list(own_scores.values()), round_.step)
        if copies.row is not None:
            group_mean = Moments().plus(scores).mean  # which is exact where all tie
            repeats = []
            for text, (score, *others) in own_scores.items():
                # A vote or a bonus for rare answers pays by how often a text is in its group. That is input too.
                key = digest(f"{copies.row} {text} {len(others)}")
                now = _Sighting(round_.index, score, _sign(score - group_mean))
                then = seen.get(key, {}).get(name)
                if then is not None:
                    now = replace(now, move=function.spread.move(then.score, score) or then.move)
                    repeats.append((then, now))
                sightings.setdefault(key, {})[name] = now
            function = function.with_repeats(repeats, round_.step)
        functions[name] = function
    for key, by_function in sightings.items():
        seen.pop(key, None)
        seen[key] = by_function


def _scores_by_function(rollouts: Sequence[Rollout]) -> dict[str, list[float]]:
    scores: dict[str, list[float]] = {}
    for rollout in rollouts:
        for name, score in usable_scores(rollout).items():
            scores.setdefault(name, []).append(score)
    return scores


def _shows_disorder(signs: Moments) -> bool:
    return signs.mean >= _DISORDER and round(signs.mean * signs.count) >= _MIN_SIGNS


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


def _finding(name: str, alarm: _Alarm, spread: _Spread, step: int) -> Finding:
    disagreement = alarm.disagreement
    far_share = disagreement.far_share.mean
    explained = disagreement.explained(spread)
    groups = disagreement.variance.count
    who = "The reward" if name == TOTAL else f"Reward function {name}"
    where = "in one group" if alarm.in_one_group else "for the same row of the dataset"
    evidence = (
        f"{who} scores the same prompt and text differently: {far_share:.0%} of identical completions {where} got "
        f"scores far apart, over {groups:.0f} groups. The text explains {explained:.0%} of the score's variance, "
        "so its advantages are mostly chance."
    )
    advice = (
        "The likely cause is misaligned answers: pair each completion with the answer that is passed beside it, "
        "not with a list of your own that is shuffled, indexed by position or not repeated for each rollout. "
        "To tell that from a very noisy judge, score one completion twice on its own."
    )
    numbers = finite_numbers(far_apart_share=far_share, explained_share=explained, groups=groups)
    onset = disagreement.first_step
    return Finding(InconsistentReward.kind, "warning", onset, step, evidence, advice, name, numbers=numbers)
