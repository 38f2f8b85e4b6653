"""What the detectors of rollouts share: a bounded sample of a round, and usable scores."""

from grpo_guard.behaviors.types import TOTAL
from grpo_guard.records import LARGEST_REWARD, Group, Rollout, Round

# Text is masked when it is first read, and a step's end may wait for that. So a round gives no more groups than these.
_MAX_GROUPS = 8


def sampled_groups(round_: Round, max_rollouts: int) -> list[tuple[Group, tuple[Rollout, ...]]]:
    """A few evenly spaced groups, each with its first rollouts: `max_rollouts` in all at most."""
    groups = [group for group in round_.groups if group.rollouts]
    count = min(len(groups), _MAX_GROUPS)
    sample = []
    for index in range(count):
        group = groups[index * len(groups) // count]
        sample.append((group, group.rollouts[: max_rollouts // count]))
    return sample


def usable_scores(rollout: Rollout) -> dict[str, float]:
    """A rollout's finite scores by function, or its total if no function is known."""
    scores = rollout.rewards or {TOTAL: rollout.reward}
    return {name: score for name, score in scores.items() if score is not None and abs(score) < LARGEST_REWARD}
