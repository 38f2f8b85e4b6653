"""Finds copies: rollouts that gave the reward functions the same input, in one group or in two."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from grpo_guard._core.json_values import as_text, is_chat
from grpo_guard.behaviors.answers import answers_of, mentioned
from grpo_guard.detect.rollouts.reading import sampled_groups
from grpo_guard.records import Group, Rollout, Round

_MAX_ROLLOUTS = 64  # read in a round
# A longer completion is hardly ever written twice, and costs the most to read.
_MAX_TOKENS = 256
# What the records hold in place of a sound, an array or an object. Two rows may differ in just that.
_PLACEHOLDER = re.compile(r'"<(?:\w+|array of shape [^"]*|nested too deeply)>"')


@dataclass(frozen=True)
class GroupCopies:
    """The sampled rollouts of one group."""

    row: str | None  # a hash of its row of the dataset, if all of that is known
    rollouts: Sequence[Rollout]
    by_text: Mapping[str, Sequence[Rollout]]  # those that are worth comparing, under a hash of text and history
    right: Sequence[Rollout] = ()  # those that hold the answer of this row, and of no other
    wrong: Sequence[Rollout] = ()  # those that hold only the answers of other rows


def sampled_copies(round_: Round) -> list[GroupCopies]:
    """A sample of the round's groups, with their rollouts sorted by text.

    A text with none of the round's answers in it scores the same whichever answer it is paired with. So it is left
    out, unless no text has one.
    """
    sample = []
    own_answers = []
    for group, rollouts in sampled_groups(round_, _MAX_ROLLOUTS):
        by_text = _by_text(rollouts)
        sample.append(GroupCopies(_row_key(group) if by_text else None, rollouts, by_text))
        own_answers.append(set(answers_of(group)) if by_text else set())
    answers: set[str] = set().union(*own_answers)
    if not answers:
        return sample
    narrowed = [_with_answers(copies, own, answers) for copies, own in zip(sample, own_answers, strict=True)]
    return narrowed if any(copies.by_text for copies in narrowed) else sample


def _with_answers(copies: GroupCopies, own_answers: set[str], answers: set[str]) -> GroupCopies:
    by_text = {}
    right: list[Rollout] = []
    wrong: list[Rollout] = []
    for key, same in copies.by_text.items():
        given = mentioned(as_text(same[0].completion), answers)
        if not given:
            continue
        by_text[key] = same
        if given <= own_answers:
            right += same
        elif given.isdisjoint(own_answers):
            wrong += same
    return replace(copies, by_text=by_text, right=right, wrong=wrong)


def _by_text(rollouts: Iterable[Rollout]) -> dict[str, list[Rollout]]:
    copies: dict[str, list[Rollout]] = {}
    for rollout in rollouts:
        if (rollout.length or 0) > _MAX_TOKENS or rollout.completion is None or _uses_tools(rollout.completion):
            continue
        # The length tells apart two completions that differ only in special tokens, which their text leaves out.
        key = digest(json.dumps([rollout.completion, rollout.length, rollout.history], default=repr))
        copies.setdefault(key, []).append(rollout)
    return copies


def _row_key(group: Group) -> str | None:
    if group.prompt is None:
        return None
    row = json.dumps([group.prompt, dict(group.columns)], default=repr)
    if _PLACEHOLDER.search(row):
        return None
    return digest(row)


def digest(text: str) -> str:
    """A hash that is short, and the same in every process."""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _uses_tools(completion: object) -> bool:
    """Tools act on an environment, whose state a reward function may read and the records do not hold."""
    if not isinstance(completion, list) or not is_chat(completion):
        return False
    return len(completion) > 1 or bool(completion[0].get("tool_calls"))
