"""Small statistics that leave out what is unknown or not finite."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from grpo_guard.records import Group, StepMetrics

# Of normal data, the standard deviation is this many times the median absolute deviation.
MAD_TO_DEVIATION = 1.4826


def finite(values: Iterable[float | None]) -> list[float]:
    """The values that are known and finite."""
    return [value for value in values if value is not None and math.isfinite(value)]


def finite_mean(values: Iterable[float | None]) -> float | None:
    """The mean of the known and finite values, or None if there are none."""
    known = finite(values)
    if not known:
        return None
    return sum(known) / len(known)


def deviation(values: Sequence[float]) -> float:
    """The population standard deviation, and 0 of nothing. Unlike a sum of squares, hypot cannot overflow."""
    centre = finite_mean(values) or 0.0
    return math.hypot(*(value - centre for value in values)) / math.sqrt(len(values) or 1)


def with_rollouts(metrics: StepMetrics, groups: Sequence[Group]) -> StepMetrics:
    """`metrics` with what `groups` show of rewards, checks, length, cut-offs and ties, if they have rollouts."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    if not rollouts:
        return metrics
    by_function = {}
    spreads = {}
    for name in rollouts[0].rewards:
        by_function[name] = finite_mean(rollout.rewards[name] for rollout in rollouts)
        spreads[name] = _spread_within(groups, name)
    check_scores: dict[str, list[float | None]] = {}
    for rollout in rollouts:
        for name, score in rollout.checks.items():
            check_scores.setdefault(name, []).append(score)
    totals = finite(rollout.reward for rollout in rollouts)
    return replace(
        metrics,
        reward=finite_mean(totals),
        reward_low=min(totals, default=None),
        reward_high=max(totals, default=None),
        rewards=by_function,
        reward_stds=spreads,
        checks={name: finite_mean(scores) for name, scores in check_scores.items()},
        length=finite_mean(rollout.length for rollout in rollouts),
        truncated_share=finite_mean(rollout.truncated for rollout in rollouts),
        tied_share=finite_mean(group.tied for group in groups if len(group.rollouts) > 1),
    )


def _spread_within(groups: Sequence[Group], function: str) -> float | None:
    """The mean standard deviation of a function's scores in a group. At 0, the function moves no advantage."""
    spreads = []
    for group in groups:
        scores = finite(rollout.rewards[function] for rollout in group.rollouts)
        if len(scores) > 1:
            spreads.append(0.0 if min(scores) == max(scores) else deviation(scores))
    return finite_mean(spreads)
