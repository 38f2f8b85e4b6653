"""Chooses the rollouts that show a behavior, each beside one of its group that lacks it."""

from collections.abc import Callable, Sequence

import numpy as np

from grpo_guard.behaviors.rewards import Groups, Rewards
from grpo_guard.behaviors.types import Example, lot
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.rounds import rollout_id

EXAMPLES = 3


def examples_of(
    placed: Sequence[PlacedGroup],
    rewards: Rewards,
    groups: Groups,
    has: Flags,
    direction: int,
    degrees: Floats,
    excerpt: Callable[[int], str],
) -> tuple[Example, ...]:
    """From different groups. Those come first that have a contrast, and of them those that bear out the advantage.

    Args:
        groups: With the rollouts of which it is known whether they have it.
        direction: 1 if it is paid, -1 if it is penalised, and otherwise 0.
        degrees: How strongly each rollout has it.
        excerpt: Gives that of a rollout, from its number.
    """
    index = groups.index
    lacks = groups.known & ~has
    others = groups.sums(lacks)
    gaps = rewards.totals - (groups.sums(lacks * rewards.totals) / np.maximum(others, 1))[index]
    fails = np.zeros(len(index), dtype=bool)
    if direction > 0:  # a failure that was paid is the one to read
        for failures in rewards.failures.values():
            fails |= failures == 1

    having = np.flatnonzero(has)
    lots = {number: lot(placed[number].round_index, placed[number].position) for number in set(index[having].tolist())}
    is_late = having >= np.median(having) if len(having) else having
    keys = [  # the last counts most
        np.array([lots[number] for number in index[having].tolist()]),
        ~is_late,
        -direction * np.sign(rewards.standardised[having]),
        ~fails[having],
        -degrees[having],
        direction * gaps[having] <= 0,
        others[index[having]] == 0,
    ]
    order = np.lexsort(np.array(keys, dtype=float))
    examples: dict[int, Example] = {}
    for rollout in having[order].tolist():
        number = int(index[rollout])
        if number not in examples:
            first = int(np.searchsorted(index, number))
            members = first + np.flatnonzero(lacks[first : first + len(placed[number].group.rollouts)])
            contrast = None
            if len(members):
                opposite = int(members[np.argmin(direction * rewards.totals[members])])
                contrast = _example(placed[number], opposite - first, excerpt(opposite), None)
            examples[number] = _example(placed[number], rollout - first, excerpt(rollout), contrast)
        if len(examples) == EXAMPLES:
            break
    return tuple(examples.values())


def _example(placed: PlacedGroup, position: int, excerpt: str, contrast: Example | None) -> Example:
    rollout = placed.group.rollouts[position]
    place = (placed.round_index, placed.position, position)
    identity = rollout.id or rollout_id(place, placed.group.prompt, rollout)
    return Example(identity, placed.step, rollout.completion, rollout.reward, placed.group.prompt, contrast, excerpt)
