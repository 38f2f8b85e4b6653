"""Measures behaviors on a sample of a run's groups. It runs in a Worker, where a slow pattern can be ended."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import count_of
from grpo_guard.behaviors import matching
from grpo_guard.behaviors.analysis import READ_CHARACTERS, Study
from grpo_guard.behaviors.custom import compiled, stored_marks
from grpo_guard.behaviors.measuring import Measurer
from grpo_guard.behaviors.reading import read_group
from grpo_guard.behaviors.sample import GroupSample
from grpo_guard.behaviors.turns import own_text
from grpo_guard.records import Setup
from grpo_guard.report.page_charts import Json
from grpo_guard.report.page_learning import behavior_data, learning_data
from grpo_guard.report.page_text import excerpt
from grpo_guard.store.browsing import sampled_groups
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import has_text
from grpo_guard.store.search import Query, Results, search
from grpo_guard.web.questions import TextFilter
from grpo_guard.web.worker import scratch, time_limit

# A pattern goes through so many in well under a second.
SAMPLE_ROLLOUTS = 20_000
SAMPLE_CHARACTERS = 16_000_000
# In words. A study of so many takes some seconds, where `grpo-guard explain` may take a minute.
STUDY_SIZE = 1_500_000


@dataclass(frozen=True)
class _Sample:
    groups: Sequence[PlacedGroup]
    total_rollouts: int
    weights: Mapping[str, float]  # of the reward functions


def study(folder: Path, age: object) -> Json:
    """The run's behaviors, as `explain` finds them in a smaller sample. That is drawn again once `age` differs."""
    sample = _sample(folder, age)
    drawn = GroupSample(STUDY_SIZE)
    for placed in sample.groups:
        if not drawn.wants(placed.round_index, placed.position, placed.weight):
            continue
        group = read_group(placed, READ_CHARACTERS)
        if group is not None:
            drawn.add(group, placed.weight)
    groups = drawn.groups()
    marked = stored_marks(RunReader(folder), [group.placed for group in groups])
    found = Study(groups, marked.marks, sample.weights, sample.total_rollouts, marked.descriptions)
    return learning_data(found.explanation)


def measure_pattern(folder: Path, age: object, text: TextFilter) -> Json:
    """How common a pattern is over the run, and what it earns. As in `explain`, only the policy's own words count."""
    if not text.match:  # the reader is about to type one
        _sample(folder, age)
        return {}
    name = text.match
    pattern = compiled(name, text.pattern or "")
    sample = _sample(folder, age)
    subjects = [subject for placed in sample.groups for subject in matching.subjects_of(placed)]
    with time_limit():
        marks = matching.search(name, pattern, subjects)
        has = np.fromiter(marks.values(), dtype=bool)
        behavior = Measurer(sample.groups, sample.weights).alone(name, has)
        shown = behavior_data(behavior)
        for example, data in zip(behavior.examples, shown["examples"], strict=True):
            own_words = own_text(example.completion)
            data["excerpt"] = excerpt(own_words, _spans(pattern, own_words))
    read = count_of(sample.total_rollouts, "rollout")
    if len(has) < sample.total_rollouts:
        read = f"a sample of {len(has):,}, spread over the run's {read}"
    note = f"{int(has.sum()):,} match, in {read}. The advantage is an association within groups."
    if behavior.paid:
        note += " grpo-guard explain --match also tells whether it only rides along with another behavior."
    return {"behavior": shown, "note": note}


@lru_cache(maxsize=1)
def _sample(folder: Path, age: object) -> _Sample:
    def read(results: Results) -> tuple[list[PlacedGroup], int]:
        stored, total = sampled_groups(results, SAMPLE_ROLLOUTS, SAMPLE_CHARACTERS)
        groups = []
        for placed in stored:
            if has_text(placed.group) and all(rollout.completion is not None for rollout in placed.group.rollouts):
                groups.append(placed)
        return groups, total

    groups, total = search(folder, Query(), read, scratch())
    if not groups:
        why = "A pack, or a run with keep_text=False, holds only audited groups, which are no fair sample."
        raise InputError(f"There is no text of rollouts to measure. {why if total else 'No round is stored yet.'}")
    return _Sample(groups, total, Setup.of_guarded_run(RunReader(folder).info().settings, {}).reward_weights)


def _spans(pattern: re.Pattern[str], text: str) -> list[tuple[int, int]]:
    return [match.span() for match in pattern.finditer(text) if match[0]]
