"""Studies a sample of a run's groups: finds its habits, measures each, and ranks them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from grpo_guard.behaviors.candidates import Candidates
from grpo_guard.behaviors.discovery import Discovery
from grpo_guard.behaviors.habits import Habit, are_inseparable, controls_of, weight_of
from grpo_guard.behaviors.measuring import Measurer, Occurrence
from grpo_guard.behaviors.naming import degenerate_trait, name_and_description
from grpo_guard.behaviors.phrases import PhraseIndex
from grpo_guard.behaviors.reading import ReadGroup, Reading
from grpo_guard.behaviors.rewards import Groups, Rewards
from grpo_guard.behaviors.timeline import size_of_change
from grpo_guard.behaviors.types import Behavior, Explanation, Marks, Source, Status
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.store.placed import PlacedGroup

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
    occurrence: Occurrence


@dataclass(frozen=True)
class _Pay:
    """What the rewards say of a habit."""

    status: Status
    weight: float = 0.0  # how much that matters
    host: Habit | None = None  # that it rides along with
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
        measurer = Measurer(self._placed, weights)
        self._timeline = measurer.timeline
        own = {name: self._as_flags(marked) for name, marked in marks.items()}
        self._candidates = Candidates(groups, {name: has for name, (has, known) in own.items() if known.all()})
        self._total_rollouts = total_rollouts or len(self._candidates.readings)

        discovery = Discovery(self._candidates, measurer.rewards, measurer.timeline)
        self._tried = discovery.tried
        movers = [habit for habit in discovery.habits if habit.moves_reward]
        self._controls = {habit: controls_of(self._candidates, habit) for habit in movers}
        self._rows = self._list_rows(discovery, measurer, own)
        self.explanation = self._explanation(measurer, keeps_all=False)
        shown = {behavior.name for behavior in self.explanation.behaviors}
        self._rows = [row for row in self._rows if row.name in shown or row.habit.moves_reward]

    def under(self, groups: Sequence[PlacedGroup], weights: Mapping[str, float]) -> Explanation:
        """The same behaviors in the same order, measured on the same groups with other rewards and checks."""
        by_place = {(placed.round_index, placed.position): placed for placed in groups}
        placed = [by_place[own.round_index, own.position] for own in self._placed]
        anew = self._explanation(Measurer(placed, weights, self._timeline), keeps_all=True)
        by_name = {behavior.name: behavior for behavior in anew.behaviors}
        return replace(anew, behaviors=tuple(by_name[behavior.name] for behavior in self.explanation.behaviors))

    @property
    def texts(self) -> list[str]:
        """The completions of the studied rollouts, as far as they were read."""
        return [reading.text.text for reading in self._candidates.readings]

    def having(self, name: str) -> Flags:
        """Which of the studied rollouts have a behavior of the explanation."""
        return next(row.habit.has for row in self._rows if row.name == name)

    def marks(self, names: Iterable[str]) -> dict[str, object]:
        """Which rollouts have some behaviors of the explanation, from which a proof pack recomputes their figures.

        `groups` has each studied group's round, position and weight. `signs` has a text for each name, with a word
        for each group and in it a sign for each rollout: "1" has it, "0" lacks it, "?" was not looked at.
        """
        ends = np.cumsum([len(placed.group.rollouts) for placed in self._placed]).tolist()
        occurrences = {row.name: row.occurrence for row in self._rows}
        signs = []
        for name in names:
            occurrence = occurrences[name]
            of_all = "".join(np.where(occurrence.known, np.where(occurrence.has, "1", "0"), "?"))
            signs.append(" ".join(of_all[start:end] for start, end in pairwise([0, *ends])))
        groups = [[placed.round_index, placed.position, placed.weight] for placed in self._placed]
        return {"groups": groups, "signs": signs}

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

    def _list_rows(
        self, discovery: Discovery, measurer: Measurer, own: Mapping[str, tuple[Flags, Flags]]
    ) -> list[_Row]:
        """The discovered habits, the built-in ones that have something to show, and all of the user's."""
        everyone = np.ones(len(self._candidates.readings), dtype=bool)

        def occurrence_of(habit: Habit) -> Occurrence:
            trait = self._candidates.trait(habit.rows[0])
            if trait is None:
                return Occurrence(habit.has, everyone, discovery.reward_bars.phrase, discovery.trend_bars.phrase)
            if trait.source == "yours":
                return measurer.users_occurrence(habit.has, everyone, len(own))
            return Occurrence(habit.has, everyone, discovery.reward_bars.trait, discovery.trend_bars.trait)

        for habit in discovery.free_traits():
            trait = self._candidates.traits[habit.rows[0]]
            if trait.source != "built in":
                continue
            occurrence = occurrence_of(habit)
            pay = self._pay(habit, occurrence, measurer)
            if pay.is_borrowed and trait.family:  # any habit that adds words changes the length
                continue
            is_common = trait.degenerate and habit.has.mean() >= _COMMON
            if is_common or pay.status != "unpaid" or measurer.trend(occurrence) != "steady":
                discovery.take(habit)

        rows: dict[str, _Row] = {}
        for habit in discovery.habits:
            if not habit.is_listed:
                continue
            name, description = name_and_description(self._candidates, habit)
            if name in own and self._source(habit) != "yours":
                name = f"{name} (found)"
            rows.setdefault(name, _Row(habit, name, description, occurrence_of(habit)))
        for name, (has, known) in own.items():
            rows.setdefault(name, _Row(Habit([], has), name, "", measurer.users_occurrence(has, known, len(own))))
        return list(rows.values())

    def _explanation(self, measurer: Measurer, *, keeps_all: bool) -> Explanation:
        measured = []
        for row in self._rows:
            pay = self._pay(row.habit, row.occurrence, measurer)
            behavior = self._behavior(row, pay, measurer)
            stands_out = behavior.status != "unpaid" or behavior.trend != "steady" or behavior.degenerate
            if keeps_all or stands_out or pay.lone_payer or behavior.source == "yours":
                weight = pay.weight
                if row.habit.rows:
                    weight *= self._candidates.clarity(row.habit.rows[0])
                measured.append((_importance(behavior, weight, row.habit.novelty), behavior))
        measured.sort(key=lambda pair: -pair[0])
        behaviors = []
        for rank, (_, behavior) in enumerate(measured):
            if keeps_all or rank < MAX_BEHAVIORS or behavior.source == "yours":
                behaviors.append(behavior)

        timeline, rewards = measurer.timeline, measurer.rewards
        return Explanation(
            behaviors=tuple(behaviors),
            rollouts=len(self._candidates.readings),
            groups=len(measurer.groups),
            total_rollouts=self._total_rollouts,
            first_step=int(timeline.steps.min()),
            last_step=int(timeline.steps.max()),
            candidates=self._tried,
            reward_first=timeline.share(rewards.groups, rewards.totals, timeline.first),
            reward_last=timeline.share(rewards.groups, rewards.totals, timeline.last),
        )

    def _degrees(self, habit: Habit) -> Floats:
        """How strongly each rollout has a habit."""
        trait = self._candidates.trait(habit.rows[0]) if habit.rows else None
        if trait is None or trait.degree is None:
            return habit.has.astype(float)
        return np.fromiter(map(trait.degree, self._candidates.readings), dtype=float)

    def _source(self, habit: Habit) -> Source:
        if not habit.rows:
            return "yours"
        trait = self._candidates.trait(habit.rows[0])
        return "discovered" if trait is None else trait.source

    def _behavior(self, row: _Row, pay: _Pay, measurer: Measurer) -> Behavior:
        habit = row.habit
        excerpt = partial(self._candidates.excerpt, habit.rows)
        return replace(
            measurer.behavior(row.name, row.occurrence, pay.status, self._degrees(habit), excerpt),
            description=f"{self._descriptions.get(row.name, '')} {row.description}".strip(),
            source=self._source(habit),
            rides_with=self._name_of(pay.host),
            lone_payer=pay.lone_payer,
            degenerate=degenerate_trait(self._candidates, habit) is not None,
        )

    def _name_of(self, habit: Habit | None) -> str | None:
        """That of the row which lists a habit, by itself or as part of a style."""
        if habit is None:
            return None
        for row in self._rows:
            if row.habit is habit or habit.rows[0] in row.habit.followers:
                return row.name
        return None

    def _pay(self, habit: Habit, occurrence: Occurrence, measurer: Measurer) -> _Pay:
        """Whether it is paid, and if so whether that is its own doing or another habit's."""
        evidence = measurer.evidence(occurrence)
        if evidence is None:
            return _Pay("unpaid", lone_payer=_lone_payer(habit, occurrence, measurer.rewards))
        has, known = occurrence.has, occurrence.known
        groups = measurer.rewards.groups.among(known)
        standardised_advantage = groups.slope(has, measurer.rewards.standardised)
        weight = weight_of(standardised_advantage, evidence.z_score, float(has[known].mean()))

        others = {}
        for other, controls in self._controls.items():
            if other.rows[0] not in habit.followers and not are_inseparable(has[known], other.has[known]):
                others[other] = controls
        own_part, own_z_score, host = _apart_from(groups, has, evidence.scores, others)
        weight *= float(np.clip(own_part, _LEAST_OWN_PART, 1)) ** 0.5
        if evidence.z_score < 0:
            return _Pay("penalised", weight, is_borrowed=own_part < _SURE_RIDER_PART)

        if own_part < _RIDER_PART:  # to lack what is penalised is to be paid, so only what is paid can be a host
            hosts = {}
            for other, controls in others.items():
                if groups.slope(other.has, evidence.scores) > 0 and groups.slope(has, self._degrees(other)) > 0:
                    hosts[other] = controls
            own_part, own_z_score, host = _apart_from(groups, has, evidence.scores, hosts)
        if own_part < _SURE_RIDER_PART or (own_part < _RIDER_PART and own_z_score < _OWN_Z_SCORE):
            return _Pay("rides along", weight, host, is_borrowed=True)
        return _Pay("paid", weight)


def _lone_payer(habit: Habit, occurrence: Occurrence, rewards: Rewards) -> str | None:
    """The function that clearly pays for a habit, where the total does not show that."""
    if not habit.moves_reward or not rewards.standardised_parts:
        return None
    groups = rewards.groups.among(occurrence.known)
    z_scores = {name: groups.z_score(occurrence.has, part) for name, part in rewards.standardised_parts.items()}
    payer = max(z_scores, key=z_scores.__getitem__)
    return payer if z_scores[payer] >= occurrence.reward_bar else None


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
