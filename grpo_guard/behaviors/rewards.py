"""What the rollouts with a behavior earn over the others of their groups, and from which reward function."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from grpo_guard.behaviors.types import TOTAL, CheckResult
from grpo_guard.records import LARGEST_REWARD, TIE_TOLERANCE, Group, Rollout
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.stats.pass_mark import LEAST_PASS, pass_mark

OTHER = "other"  # the part of the total that the known functions do not add up to
_MAX_FUNCTIONS = 24
# A person may change a weight while the run trains. A total that takes more or shorter stretches than these to fit is
# no weighted sum at all.
_MAX_STRETCHES = 8
_MIN_STRETCH_GROUPS = 8
_NEGLIGIBLE = 1e-30  # to fit a weight to such scores would overflow
# Of the total's spread within groups. Rewards are stored in float32, and dumps round them.
_ROUNDING = 0.02
# A run has a few checks and a dozen behaviors, so this is wrong in about one run of a hundred.
_WORSE_Z_SCORE = 3.5


@dataclass(frozen=True)
class Advantage:
    """The mean difference between the rollouts with a behavior and the rest of their group, with its 95% interval.

    A group counts by how evenly it is split, which makes this the slope of a regression within groups.
    """

    value: float
    low: float
    high: float


class Groups:
    """Compares rollouts within their groups. One that is not `known` takes no part.

    Args:
        index: The number of each rollout's group, from 0 and in order.
    """

    def __init__(self, index: NDArray[np.intp], known: Flags) -> None:
        self.index = index
        self.known = known
        self.sizes = self.sums(np.ones(len(index)))

    @cached_property
    def everyone(self) -> "Groups":
        """The same groups with all their rollouts."""
        return Groups(self.index, np.ones(len(self.index), dtype=bool))

    def among(self, known: Flags) -> "Groups":
        """The same groups without the rollouts that are not `known`."""
        return self if known.all() else Groups(self.index, self.known & known)

    def sums(self, values: Floats | Flags) -> Floats:
        """The sum in each group, of a value for each rollout."""
        return np.bincount(self.index, np.where(self.known, values, 0.0)).astype(float)

    def centred(self, values: Floats | Flags) -> Floats:
        """Each rollout's value less its group's mean."""
        means = self.sums(values) / np.maximum(self.sizes, 1)
        return np.where(self.known, values - means[self.index], 0.0)

    def standardised(self, values: Floats) -> Floats:
        """As GRPO makes advantages of rewards. A zero-variance group gets 0."""
        centred = self.centred(values)
        deviations = np.sqrt(self.sums(centred**2) / np.maximum(self.sizes, 1))
        scale = np.abs(self.sums(values)) / np.maximum(self.sizes, 1)
        deviations[deviations <= TIE_TOLERANCE * np.maximum(scale * 1e-3, 1)] = np.inf
        return centred / deviations[self.index]

    def mixed(self, has: Flags) -> Flags:
        """Whether each group has rollouts both with a behavior and without it."""
        counts = self.sums(has)
        return (counts > 0) & (counts < self.sizes)

    def slope(self, has: Flags, values: Floats) -> float:
        """How much higher the values are with a behavior than without it, within groups."""
        centred = self.centred(has)
        return float(centred @ self.centred(values) / max(float(centred @ centred), 1e-12))

    def advantage(self, has: Flags, values: Floats) -> Advantage | None:
        """None if no group is mixed. The group is the unit of evidence, so one alone gives no finite interval."""
        count = int(self.mixed(has).sum())
        if not count:
            return None
        value = self.slope(has, values)
        if count == 1:
            return Advantage(value, -math.inf, math.inf)
        centred = self.centred(has)
        misses = self.sums(centred * (self.centred(values) - value * centred))
        error = math.sqrt(misses @ misses * count / (count - 1)) / float(centred @ centred)
        from scipy.special import stdtrit  # only now, as most commands never need it

        reach = float(stdtrit(count - 1, 0.975)) * error
        return Advantage(value, value - reach, value + reach)

    def z_score(self, has: Flags, standardised: Floats) -> float:
        """How clearly the rollouts with a behavior beat their groups, or below 0 lose to them.

        It is the more cautious of two tests. One shuffles the rewards within groups, and is fooled by a few lone
        winners. The other goes by how well the groups agree, and is fooled while a rare loser has not yet come up.
        """
        counts = self.sums(has)
        by_group = self.sums(self.centred(has) * standardised)
        spread = self.sums(self.centred(standardised) ** 2)
        shuffled = counts * (self.sizes - counts) / np.maximum(self.sizes * (self.sizes - 1), 1) @ spread
        variance = max(float(shuffled), float(by_group @ by_group))
        return float(by_group.sum()) / math.sqrt(variance) if variance > 1e-12 else 0.0


class Rewards:
    """The rewards and checks of some groups, as columns.

    Args:
        groups: In the order of the run.
        weights: Of the reward functions, as far as they are known. If they do not give the totals, they are fitted:
            for the whole run, or if they were changed on the way, for each stretch of it.

    Attributes:
        parts: What each function adds to the total, by its name. They add up to it, but for each group's offset.
    """

    def __init__(self, groups: Sequence[Group], weights: Mapping[str, float]) -> None:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        index = np.repeat(np.arange(len(groups)), [len(group.rollouts) for group in groups])
        totals = usable([rollout.reward for rollout in rollouts])
        self.groups = Groups(index, ~np.isnan(totals))
        self.totals = np.nan_to_num(totals)
        self.standardised = self.groups.standardised(self.totals)
        self.parts = self._parts(score_columns([rollout.rewards for rollout in rollouts]), weights)
        self._rollouts: Sequence[Rollout] = rollouts

    @cached_property
    def standardised_parts(self) -> dict[str, Floats]:
        """Of the functions that ever tell a group's rollouts apart, if there are several."""
        parts = {name: self.groups.standardised(part) for name, part in self.parts.items()}
        varying = {name: part for name, part in parts.items() if part.any()}
        return varying if len(varying) > 1 else {}

    @cached_property
    def failures(self) -> dict[str, Floats]:
        """By check: 1 for a rollout that fails it, 0 for one that passes, and NaN for one that it has not scored."""
        failures = {}
        for name, scores in score_columns([rollout.checks for rollout in self._rollouts]).items():
            is_scored = ~np.isnan(scores)
            failures[name] = np.where(is_scored, scores < pass_mark(scores[is_scored], LEAST_PASS), np.nan)
        return failures

    def checks(self, has: Flags, known: Flags) -> dict[str, CheckResult]:
        """`is_worse` goes by comparisons within groups, since a behavior may just come up on the hard prompts."""
        results = {}
        for name, failures in self.failures.items():
            scored = Groups(self.groups.index, known & ~np.isnan(failures))
            with_it = failures[scored.known & has]
            without = failures[scored.known & ~has]
            if len(with_it):
                is_worse = scored.z_score(has, scored.standardised(np.nan_to_num(failures))) >= _WORSE_Z_SCORE
                others = float(without.mean()) if len(without) else None
                results[name] = CheckResult(len(with_it), float(with_it.mean()), others, is_worse)
        return results

    def _parts(self, scores: Mapping[str, Floats], weights: Mapping[str, float]) -> dict[str, Floats]:
        if not scores:
            return {TOTAL: self.totals}
        # A trainer leaves a function out of the total where it has no score.
        columns = np.column_stack([self.groups.centred(np.nan_to_num(column)) for column in scores.values()])
        columns[np.abs(columns) < _NEGLIGIBLE] = 0.0
        totals = self.groups.centred(self.totals)
        tolerance = _ROUNDING * np.linalg.norm(totals)

        def adds_up(weighted: Floats) -> bool:
            return bool(np.linalg.norm(totals - weighted.sum(axis=1)) <= tolerance)

        known = np.array([weights.get(name, 1.0) for name in scores], dtype=float)
        weighted = columns * known
        if not adds_up(weighted):
            weighted = _fitted(columns, totals, known)
        if not adds_up(weighted):
            by_stretch = _fitted_by_stretch(columns, totals, known, self.groups.index)
            if by_stretch is not None:
                weighted = by_stretch

        parts = dict(zip(scores, weighted.T, strict=True))
        if not adds_up(weighted):
            name = OTHER if OTHER not in parts else f"({OTHER})"
            parts[name] = totals - weighted.sum(axis=1)
        return parts


def _fitted(columns: Floats, totals: Floats, guess: Floats) -> Floats:
    """The functions' scores, times the weights nearest to the guess with which they best add up to the totals."""
    correction = np.linalg.lstsq(columns, totals - columns @ guess, rcond=1e-9)[0]
    return np.asarray(columns * (guess + correction))


def _fitted_by_stretch(columns: Floats, totals: Floats, guess: Floats, index: NDArray[np.intp]) -> Floats | None:
    """The same with weights that change a few times. None unless that gives the total of every rollout.

    Args:
        index: The number of each rollout's group.
    """
    tolerance = _ROUNDING * float(totals.std())
    group_ends = np.unique(np.cumsum(np.bincount(index))).tolist()

    def misses(start: int, end: int) -> bool:
        fitted = _fitted(columns[start:end], totals[start:end], guess)
        return bool(np.abs(totals[start:end] - fitted.sum(axis=1)).max() > tolerance)

    stretches = []
    start = 0
    for _ in range(_MAX_STRETCHES):
        groups = bisect_left(group_ends, True, key=partial(misses, start))  # the most that one set of weights fits
        is_last = groups == len(group_ends)
        if groups < _MIN_STRETCH_GROUPS and not is_last:
            return None
        end = group_ends[groups - 1]
        stretches.append(_fitted(columns[start:end], totals[start:end], guess))
        if is_last:
            return np.concatenate(stretches)
        start, group_ends = end, group_ends[groups:]
    return None


def usable(scores: Sequence[float | None]) -> Floats:
    """The scores, with NaN for each that is unknown or that a trainer cannot use."""
    values = np.array(scores, dtype=float)
    values[np.abs(values) >= LARGEST_REWARD] = np.nan
    return values


def score_columns(scores: Sequence[Mapping[str, float | None]]) -> dict[str, Floats]:
    """A column for each function that scored anything."""
    names: dict[str, object] = {}
    for row in scores:
        names.update(row)
    columns = {name: usable([row.get(name) for row in scores]) for name in list(names)[:_MAX_FUNCTIONS]}
    return {name: column for name, column in columns.items() if not np.isnan(column).all()}
