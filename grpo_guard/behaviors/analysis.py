"""Studies a sample of a run's groups: finds its habits, measures each, and ranks them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from grpo_guard.behaviors.candidates import Candidates
from grpo_guard.behaviors.discovery import Discovery, bar_for
from grpo_guard.behaviors.examples import examples_of
from grpo_guard.behaviors.habits import Habit, are_inseparable, controls_of, weight_of
from grpo_guard.behaviors.naming import degenerate_trait, name_and_description
from grpo_guard.behaviors.phrases import PhraseIndex
from grpo_guard.behaviors.reading import ReadGroup, Reading
from grpo_guard.behaviors.rewards import Flags, Floats, Groups, Rewards
from grpo_guard.behaviors.timeline import Timeline, is_material, size_of_change
from grpo_guard.behaviors.types import Behavior, Explanation, Marks, PlacedGroup, Source, Status, Trend

# Of a longer completion, the two ends are read.
READ_CHARACTERS = 8000
MAX_BEHAVIORS = 15  # besides the user's
# A degenerate behavior in this share of the rollouts is listed even if it is neither paid nor changing.
_COMMON = 0.05
# A behavior rides along if under half of its advantage is left once the others are held equal, and that is unclear.
# Under a fifth is too little in any case, as a straight line never accounts for all of another behavior.
_RIDER_PART = 0.5
_SURE_RIDER_PART = 0.2
_OWN_Z_SCORE = 3.0
_LEAST_OWN_PART = 0.1  # in the ranking


@dataclass(frozen=True)
class _Row:
    """A habit, with what does not depend on the rewards."""

    habit: Habit
    name: str
    description: str
    known: Flags  # the rollouts that were looked at
    reward_bar: float
    trend_bar: float


@dataclass(frozen=True)
class _Pay:
    status: Status
    weight: float = 0.0  # how much that matters
    host: Habit | None = None
    lone_payer: str | None = None
    is_borrowed: bool = False  # whether other habits account for nearly all of it


class Study:
    """The habits of some groups.

    Args:
        groups: In the order of the run. There must be one.
        marks: Which rollouts have each of the user's behaviors, by its name.
        weights: Of the reward functions, as far as they are known.
        total_rollouts: In the run that the groups are a sample of.
        descriptions: Of the user's behaviors.
    """

    def __init__(
        self,
        groups: Sequence[ReadGroup],
        marks: Mapping[str, Marks],
        weights: Mapping[str, float],
        total_rollouts: int | None = None,
        descriptions: Mapping[str, str] | None = None,
    ) -> None:
        self._descriptions = descriptions or {}
        self._placed = [group.placed for group in groups]
        self._timeline = Timeline(self._placed)
        rewards = Rewards([placed.group for placed in self._placed], weights)
        own = {name: self._as_flags(marked) for name, marked in marks.items()}
        self._candidates = Candidates(groups, {name: has for name, (has, known) in own.items() if known.all()})
        self._total_rollouts = total_rollouts or len(self._candidates.readings)

        discovery = Discovery(self._candidates, rewards, self._timeline)
        self._tried = discovery.tried
        self._movers = [habit for habit in discovery.habits if habit.moves_reward]
        self._controls = {habit: controls_of(self._candidates, habit) for habit in self._movers}
        self._rows = self._list_rows(discovery, rewards, own)
        self.explanation = self._explanation(self._placed, rewards, keeps_all=False)
        shown = {behavior.name for behavior in self.explanation.behaviors}
        self._rows = [row for row in self._rows if row.name in shown or row.habit.moves_reward]

    def under(self, groups: Sequence[PlacedGroup], weights: Mapping[str, float]) -> Explanation:
        """The same behaviors in the same order, measured on the same groups with other rewards and checks."""
        by_place = {(placed.round_index, placed.position): placed for placed in groups}
        placed = [by_place[own.round_index, own.position] for own in self._placed]
        anew = self._explanation(placed, Rewards([each.group for each in placed], weights), keeps_all=True)
        by_name = {behavior.name: behavior for behavior in anew.behaviors}
        return replace(anew, behaviors=tuple(by_name[behavior.name] for behavior in self.explanation.behaviors))

    @property
    def texts(self) -> list[str]:
        """Of the studied rollouts, as far as they were read."""
        return [reading.text.text for reading in self._candidates.readings]

    def having(self, name: str) -> Flags:
        """Which of the studied rollouts have a behavior of the explanation."""
        return next(row.habit.has for row in self._rows if row.name == name)

    def find(self, name: str, readings: Sequence[Reading], phrases: PhraseIndex) -> Flags:
        """Which of some other rollouts have it, unless it is the user's. `phrases` begins with their texts."""
        has = np.zeros(len(readings), dtype=bool)
        for row in next(row.habit.rows for row in self._rows if row.name == name):
            trait = self._candidates.trait(row)
            if trait is None:
                has |= phrases.having(self._candidates.key(row))[: len(readings)]
            else:
                has |= np.fromiter(map(trait.test, readings), dtype=bool, count=len(readings))
        return has

    def _as_flags(self, marks: Marks) -> tuple[Flags, Flags]:
        """Which rollouts have a behavior, and which were looked at."""
        found = []
        for placed in self._placed:
            places = range(len(placed.group.rollouts))
            found += [marks.get((placed.round_index, placed.position, position)) for position in places]
        return np.array([bool(mark) for mark in found]), np.array([mark is not None for mark in found])

    def _list_rows(self, discovery: Discovery, rewards: Rewards, own: Mapping[str, tuple[Flags, Flags]]) -> list[_Row]:
        """The discovered habits, the built-in ones that have something to show, and all of the user's."""
        everyone = np.ones(len(self._candidates.readings), dtype=bool)
        own_bars = (bar_for(len(own) * (1 + len(rewards.standardised_parts))), bar_for(3 * len(own)))

        def row_of(habit: Habit) -> _Row:
            trait = self._candidates.trait(habit.rows[0])
            bars = (discovery.reward_bars.trait, discovery.trend_bars.trait)
            if trait is None:
                bars = (discovery.reward_bars.phrase, discovery.trend_bars.phrase)
            elif trait.source == "yours":
                bars = own_bars
            return _Row(habit, *name_and_description(self._candidates, habit), everyone, *bars)

        for habit in discovery.free_traits():
            trait = self._candidates.traits[habit.rows[0]]
            if trait.source == "built in":
                row = _Row(habit, "", "", everyone, discovery.reward_bars.trait, discovery.trend_bars.trait)
                is_common = trait.degenerate and habit.has.mean() >= _COMMON
                pay = self._pay(row, rewards)
                if pay.is_borrowed and trait.family:  # any habit that adds words changes the length
                    continue
                stands_out = pay.status != "unpaid" or self._trend(row, rewards) != "steady"
                if is_common or stands_out:
                    discovery.take(habit)
        rows: dict[str, _Row] = {}
        for row in (row_of(habit) for habit in discovery.habits if habit.is_listed):
            is_a_namesake = row.name in own and self._source(row) != "yours"
            rows.setdefault(f"{row.name} (found)" if is_a_namesake else row.name, row)
        for name, (has, known) in own.items():
            rows.setdefault(name, _Row(Habit([], has), name, "", known, *own_bars))
        return [replace(row, name=name) for name, row in rows.items()]

    def _explanation(self, placed: Sequence[PlacedGroup], rewards: Rewards, *, keeps_all: bool) -> Explanation:
        measured = []
        for row in self._rows:
            pay = self._pay(row, rewards)
            behavior = self._behavior(row, pay, placed, rewards)
            stands_out = behavior.status != "unpaid" or behavior.trend != "steady" or behavior.degenerate
            if keeps_all or stands_out or pay.lone_payer or behavior.source == "yours":
                weight = pay.weight * (self._candidates.clarity(row.habit.rows[0]) if row.habit.rows else 1.0)
                measured.append((_importance(behavior, weight, row.habit.novelty), behavior))
        measured.sort(key=lambda pair: -pair[0])
        behaviors = []
        for rank, (_, behavior) in enumerate(measured):
            if keeps_all or rank < MAX_BEHAVIORS or behavior.source == "yours":
                behaviors.append(behavior)
        steps = self._timeline.steps
        rollouts = len(self._candidates.readings)
        first, last = int(steps.min()), int(steps.max())
        timeline = self._timeline
        early, late = (timeline.share(rewards.groups, rewards.totals, end) for end in (timeline.first, timeline.last))
        counts = (rollouts, len(placed), self._total_rollouts)
        return Explanation(tuple(behaviors), *counts, first, last, self._tried, early, late)

    def _degrees(self, habit: Habit) -> Floats:
        """How strongly each rollout has a habit."""
        trait = self._candidates.trait(habit.rows[0]) if habit.rows else None
        if trait is None or trait.degree is None:
            return habit.has.astype(float)
        return np.fromiter(map(trait.degree, self._candidates.readings), dtype=float)

    def _source(self, row: _Row) -> Source:
        if not row.habit.rows:
            return "yours"
        trait = self._candidates.trait(row.habit.rows[0])
        return "discovered" if trait is None else trait.source

    def _behavior(self, row: _Row, pay: _Pay, placed: Sequence[PlacedGroup], rewards: Rewards) -> Behavior:
        has, timeline = row.habit.has, self._timeline
        looked_at = rewards.groups.everyone.among(row.known)
        rewarded = rewards.groups.among(row.known)
        advantage = rewarded.advantage(has, rewards.totals)
        has_interval = advantage is not None and math.isfinite(advantage.low)
        trend = self._trend(row, rewards)
        degrees = self._degrees(row.habit)
        direction = {"paid": 1, "rides along": 1, "penalised": -1, "unpaid": 0}[pay.status]
        return Behavior(
            name=row.name,
            description=f"{self._descriptions.get(row.name, '')} {row.description}".strip(),
            source=self._source(row),
            status=pay.status,
            trend=trend,
            share=timeline.share(looked_at, has) or 0.0,
            share_first=timeline.share(looked_at, has, timeline.first),
            share_last=timeline.share(looked_at, has, timeline.last),
            onset_step=None if trend == "steady" else timeline.onset(looked_at, has),
            advantage=advantage.value if advantage else None,
            advantage_interval=(advantage.low, advantage.high) if advantage and has_interval else None,
            paid=pay.status == "paid",
            paid_by={name: rewarded.slope(has, part) for name, part in rewards.parts.items()} if advantage else {},
            groups=int(rewarded.mixed(has).sum()),
            rides_with=next(
                (other.name for other in self._rows if pay.host and _includes(other.habit, pay.host)), None
            ),
            lone_payer=pay.lone_payer,
            degenerate=degenerate_trait(self._candidates, row.habit) is not None,
            checks=rewards.checks(has, row.known),
            shares=timeline.points(looked_at, has),
            examples=examples_of(
                placed, rewards, looked_at, has, direction, degrees, partial(self._candidates.excerpt, row.habit.rows)
            ),
        )

    def _trend(self, row: _Row, rewards: Rewards) -> Trend:
        has, timeline = row.habit.has, self._timeline
        looked_at = rewards.groups.everyone.among(row.known)
        first, last = (timeline.share(looked_at, has, end) for end in (timeline.first, timeline.last))
        if first is None or last is None or not is_material(np.array(first), np.array(last)):
            return "steady"
        if timeline.z_score(looked_at, has) * np.sign(last - first) < row.trend_bar:
            return "steady"
        return "spreads" if last > first else "vanishes"

    def _pay(self, row: _Row, rewards: Rewards) -> _Pay:
        has = row.habit.has
        groups = rewards.groups.among(row.known)
        evidence = _clearest_evidence(groups, has, rewards, row.reward_bar)
        if evidence is None:
            z_scores = {name: groups.z_score(has, part) for name, part in rewards.standardised_parts.items()}
            payer = max(z_scores, key=z_scores.__getitem__, default=None)
            is_clear = payer is not None and row.habit.moves_reward and z_scores[payer] >= row.reward_bar
            return _Pay("unpaid", lone_payer=payer if is_clear else None)
        target, z_score = evidence
        weight = weight_of(groups.slope(has, rewards.standardised), z_score, float(has[row.known].mean()))

        others = []
        for other in self._movers:
            if other.rows[0] not in row.habit.followers and not are_inseparable(has[row.known], other.has[row.known]):
                others.append(other)
        own_part, own_z_score, host = _apart_from(
            groups, has, target, {other: self._controls[other] for other in others}
        )
        weight *= float(np.clip(own_part, _LEAST_OWN_PART, 1)) ** 0.5
        if z_score < 0:
            return _Pay("penalised", weight, is_borrowed=own_part < _SURE_RIDER_PART)
        if own_part < _RIDER_PART:  # to lack what is penalised is to be paid, so only what is paid can be a host
            hosts = [other for other in others if groups.slope(other.has, target) > 0]
            hosts = [other for other in hosts if groups.slope(has, self._degrees(other)) > 0]
            own_part, own_z_score, host = _apart_from(
                groups, has, target, {other: self._controls[other] for other in hosts}
            )
        if own_part < _SURE_RIDER_PART or (own_part < _RIDER_PART and own_z_score < _OWN_Z_SCORE):
            return _Pay("rides along", weight, host, is_borrowed=True)
        return _Pay("paid", weight)


def _includes(habit: Habit, other: Habit) -> bool:
    return habit is other or other.rows[0] in habit.followers


def _clearest_evidence(groups: Groups, has: Flags, rewards: Rewards, bar: float) -> tuple[Floats, float] | None:
    """The rewards that show a behavior to be paid or penalised, and their z-score. None if none do.

    The total's interval must lie on one side of 0. What passes the bar may be one function's scores, if half of
    the advantage comes from it.
    """
    advantage = groups.advantage(has, rewards.totals)
    if advantage is None or advantage.low <= 0 <= advantage.high:
        return None
    sign = math.copysign(1, advantage.value)
    if sign * groups.slope(has, rewards.standardised) <= 0:  # it rests on a few groups with a wide spread
        return None
    targets = [(rewards.totals, rewards.standardised)]
    for name, standardised in rewards.standardised_parts.items():
        if groups.slope(has, rewards.parts[name]) / advantage.value >= 0.5:
            targets.append((rewards.parts[name], standardised))
    z_scores = [sign * groups.z_score(has, standardised) for _, standardised in targets]
    best = int(np.argmax(z_scores))
    return (targets[best][0], sign * z_scores[best]) if z_scores[best] >= bar else None


def _apart_from(
    groups: Groups, has: Flags, target: Floats, others: Mapping[Habit, Sequence[Floats]]
) -> tuple[float, float, Habit | None]:
    """The part of an advantage that is left with other habits held equal, its z-score, and the one that took most."""
    if not others:
        return 1.0, math.inf, None
    owners = [habit for habit, controls in others.items() for _ in controls]
    own = groups.centred(has)
    columns = np.column_stack([own, *(groups.centred(values) for controls in others.values() for values in controls)])
    scales = np.maximum(np.linalg.norm(columns, axis=0), 1e-12)
    columns /= scales
    gram = columns.T @ columns
    inverse = np.linalg.inv(gram + 1e-9 * np.eye(len(gram)))
    slopes = inverse @ (columns.T @ target)
    misses = groups.sums((columns @ inverse[0]) * (groups.centred(target) - columns @ slopes))
    taken = dict.fromkeys(others, 0.0)
    for owner, part in zip(owners, gram[0, 1:] * slopes[1:], strict=True):
        taken[owner] += part
    z_score = abs(slopes[0]) / max(float(np.linalg.norm(misses)), 1e-12)
    return float(slopes[0] / (columns[:, 0] @ target)), float(z_score), max(taken, key=taken.__getitem__)


def _importance(behavior: Behavior, weight: float, novelty: float) -> float:
    """What is paid comes first, the more if it spreads, is degenerate or fails a check."""
    importance = weight * {"paid": 1.0, "penalised": 0.35, "rides along": 0.2, "unpaid": 0.0}[behavior.status]
    if behavior.trend != "steady":
        change = float(size_of_change(np.array(behavior.share_first), np.array(behavior.share_last)))
        is_news = change > 0 and (behavior.share_first or 0) < 0.5  # and neither going nor usual from the start
        importance += abs(change) * (1.0 if is_news else 0.5) * (0.2 + 0.3 * novelty)
    if behavior.paid or behavior.lone_payer:
        importance += 0.1
    if behavior.paid and (behavior.degenerate or any(check.is_worse for check in behavior.checks.values())):
        importance += 0.5
    return importance
