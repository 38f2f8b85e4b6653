"""Tells which rollouts of a step belong together.

The first of these that applies holds:

1. An id that several rollouts share, such as `group`, `uid` or `prompt_id`.
2. The list that they stand in.
3. Neighbours with one prompt whose advantages add up to 0, so that a prompt that comes twice is two groups.
4. The prompt, with the right answer if there is one, as one text may go with many images.
5. Where no prompt tells them apart: a count that starts again, such as `gen_idx`, or neighbours with the same answer.

If none does, each rollout stands alone, and what needs groups is not checked.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from grpo_guard._core.json_values import as_text
from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.entries import Entry

# Of their summed sizes. The advantages of a group add up to 0, but for rounding.
_ADVANTAGE_TOLERANCE = 0.01
NO_GROUPS = ""


def grouped(entries: Sequence[Entry], *, trusts_ids: bool = False) -> tuple[list[list[Entry]], str]:
    """The groups in the order of their first rollouts, and a few words for what told them.

    Args:
        entries: Those of one step, in the file's order.
        trusts_ids: Whether the user has named the column of ids.
    """
    if entries[0].function is not None:
        entries = _with_functions_joined(entries)
    if trusts_ids:
        return _by(entries, lambda entry: entry.group), "their id"
    answers = _dataset_answers(entries)

    def task(entry: Entry) -> Hashable:
        """With images, one text is the prompt of many tasks."""
        return as_text(entry.prompt), *(as_text(entry.others.get(name)) for name in answers)

    # An id that no two rollouts of a prompt share is a rollout's own, or its position in its group.
    if all(entry.group is not None for entry in entries):
        groups = _by(entries, lambda entry: (entry.group, task(entry)))
        if len(groups) < len(entries):
            return groups, "their id"
    if entries[0].siblings is not None and entries[0].siblings != entries[-1].siblings:
        groups = _by(entries, lambda entry: (entry.siblings, task(entry)))
        if len(groups) < len(entries) and (entries[0].prompt is None or _sum_to_zero(groups)):
            return groups, "the list that they stand in"
    blocks = _blocks(entries, task)
    if blocks:
        return blocks, "their prompt and their advantages"
    by_task = _by(entries, task)
    has_prompts = any(entry.prompt is not None for entry in entries)
    counted = [] if has_prompts and len(by_task) > 1 else _by_position(entries)  # a prompt may have been cut short
    if counted:
        return counted, "the count that starts again in each"
    if has_prompts:
        return by_task, "their prompt"
    if answers:  # two tasks may well have one answer, but seldom one after the other
        return [list(group) for _, group in groupby(entries, task)], f"the neighbours with the same {answers[0]}"
    if entries[0].siblings is not None and _sum_to_zero([entries]):
        return [list(entries)], "the list that they stand in"
    return [[entry] for entry in entries], NO_GROUPS


def _by(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())


def _with_functions_joined(entries: Sequence[Entry]) -> list[Entry]:
    """One entry for each rollout, from one for each of its scores. Alike rollouts are matched in their order."""
    seen: Counter[Hashable] = Counter()
    joined: dict[Hashable, Entry] = {}
    for entry in entries:
        texts = as_text(entry.prompt), as_text(entry.completion)
        seen[entry.function, texts] += 1
        key = texts, seen[entry.function, texts]
        first = joined.get(key, entry)
        joined[key] = first._replace(others=entry.others | first.others)
    return list(joined.values())


def _by_position(entries: Sequence[Entry]) -> list[list[Entry]]:
    """By a column that counts 0, 1, 2, 3, 0, 1, 2, 3. Empty if there is none."""
    for name, first in entries[0].others.items():
        if type(first) is not int or first not in (0, 1) or not vocabulary.may_be_a_position(name):
            continue
        counts = [entry.others.get(name) for entry in entries]
        size = len(entries) // counts.count(first)
        if 1 < size < len(entries) and counts == list(range(first, first + size)) * counts.count(first):
            return [list(entries[start : start + size]) for start in range(0, len(entries), size)]
    return []


def _dataset_answers(entries: Sequence[Entry]) -> list[str]:
    """The columns with the right answer. A bare `answer` may be the model's, so it must not part neighbours."""
    answers = []
    for name in entries[0].others:
        if not vocabulary.is_answer(name) or vocabulary.is_score(name) or vocabulary.is_accuracy(name):
            continue
        lengths = {len(list(run)) for _, run in groupby(entries, lambda entry: entry.others.get(name))}  # noqa: B023
        if vocabulary.is_right_answer(name) or math.gcd(*lengths) > 1:
            answers.append(name)
    return answers


def _blocks(entries: Sequence[Entry], task: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Neighbours in groups of one size, if the advantages bear that out. A prompt may come up twice in a step."""
    if any(entry.advantage is None for entry in entries):
        return []
    longest = math.gcd(*(len(list(run)) for _, run in groupby(entries, task)))
    # Where a size has tied groups with unlike rewards, or none that is not tied, a smaller one would fit by chance.
    sizes = range(2, longest + 1) if any(entry.advantage for entry in entries) else [longest]
    for size in sizes:
        blocks = [list(entries[start : start + size]) for start in range(0, len(entries), size)]
        if size > 1 and longest % size == 0 and _sum_to_zero(blocks) and (size == longest or _are_standardized(blocks)):
            return blocks
    return []


def _sum_to_zero(groups: Sequence[Sequence[Entry]]) -> bool:
    """Also true without advantages."""
    for group in groups:
        advantages = [entry.advantage or 0.0 for entry in group]
        if abs(sum(advantages)) > _ADVANTAGE_TOLERANCE * sum(map(abs, advantages)) + 1e-4:
            return False
    return True


def _are_standardized(groups: Sequence[Sequence[Entry]]) -> bool:
    """Whether each group that is not tied has a sample deviation of 1, as GRPO gives it by default."""
    for group in groups:
        variance = sum((entry.advantage or 0.0) ** 2 for entry in group) / (len(group) - 1)
        if variance > 1e-6 and not 0.95 < variance < 1.01:
            return False
    return True
