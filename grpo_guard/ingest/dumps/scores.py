"""Decides what a dump's other columns are: a reward function's scores, a check's, or the dataset's row.

A function is a score such as `format_reward`, a verdict such as `is_correct` that the total follows, or any column of
which the total is an exact weighted sum. A check is a score that training does not aim at, such as `gold_reward`, or a
verdict that the total does not follow. What is the same throughout each group is kept as the dataset's.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from grpo_guard._core.json_values import as_text
from grpo_guard._core.masking import Masker
from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.entries import Entry, checked_number
from grpo_guard.ingest.dumps.flatten import OUTER, name_in_file
from grpo_guard.ingest.dumps.layout import Layout
from grpo_guard.ingest.dumps.values import is_number, number_of
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import MAX_REWARD_FUNCTIONS, LogError
from grpo_guard.records import LARGEST_REWARD, Group, Rollout, is_finite

Groups = Sequence[Sequence[Entry]]

# A reward that puts the right answer above the wrong one in this share of all such pairs is made from that verdict.
_FOLLOWS = 0.98
_FITTED_ROLLOUTS = 1000
_ROLLOUTS_A_WEIGHT = 8
_ROUNDING = 0.01  # of the spread of the totals
# Measurements that a table of functions may have among its scores.
_NO_FUNCTIONS = ("entropy", "kl", "logprob", "logp", "turn", "time", "temperature", "epoch")
_MEDIA = re.compile(r'<\|?(?:image|video|audio|vision|start_of_image)|"type": "(?:image|video|audio)')


@dataclass(frozen=True)
class Roles:
    """The part that each of the other columns has. A function or a check has its label beside its column."""

    functions: Mapping[str, str] = field(default_factory=dict)
    checks: Mapping[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()  # the same for all the rollouts of a group
    unread: tuple[str, ...] = field(default=(), compare=False)  # numbers of each rollout that are neither


def choose_roles(groups: Groups, kinds: Mapping[str, type], layout: Layout, names: NameMap) -> Roles:
    """From a sample of groups, and the type of each column of the whole dump."""
    functions, checks, columns, unread = [], [], [], []
    for name, kind in kinds.items():
        values = [entry.others[name] for group in groups for entry in group if name in entry.others]
        has_numbers = kind in (int, float, bool) or (values and all(map(is_number, values)))
        is_numeric = has_numbers and not name.startswith(OUTER)
        is_constant = all(entry.others.get(name) == group[0].others.get(name) for group in groups for entry in group)
        role = names.field_of(name_in_file(name))
        if role is None and is_numeric:
            role = _role(name, kind, groups, layout)
        if role and names.is_off(role):
            role = None
        if role == "rewards":
            functions.append(name)
        elif role == "checks":
            checks.append(name)
        elif is_constant:
            columns.append(name)
        elif is_numeric:
            unread.append(name)
    if layout.reward is not None and not names.is_off("rewards"):
        guessed = [name for name in (*checks, *unread) if not names.field_of(name_in_file(name))]
        terms = _further_terms(groups, functions, guessed)
        functions += terms
        checks = [name for name in checks if name not in terms]
        unread = [name for name in unread if name not in terms]
    if layout.reward is None and names.names.get("rewards"):  # the user has listed what the total is made of
        functions = [name for name in functions if names.field_of(name_in_file(name))] or functions
    if len(functions) + len(checks) > MAX_REWARD_FUNCTIONS:
        raise LogError(f"it has more than the limit of {MAX_REWARD_FUNCTIONS} reward functions and checks.")
    return Roles(_labels(functions), _labels(checks), tuple(columns), tuple(unread))


def _role(name: str, kind: type, groups: Groups, layout: Layout) -> str | None:
    if layout.is_table_of_functions:
        is_measurement = vocabulary.last_stem(name) in _NO_FUNCTIONS
        return "rewards" if kind is float and not is_measurement else None
    if vocabulary.is_independent(name):
        return "checks"
    if vocabulary.is_score(name):
        return "rewards" if layout.function or vocabulary.total_rank(name) is None else None
    if layout.reward is not None and vocabulary.is_accuracy(name):
        return "rewards" if layout.framework == "verl" or _reward_follows(name, groups) else "checks"
    if layout.framework == "verl" and vocabulary.has_any(name, ("format",)):
        return "rewards"
    return None


def _further_terms(groups: Groups, functions: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those of the other columns with which the total is an exact weighted sum, whatever their names say."""
    columns = [*functions, *others]
    entries = [entry for group in groups for entry in group if is_finite(entry.reward)][:_FITTED_ROLLOUTS]
    if not others or len(entries) < _ROLLOUTS_A_WEIGHT * len(columns):
        return []
    scores = np.array([[_score(entry, name) or 0.0 for name in columns] for entry in entries])
    totals = np.array([entry.reward for entry in entries])
    if not (np.abs(np.column_stack([scores, totals])) < LARGEST_REWARD).all():
        return []
    scores, totals = scores - scores.mean(axis=0), totals - totals.mean()
    tolerance = _ROUNDING * np.linalg.norm(totals)

    def fits(chosen: Sequence[int]) -> bool:
        part = scores[:, list(chosen)]
        return bool(np.linalg.norm(totals - part @ np.linalg.lstsq(part, totals, rcond=None)[0]) <= tolerance)

    # A column that gives the total alone is the total again, in other units.
    chosen = [number for number in range(len(columns)) if number < len(functions) or not fits([number])]
    if not fits(chosen):
        return []
    for number in chosen[len(functions) :]:  # the checks come first, so that one which is not needed stays a check
        if fits([other for other in chosen if other != number]):
            chosen.remove(number)
    return [columns[number] for number in chosen[len(functions) :]]


def _reward_follows(name: str, groups: Groups) -> bool:
    """Whether a verdict is part of the reward. If so, it is no independent check."""
    if all(len(group) == 1 for group in groups):
        groups = [[group[0] for group in groups[:100]]]
    agreeing = pairs = 0
    for group in groups:
        scored = [(_score(entry, name), entry.reward) for entry in group[:16]]
        for (verdict, reward), (other_verdict, other_reward) in product(scored, scored):
            if verdict is None or other_verdict is None or reward is None or other_reward is None:
                continue
            if verdict > other_verdict:
                pairs += 1
                agreeing += reward > other_reward
    return agreeing >= _FOLLOWS * pairs


def _score(entry: Entry, name: str) -> float | None:
    value = entry.others.get(name)
    return number_of(value) if is_number(value) else None


def _labels(names: Sequence[str]) -> dict[str, str]:
    """Without what they are nested in, unless two would then be the same."""
    short = {name: name_in_file(name).rpartition("/")[2] for name in names}
    if len(set(short.values())) == len(short):
        return short
    return {name: name_in_file(name) for name in names}


def as_group(entries: Sequence[Entry], roles: Roles, weights: Mapping[str, float] | None, masker: Masker) -> Group:
    """The record of a group, with its secrets masked. With `weights`, the total is made from the functions."""
    rollouts = []
    for entry in entries:
        scores = {label: checked_number(entry.others.get(name), name) for name, label in roles.functions.items()}
        checks = {label: _score(entry, name) for name, label in roles.checks.items() if name in entry.others}
        reward = entry.reward
        if weights is not None:
            scores = {label: None if score != score else score for label, score in scores.items()}  # TRL's None
            given = [weights[label] * score for label, score in scores.items() if score is not None]
            reward = sum(given) if given else None
        rollouts.append(
            Rollout(
                reward,
                scores or {"reward": reward},
                entry.advantage,
                entry.length,
                entry.truncated,
                masker.mask(entry.completion),
                checks=checks,
            )
        )
    row = entries[0].others
    columns = {name_in_file(name): row[name] for name in roles.columns if name in row}
    if _MEDIA.search(as_text(entries[0].prompt)):
        # As a live run notes it. Two such prompts with the same text may be different tasks.
        columns.setdefault("image", "<Image>")
    return Group(tuple(rollouts), masker.mask(entries[0].prompt), columns=masker.mask(columns))
