"""Rounds as they are stored: every rollout and prompt has an id, and the numbers can do without the text."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from grpo_guard.records import Group, Rollout, Round
from grpo_guard.store.files import strict

# Enough for an id or a label. A longer value is a solution or a document, and counts as text.
MAX_COLUMN_CHARACTERS = 200

# What a pack without text has in the place of each text.
TEXT_LEFT_OUT = "(text left out)"

Place = tuple[int, int, int]  # the round's index, the group's position in it, the rollout's in the group


@dataclass(slots=True)
class _Rewarded:
    reward: float | None
    advantage: float | None = None
    length: int | None = None


@dataclass(frozen=True)
class _RewardedGroup(Group):
    rollouts: tuple[_Rewarded, ...]  # type: ignore[assignment]


@dataclass(frozen=True)
class RewardsOnly(Round):
    """A round with only each rollout's `reward`, `advantage` and `length`, which is far quicker to read."""

    groups: tuple[_RewardedGroup, ...]


def with_prompt_ids(round_: Round) -> Round:
    """The round with an id on each prompt. One that has an id keeps it."""
    groups = [replace(group, prompt_id=group.prompt_id or prompt_id(group.prompt)) for group in round_.groups]
    return replace(round_, groups=tuple(groups))


def without_text(round_: Round) -> Round:
    """The round as a line of `rounds.jsonl` holds it: its numbers, its prompts' ids, and its columns cut short."""
    groups = []
    for group in with_prompt_ids(round_).groups:
        rollouts = tuple(replace(rollout, completion=None, history=None) for rollout in group.rollouts)
        groups.append(Group(rollouts, None, group.prompt_id, short_columns(group.columns)))
    return replace(round_, groups=tuple(groups))


def has_text(group: Group) -> bool:
    """Whether a stored group holds its completions."""
    return any(rollout.completion not in (None, TEXT_LEFT_OUT) for rollout in group.rollouts)


def with_ids(round_: Round) -> Round:
    """The round with an id on each rollout. One that has an id keeps it."""
    groups = []
    for group_position, group in enumerate(round_.groups):
        rollouts = []
        for position, rollout in enumerate(group.rollouts):
            if rollout.id is None:
                place = (round_.index, group_position, position)
                rollout = replace(rollout, id=rollout_id(place, group.prompt, rollout))
            rollouts.append(rollout)
        groups.append(replace(group, rollouts=tuple(rollouts)))
    return replace(round_, groups=tuple(groups))


def rollout_id(place: tuple[int | None, int | None, int], prompt: object, rollout: Rollout) -> str:
    """A hash of a rollout's place and content. Labels name rollouts by it, so it must never change.

    It covers the content so that the rollout that takes this one's place after a resume gets another id.
    """
    content = {"is": (place, prompt, rollout.completion, rollout.history or [], rollout.reward)}
    try:
        return _digest(json.dumps(content, sort_keys=True, allow_nan=False))
    except ValueError:  # only a number that is not finite needs `strict`, which is slow on a long history
        return short_hash(strict(content))


def prompt_id(prompt: object) -> str:
    """A hash of a prompt, by which its groups are told apart where its text is not kept."""
    return short_hash(prompt)


def short_hash(value: object) -> str:
    """Sixteen hexadecimal digits for a JSON value."""
    return _digest(json.dumps(value, sort_keys=True))


def short_columns(columns: Mapping[str, object]) -> dict[str, object]:
    """A dataset's row as it is stored without its text."""
    return {name: _short_value(value) for name, value in columns.items()}


def _short_value(value: object) -> object:
    text = value if isinstance(value, str) else json.dumps(value)
    if len(text) <= MAX_COLUMN_CHARACTERS:
        return value
    return text[: MAX_COLUMN_CHARACTERS - 1] + "…"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
