"""Measures one behavior on some groups: how common it is, whether that changes, and whether it is paid.

`explain`, the live report and the viewer all go by these rules.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grpo_guard.behaviors.discovery import bar_for
from grpo_guard.behaviors.examples import examples_of
from grpo_guard.behaviors.rewards import Rewards
from grpo_guard.behaviors.timeline import TREND_TESTS, Timeline, is_material
from grpo_guard.behaviors.types import Behavior, Status, Trend
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.store.placed import PlacedGroup

# A function's own scores may show that a behavior is paid, if this much of the advantage comes from it.
_MAIN_PAYER_SHARE = 0.5
_DIRECTIONS: dict[Status, int] = {"paid": 1, "rides along": 1, "penalised": -1, "unpaid": 0}


@dataclass(frozen=True)
class Occurrence:
    """Where a behavior occurs, and the z-scores that a claim about it must reach."""

    has: Flags  # by rollout
    known: Flags  # the rollouts that were looked at
    reward_bar: float
    trend_bar: float


@dataclass(frozen=True)
class Evidence:
    """What shows a behavior to be paid or penalised."""

    scores: Floats  # of each rollout: the total reward, or one function's part of it
    z_score: float  # above 0 if it is paid


class Measurer:
    """The rewards and the steps of some groups.

    Args:
        groups: In the order of the run.
        weights: Of the reward functions, as far as they are known.
        timeline: That of the same groups, if there is one already.
    """

    def __init__(
        self, groups: Sequence[PlacedGroup], weights: Mapping[str, float], timeline: Timeline | None = None
    ) -> None:
        self.groups = groups
        self.rewards = Rewards([placed.group for placed in groups], weights)
        self.timeline = timeline or Timeline(groups)

    def users_occurrence(self, has: Flags, known: Flags, behaviors: int) -> Occurrence:
        """For one of a user's so many `behaviors`. They were named beforehand, so only they are corrected for."""
        reward_tests = 1 + len(self.rewards.standardised_parts)
        return Occurrence(has, known, bar_for(behaviors * reward_tests), bar_for(behaviors * TREND_TESTS))

    def trend(self, occurrence: Occurrence) -> Trend:
        """Whether its share has changed, both clearly and by enough to matter."""
        looked_at = self.rewards.groups.everyone.among(occurrence.known)
        first = self.timeline.share(looked_at, occurrence.has, self.timeline.first)
        last = self.timeline.share(looked_at, occurrence.has, self.timeline.last)
        if first is None or last is None or not is_material(np.array(first), np.array(last)):
            return "steady"
        if self.timeline.z_score(looked_at, occurrence.has) * np.sign(last - first) < occurrence.trend_bar:
            return "steady"
        return "spreads" if last > first else "vanishes"

    def evidence(self, occurrence: Occurrence) -> Evidence | None:
        """The clearest, or None if it is neither paid nor penalised. The total's interval must not hold 0."""
        rewards, has = self.rewards, occurrence.has
        groups = rewards.groups.among(occurrence.known)
        advantage = groups.advantage(has, rewards.totals)
        if advantage is None or advantage.low <= 0 <= advantage.high:
            return None
        sign = math.copysign(1, advantage.value)
        if sign * groups.slope(has, rewards.standardised) <= 0:  # it rests on a few groups with a wide spread
            return None

        candidates = [Evidence(rewards.totals, groups.z_score(has, rewards.standardised))]
        for name, standardised in rewards.standardised_parts.items():
            if groups.slope(has, rewards.parts[name]) / advantage.value >= _MAIN_PAYER_SHARE:
                candidates.append(Evidence(rewards.parts[name], groups.z_score(has, standardised)))
        clearest = max(candidates, key=lambda candidate: sign * candidate.z_score)
        if sign * clearest.z_score < occurrence.reward_bar:
            return None
        return clearest

    def behavior(
        self, name: str, occurrence: Occurrence, status: Status, degrees: Floats, excerpt: Callable[[int], str]
    ) -> Behavior:
        """All its figures and examples, as those of a behavior of the user's that has no description.

        Args:
            degrees: How strongly each rollout has it.
            excerpt: Gives that of a rollout, from its number.
        """
        rewards, timeline, has = self.rewards, self.timeline, occurrence.has
        looked_at = rewards.groups.everyone.among(occurrence.known)
        rewarded = rewards.groups.among(occurrence.known)

        advantage = rewarded.advantage(has, rewards.totals)
        interval = None
        paid_by = {}
        if advantage is not None:
            paid_by = {function: rewarded.slope(has, part) for function, part in rewards.parts.items()}
            if math.isfinite(advantage.low):
                interval = (advantage.low, advantage.high)

        trend = self.trend(occurrence)
        return Behavior(
            name=name,
            description="",
            source="yours",
            status=status,
            trend=trend,
            share=timeline.share(looked_at, has) or 0.0,
            share_first=timeline.share(looked_at, has, timeline.first),
            share_last=timeline.share(looked_at, has, timeline.last),
            onset_step=None if trend == "steady" else timeline.onset(looked_at, has),
            advantage=None if advantage is None else advantage.value,
            advantage_interval=interval,
            paid=status == "paid",
            paid_by=paid_by,
            groups=int(rewarded.mixed(has).sum()),
            checks=rewards.checks(has, occurrence.known),
            shares=timeline.points(looked_at, has),
            examples=examples_of(self.groups, rewards, looked_at, has, _DIRECTIONS[status], degrees, excerpt),
        )

    def alone(self, name: str, has: Flags) -> Behavior:
        """A user's one behavior, without a study. No other is held equal, so it is never said to ride along."""
        occurrence = self.users_occurrence(has, np.ones(len(has), dtype=bool), behaviors=1)
        evidence = self.evidence(occurrence)
        status: Status = "unpaid"
        if evidence is not None:
            status = "paid" if evidence.z_score > 0 else "penalised"
        return self.behavior(name, occurrence, status, has.astype(float), lambda number: "")
