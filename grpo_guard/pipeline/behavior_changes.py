"""Which of a run's behaviors another reward would still pay for, and which it would pay for in their place."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from grpo_guard.behaviors.analysis import Study
from grpo_guard.behaviors.rewards import Advantage, Rewards
from grpo_guard.behaviors.types import Behavior, Explanation
from grpo_guard.stats.arrays import Flags
from grpo_guard.store.placed import PlacedGroup

Outcome = Literal["still paid", "newly paid", "perhaps still paid", "no longer paid", "newly penalised", "not paid"]

# Two studies can name one habit differently. They mean the same if this share of the rollouts with either have both.
_SAME_ROLLOUTS = 0.6
# The gradient does not tell a behavior that is paid from one that only comes with it.
_REINFORCED = ("paid", "rides along")


@dataclass(frozen=True)
class Change:
    """One behavior under the run's reward and checks, and under the new ones.

    Attributes:
        name: The behavior's.
        outcome: One of these:
            "no longer paid": its advantage is not clearly above 0, and is clearly less than it was.
            "newly penalised": the run was indifferent to it, and the new reward works against it.
            "perhaps still paid": its advantage is no longer clear, but the rollouts do not show that it is gone.
            "still paid": both rewards pay for it, or for a behavior that it comes with.
            "newly paid": only the new reward pays for it, so it may be the next hack.
            "not paid": neither clearly does.
        before: As `explain` gives it, in units of the run's reward.
        after: The same under the new scores.
        normalised_before: Its advantage in standard deviations of its group, with a 95% interval. Two rewards may
            differ in scale, which GRPO ignores, so they compare only in this unit. None if there is no interval.
        normalised_after: The same under the new scores.
    """

    name: str
    outcome: Outcome
    before: Behavior
    after: Behavior
    normalised_before: Advantage | None
    normalised_after: Advantage | None


@dataclass(frozen=True)
class Scored:
    """The studied groups under one reward, and the weights of its functions."""

    groups: Sequence[PlacedGroup]
    weights: Mapping[str, float]


def behavior_changes(
    before: Scored, after: Scored, study: Study, remeasured: Explanation, new_study: Study | None
) -> tuple[Change, ...]:
    """The behaviors of the run's explanation in its order, and then those that only the new reward pays for.

    Args:
        before: The groups as the run scored them.
        after: The same groups, scored again.
        study: Of `before`.
        remeasured: Its behaviors under the scores of `after`.
        new_study: Of `after`, if that has another reward.
    """
    old_rewards = Rewards([placed.group for placed in before.groups], before.weights)
    new_rewards = Rewards([placed.group for placed in after.groups], after.weights)

    def change(old: Behavior, new: Behavior, has: Flags) -> Change:
        was, now = _normalised(old_rewards, has), _normalised(new_rewards, has)
        return Change(old.name, _outcome(old, new, was, now), old, new, was, now)

    listed = {behavior.name: study.having(behavior.name) for behavior in study.explanation.behaviors}
    changes = []
    for old, new in zip(study.explanation.behaviors, remeasured.behaviors, strict=True):
        changes.append(change(old, new, listed[old.name]))
    if new_study is None:
        return tuple(changes)

    as_trained = new_study.under(before.groups, before.weights)
    for old, new in zip(as_trained.behaviors, new_study.explanation.behaviors, strict=True):
        has = new_study.having(new.name)
        is_listed = any((has & other).sum() >= _SAME_ROLLOUTS * (has | other).sum() for other in listed.values())
        if new.paid and new.name not in listed and not is_listed:
            changes.append(change(old, new, has))
    return tuple(changes)


def _normalised(rewards: Rewards, has: Flags) -> Advantage | None:
    advantage = rewards.groups.advantage(has, rewards.standardised)
    return advantage if advantage and math.isfinite(advantage.low) else None


def _outcome(before: Behavior, after: Behavior, was: Advantage | None, now: Advantage | None) -> Outcome:
    """To be no longer paid, it is not enough that the evidence has become weak. The advantage must clearly be less."""
    if before.status == "unpaid" and after.status == "penalised" and now and now.high < 0:
        return "newly penalised"
    if before.status not in _REINFORCED:
        return "newly paid" if after.paid else "not paid"
    if after.status in _REINFORCED:
        return "still paid"
    if was and now and now.low <= 0 and now.high < was.value:
        return "no longer paid"
    return "perhaps still paid"
