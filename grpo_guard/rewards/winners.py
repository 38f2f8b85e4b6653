"""How two rewards differ in which rollout of each group they like best."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from grpo_guard.records import TIE_TOLERANCE, is_finite

Rewards = Sequence[float | None]  # of one group

# A trainer's scores have passed through float32, so rewards that differ by this part of their size are equal.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Winners:
    """Counts of groups. All the rollouts that share the best reward are winners."""

    groups: int = 0  # in which both rewards score two or more of the same rollouts
    same: int = 0
    stayed_tied: int = 0
    changed: int = 0  # in any of the four ways below
    overturned: int = 0  # no winner is one under both rewards
    partly_changed: int = 0  # some are, and others are not
    became_tied: int = 0  # now all rollouts get the same, so the group gives no gradient
    became_untied: int = 0


def compare_winners(groups: Iterable[tuple[Rewards, Rewards]]) -> Winners:
    """From each group's rewards before and after."""
    counts: Counter[str] = Counter()
    for rewards in groups:
        pairs = [(old, new) for old, new in zip(*rewards, strict=True) if is_finite(old) and is_finite(new)]
        if len(pairs) > 1:
            before, after = map(_winners, zip(*pairs, strict=True))
            counts[_change(before, after, len(pairs))] += 1
    changed = counts.total() - counts["same"] - counts["stayed_tied"]
    return Winners(counts.total(), changed=changed, **counts)


def _winners(rewards: Sequence[float]) -> set[int]:
    lowest = max(rewards) - max(_ROUNDING * max(map(abs, rewards)), TIE_TOLERANCE)
    return {position for position, reward in enumerate(rewards) if reward >= lowest}


def _change(before: set[int], after: set[int], size: int) -> str:
    if len(before) == size:
        return "stayed_tied" if len(after) == size else "became_untied"
    if len(after) == size:
        return "became_tied"
    if before == after:
        return "same"
    return "partly_changed" if before & after else "overturned"
