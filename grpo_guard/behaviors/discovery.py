"""Picks, from thousands of candidates, the few habits that account for the rewards and for what changed.

It is forward selection. The candidate that explains most is taken, those that nearly always go with it are merged
into it, and the next is judged only by what is still unexplained. So one habit is one row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from grpo_guard.behaviors.candidates import Candidates
from grpo_guard.behaviors.habits import Habit, are_alike, controls_of, correlation, weight_of
from grpo_guard.behaviors.rewards import Groups, Rewards
from grpo_guard.behaviors.timeline import TREND_TESTS, Timeline, is_material, size_of_change
from grpo_guard.stats.arrays import Flags, Floats

# With this correlation, rare phrases are ways to say one thing, and a phrase may ride along with a habit.
RELATED = 0.3
# The chance that a run has any false "paid", for traits and phrases each. "Penalised" has as much again.
_FALSE_CLAIMS = 0.012
_LOOK_ALIKE = 0.75  # a correlation
_CLEAR_Z_SCORE = 3.0  # for a question that is asked of only a few candidates
_USUAL = 0.5  # a phrase that so many rollouts had from the start is no part of a new style
_MIN_MIXED_GROUPS = 8
_MAX_REWARDED = 14
_MAX_CHANGED = 5
_MAX_RIDERS = 2
_MAX_TRIES = 200
_COMPANIONS = 12
_RARE = 0.25  # of the rollouts
_TAIL = 0.15  # of them: that the very shortest or longest lose says nothing of the others
# Of a habit and its opposite, the one that is paid, or that spreads, is shown.
_OPPOSITE = 0.88


@dataclass(frozen=True)
class Bars:
    """The z-scores that correct for the number of candidates (Bonferroni)."""

    trait: float
    phrase: float

    @classmethod
    def of(cls, candidates: Candidates, is_tried: Flags, tests_each: int) -> "Bars":
        counts = (np.count_nonzero(is_tried & candidates.is_trait), np.count_nonzero(is_tried & ~candidates.is_trait))
        return cls(*(bar_for(int(count) * tests_each) for count in counts))

    def by_row(self, candidates: Candidates) -> Floats:
        return np.where(candidates.is_trait, self.trait, self.phrase)


def bar_for(tests: int) -> float:
    """The z-score that one of so many tests must reach, so that all together seldom make a false claim."""
    return -NormalDist().inv_cdf(_FALSE_CLAIMS / max(tests, 1))


class _Basis:
    """Orthonormal directions: what the habits that were taken account for."""

    def __init__(self) -> None:
        self._directions: list[Floats] = []

    def add(self, centred: Floats) -> Floats | None:
        """Returns the new direction, if there is one."""
        rest = centred
        for direction in self._directions:
            rest = rest - (direction @ rest) * direction
        size = float(np.linalg.norm(rest))
        if size <= 1e-6 * float(np.linalg.norm(centred)):
            return None
        self._directions.append(rest / size)
        return self._directions[-1]


class Discovery:
    """The habits among some candidates. The constructor searches for them.

    Attributes:
        habits: In the order in which they were found.
        tried: How many candidates there were.
    """

    def __init__(self, candidates: Candidates, rewards: Rewards, timeline: Timeline) -> None:
        self._candidates = candidates
        self._rewards = rewards
        self._timeline = timeline
        self._is_free = candidates.preference > 0  # not yet part of a habit
        self.tried = int(np.count_nonzero(self._is_free))
        self.trend_bars = Bars.of(candidates, self._is_free, tests_each=TREND_TESTS)
        self.habits: list[Habit] = []
        self.reward_bars = self._take_the_rewarded()
        self._join_related_phrases()
        self._turn_length_round()
        if timeline.has_length:
            self._take_the_changed()
            self._join_a_style()
        self._take_riders()

    def free_traits(self) -> Iterator[Habit]:
        """The traits that are in no habit yet. The caller gives those that it wants to `take`."""
        for row in range(len(self._candidates.traits)):
            if self._is_free[row]:
                yield Habit([row], self._candidates.has(row), novelty=0.3)

    def take(self, habit: Habit) -> Habit:
        """Add a habit, and merge into it the candidates that nearly always go with it."""
        candidates = self._candidates
        (row,) = habit.rows
        correlations = candidates.correlations(habit.has)
        is_same = are_alike(correlations, candidates.sums(habit.has), candidates.counts, float(habit.has.sum()))
        self._is_free[row] = False
        alike = np.flatnonzero(self._is_free & is_same & (correlations > 0))
        order = np.argsort(-(correlations * candidates.preference)[alike], kind="stable")
        habit.companions = alike[order[:_COMPANIONS]].tolist()
        self._is_free[is_same] = False
        self._is_free[self._family(row)] = False
        self.habits.append(habit)
        return habit

    def _take_the_rewarded(self) -> Bars:
        """By the total reward, and by each function's, since a small one is drowned in the noise of the others."""
        candidates, groups = self._candidates, self._rewards.groups
        targets = np.column_stack([self._rewards.standardised, *self._rewards.standardised_parts.values()])
        mixed, spread, variances = self._within_groups(targets)
        is_open = self._is_free & (mixed >= _MIN_MIXED_GROUPS)
        bars = Bars.of(candidates, is_open, targets.shape[1])
        bar = bars.by_row(candidates)

        unexplained = candidates.sums(targets)  # of each candidate's sum of advantages
        spread_left = spread.copy()
        basis = _Basis()
        while len(self.habits) < _MAX_REWARDED:
            part_left = np.maximum(spread_left / np.maximum(spread, 1e-9), 0.2)
            z_scores = unexplained / np.sqrt(np.maximum(variances * part_left[:, None], 1e-9))
            best_targets = np.abs(z_scores).argmax(axis=1)
            best = z_scores[np.arange(len(candidates)), best_targets]
            scores = np.where(best < 0, -_OPPOSITE * best, best) * candidates.preference
            chosen = None
            for row in _best_first(scores, is_open & self._is_free & (np.abs(best) >= bar)):
                target = np.sign(best[row]) * targets[:, best_targets[row]]
                if groups.z_score(candidates.has(row), target) >= bar[row]:
                    rivals = np.sign(best[row]) * z_scores[:, best_targets[row]] * (is_open & self._is_free)
                    row = self._unless_outdone(row, rivals, target, bar)
                    chosen = self._telling_threshold(row, target, bar[row])
                    break
                is_open[row] = False
            if chosen is None:
                break
            was_free = self._is_free.copy()
            habit = self.take(Habit([chosen], candidates.has(chosen), moves_reward=True))
            for values in controls_of(candidates, habit):
                direction = basis.add(groups.centred(values))
                if direction is not None:
                    overlap = candidates.sums(direction)
                    unexplained -= np.outer(overlap, direction @ targets)
                    spread_left -= overlap**2
            part_left = np.maximum(spread_left / np.maximum(spread, 1e-9), 0.05)
            is_paid_apart = unexplained / np.sqrt(np.maximum(variances * part_left[:, None], 1e-9)) >= bar[:, None]
            self._release(habit, was_free & is_open, is_paid_apart, z_scores[chosen])
        return bars

    def _release(self, habit: Habit, was_free: Flags, is_paid_apart: Flags, own_z_scores: Floats) -> None:
        """Undo the merging of what another function pays for, or what is paid beyond one of the user's behaviors.

        Args:
            is_paid_apart: By candidate and target, whether it is still paid with the habits so far held equal.
            own_z_scores: Of the habit, by target. The first is the total.
        """
        trait = self._candidates.trait(habit.rows[0])
        targets = list(range(len(own_z_scores)))
        if not trait or trait.source != "yours":
            payer = 1 + int(np.abs(own_z_scores[1:]).argmax()) if len(targets) > 1 else 0
            targets = [target for target in targets[1:] if target != payer]
        is_released = was_free & ~self._is_free & is_paid_apart[:, targets].any(axis=1)
        is_released[self._family(habit.rows[0])] = False
        self._is_free |= is_released
        habit.companions = [row for row in habit.companions if not is_released[row]]

    def _unless_outdone(self, row: int, z_scores: Floats, target: Floats, bar: Floats) -> int:
        """A built-in behavior gives way to a look-alike that clearly accounts for its advantage and for more."""
        candidates, groups = self._candidates, self._rewards.groups
        trait = candidates.trait(row)
        if trait is None or trait.source != "built in":
            return row
        correlations = candidates.correlations(candidates.has(row))
        scores = z_scores * np.minimum(candidates.preference, 1) * (correlations >= _LOOK_ALIKE)
        rival = int(scores.argmax())
        alike = float(correlations[rival])
        if not _LOOK_ALIKE <= alike < 0.9999 or groups.z_score(candidates.has(rival), target) < bar[rival]:
            return row
        own, other = (z_scores[[row, rival]] - alike * z_scores[[rival, row]]) / np.sqrt(1 - alike**2)
        return rival if other >= _CLEAR_Z_SCORE and own < _CLEAR_Z_SCORE - 1 else row

    def _within_groups(self, targets: Floats) -> tuple[Floats, Floats, Floats]:
        """By candidate: its mixed groups, its sum of squares, and the variance of its sum under a shuffle."""
        groups = self._rewards.groups
        cells = self._candidates.counts_by(groups.index, groups.known)
        cells.data *= groups.sizes[cells.indices].astype(np.float32) - cells.data  # now the pairs with and without
        is_untied = np.column_stack([groups.sums(target != 0) > 0 for target in targets.T])
        spread = cells @ (1 / np.maximum(groups.sizes, 1)).astype(np.float32)
        variances = cells @ (is_untied / np.maximum(groups.sizes - 1, 1)[:, None]).astype(np.float32)
        cells.data = np.sign(cells.data)
        mixed = cells @ is_untied.any(axis=1).astype(np.float32)
        return mixed.astype(float), spread.astype(float), variances.astype(float)

    def _family(self, row: int) -> list[int]:
        trait = self._candidates.trait(row)
        if trait is None or not trait.family:
            return [row]
        return [number for number, other in enumerate(self._candidates.traits) if other.family == trait.family]

    def _telling_threshold(self, row: int, target: Floats, bar: float) -> int | None:
        """Of a trait's family, the paid one that matters most. The median split explains more, but shows the least."""
        groups = self._rewards.groups
        weights = {}
        for member in self._family(row):
            has = self._candidates.has(member)
            z_score = groups.z_score(has, target)
            if z_score >= bar:
                weights[member] = weight_of(groups.slope(has, target), z_score, float(has.mean()))
        return max(weights, key=weights.__getitem__, default=None)

    def _join_related_phrases(self) -> None:
        """Rare phrases that often come together and are paid alike, such as the words of a stuffed list, are one."""
        kept: list[Habit] = []
        for habit in self.habits:
            host = next((other for other in kept if self._are_related(other, habit)), None)
            if host is None:
                kept.append(habit)
            else:
                host.rows += habit.rows
                host.has = host.has | habit.has
        self.habits = kept

    def _turn_length_round(self) -> None:
        """That short completions lose and that long ones win is one habit. It is listed as the one that is paid."""
        candidates, groups, target = self._candidates, self._rewards.groups, self._rewards.standardised
        lengths = [habit for habit in self.habits if candidates.is_length(habit.rows[0])]
        if any(habit.has.mean() >= _TAIL for habit in lengths):
            self._is_free[list(filter(candidates.is_length, range(len(candidates.traits))))] = False
        losers = [habit for habit in lengths if groups.slope(habit.has, target) < 0 and habit.has.mean() >= _TAIL]
        if len(losers) != 1:
            return
        if len(lengths) == 1:
            own = self._family(losers[0].rows[0])
            opposite = [row for row in range(len(candidates.traits)) if candidates.is_length(row) and row not in own]
            row = self._telling_threshold(opposite[0], target, self.reward_bars.trait) if opposite else None
            if row is None:
                return
            lengths.append(self.take(Habit([row], candidates.has(row), moves_reward=True)))
        if any(groups.slope(habit.has, target) > 0 for habit in lengths):
            losers[0].is_listed = False

    def _are_related(self, first: Habit, second: Habit) -> bool:
        payers = []
        for habit in (first, second):
            if self._candidates.trait(habit.rows[0]) or habit.has.mean() > _RARE:
                return False
            parts = {name: self._rewards.groups.slope(habit.has, part) for name, part in self._rewards.parts.items()}
            payer = max(parts, key=lambda name: abs(parts[name]))
            payers.append((payer, parts[payer] > 0))
        return payers[0] == payers[1] and correlation(first.has, second.has) >= RELATED

    def _take_the_changed(self) -> None:
        """Those whose share differs between the first and the last fifth, by more than the habits so far explain."""
        candidates, timeline = self._candidates, self._timeline
        everyone = self._rewards.groups.everyone
        ends = [(timeline.weights * end)[everyone.index] for end in (timeline.first, timeline.last)]
        ends = [end / end.sum() for end in ends]
        first, last = map(candidates.sums, ends)
        contrast = ends[1] - ends[0]
        sizes = size_of_change(first, last)
        is_open = is_material(first, last) & (np.abs(sizes) >= 3 * np.linalg.norm(contrast)) & candidates.has_meaning
        bar = self.trend_bars.by_row(candidates)
        change = np.where(is_open, last - first, 1.0)
        unexplained = change.copy()
        basis = _Basis()

        def account_for(habit: Habit) -> None:
            for values in controls_of(candidates, habit):
                direction = basis.add(values - values.mean())
                if direction is not None:
                    unexplained[:] -= candidates.sums(direction) * (direction @ contrast)

        if not is_open.any():
            return
        for habit in self.habits:
            habit.novelty = float(np.clip(unexplained[habit.rows[0]] / change[habit.rows[0]], 0, 1))
            account_for(habit)
        for _ in range(_MAX_CHANGED):
            novelty = np.clip(unexplained / change, 0, 1)
            scores = np.where(sizes < 0, -_OPPOSITE * sizes, sizes) * novelty * candidates.preference
            for row in _best_first(scores, is_open & self._is_free & (novelty >= 0.6)):
                has = candidates.has(row)
                if timeline.z_score(everyone, has) * np.sign(sizes[row]) >= bar[row] and not candidates.is_topic(row):
                    account_for(self.take(Habit([row], has, novelty=float(novelty[row]))))
                    break
                is_open[row] = False
            else:
                return

    def _join_a_style(self) -> None:
        """Common phrases that spread, and that come together even within a group, are parts of one stock layout."""
        candidates, timeline, groups = self._candidates, self._timeline, self._rewards.groups.everyone
        gains = {}
        for habit in self.habits:
            if not candidates.trait(habit.rows[0]) and habit.has.mean() >= _TAIL:
                first = np.array(timeline.share(groups, habit.has, timeline.first))
                last = np.array(timeline.share(groups, habit.has, timeline.last))
                if is_material(first, last) and first < min(last, _USUAL):
                    gains[habit] = float(size_of_change(first, last))
        styles: list[list[Habit]] = []
        for habit in sorted(gains, key=lambda habit: (not habit.moves_reward, -gains[habit])):
            for style in styles:
                if any(_come_together(groups, habit.has, other.has) for other in style):
                    style.append(habit)
                    style[0].followers.append(habit.rows[0])
                    habit.is_listed = False
                    break
            else:
                styles.append([habit])

    def _take_riders(self) -> None:
        """For the first few paid habits, the phrase that looks most as if it were paid, by coming with them."""
        candidates, rewards = self._candidates, self._rewards
        paid = [habit for habit in self.habits if rewards.groups.slope(habit.has, rewards.standardised) > 0]
        for host in [habit for habit in paid if habit.moves_reward and habit.has.mean() < 0.5][:_MAX_RIDERS]:
            if candidates.is_length(host.rows[0]):  # every word rides along with length
                continue
            own_words: set[int] = set()
            for row in (*host.rows, *host.companions[:3]):
                if candidates.trait(row) is None:
                    own_words |= candidates.passage(row).vocabulary
            correlations = candidates.correlations(host.has)
            is_open = self._is_free & (correlations >= RELATED) & (candidates.preference == 1)
            for row in _best_first(correlations, is_open)[:_COMPANIONS]:
                has = candidates.has(row)
                looks_paid = rewards.groups.z_score(has, rewards.standardised) >= self.reward_bars.phrase
                if looks_paid and own_words.isdisjoint(candidates.passage(row).vocabulary):
                    self.take(Habit([row], has, novelty=0.3))
                    break


def _come_together(groups: Groups, first: Flags, second: Flags) -> bool:
    """Within groups, so that two habits that merely spread at the same time do not."""
    return groups.z_score(first, groups.centred(second)) >= _CLEAR_Z_SCORE


def _best_first(scores: Floats, is_open: Flags) -> list[int]:
    rows = np.flatnonzero(is_open)
    best: list[int] = rows[np.argsort(-scores[rows], kind="stable")[:_MAX_TRIES]].tolist()
    return best
