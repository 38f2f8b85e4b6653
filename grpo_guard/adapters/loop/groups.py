"""Turns the nested lists that a loop hands over into groups of rollouts."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from grpo_guard._core.json_values import to_plain
from grpo_guard._core.validation import as_list
from grpo_guard.records import Group, rollouts_of

Scores = Sequence[Sequence[float | None]]  # by group, then by rollout

_NUMBER_TYPES = frozenset((bool, int, float, type(None)))


def as_groups(
    prompts: object, completions: object, rewards: Scores | Mapping[str, Scores], lengths: object, truncated: object
) -> tuple[Group, ...]:
    """The groups of one round, from the arguments of `LoopRun.rollouts`. Lists of the wrong shape raise."""
    prompts = as_list("prompts", prompts)
    by_group = [as_list("Each group of completions", group) for group in as_list("completions", completions)]
    if len(prompts) != len(by_group):
        raise ValueError(
            f"prompts has {len(prompts)} entries, but completions has {len(by_group)}. "
            "Give one prompt, and one list of completions, for each group."
        )
    sizes = list(map(len, by_group))
    scores = _scores(rewards, sizes)
    rollouts = rollouts_of(
        completion=chain.from_iterable(by_group),
        reward=[_total(of_rollout) for of_rollout in scores],
        rewards=scores,
        length=_lengths(lengths, sizes),
        truncated=_flat("truncated", truncated, sizes),
    )
    remaining = iter(rollouts)
    groups = []
    for prompt, size in zip(prompts, sizes, strict=True):
        groups.append(Group(tuple(islice(remaining, size)), prompt))
    return tuple(groups)


def _scores(rewards: Scores | Mapping[str, Scores], sizes: Sequence[int]) -> list[dict[str, float | None]]:
    """Each rollout's score from each function."""
    by_function = rewards if isinstance(rewards, Mapping) else {"reward": rewards}
    scores: list[dict[str, float | None]] = [{} for _ in range(sum(sizes))]
    for function, table in by_function.items():
        name = str(to_plain(function))
        for of_rollout, score in zip(scores, _flat("rewards", table, sizes), strict=True):
            of_rollout[name] = None if score is None else float(score)
    return scores


def _total(scores: Mapping[str, float | None]) -> float | None:
    """The sum of one rollout's scores, or None if no function scored it."""
    total = None
    for score in scores.values():
        if score is not None:
            total = (total or 0.0) + score
    return total


def _lengths(table: object, sizes: Sequence[int]) -> list[int | None]:
    """Each rollout's length. A float, such as the sum of a mask, is rounded."""
    return [round(length) if isinstance(length, float) else length for length in _flat("lengths", table, sizes)]


def _flat(name: str, table: object, sizes: Sequence[int]) -> list[Any]:
    """A value for each rollout, from a list for each group. All are None if the table is."""
    if table is None:
        return [None] * sum(sizes)
    rows = []
    for row in as_list(name, table):
        rows.append(row if type(row) is list else as_list(f"Each group of {name}", row))
    if list(map(len, rows)) != sizes:
        raise ValueError(f"{name} must have a list for each group, with a value for each of its completions.")
    values = list(chain.from_iterable(rows))
    if _NUMBER_TYPES.issuperset(map(type, values)):
        return values
    return list(map(to_plain, values))
