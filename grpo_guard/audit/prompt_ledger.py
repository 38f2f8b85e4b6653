"""Which prompts always tie, and so teach nothing, what they cost, and a dataset filter that drops them."""

import heapq
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.validation import require_choice
from grpo_guard.records import LARGEST_REWARD, TIE_TOLERANCE, Group, Round
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_guarded_run, find_run
from grpo_guard.store.files import read_lines, strict
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import RewardsOnly, prompt_id, short_columns, short_hash

# One tie can be chance: a prompt that is solved one time in four gives eight failures one time in ten.
MIN_GROUPS = 2
# A tie in this top part of the run's range of rewards is a success.
TOP_SHARE = 0.2
# So many stray rewards at either end do not stretch that range.
STRAY_REWARDS = 2

PromptStatus = Literal[
    "too_easy",  # always tied, lately in the top fifth of the run's range of rewards
    "too_hard",  # always tied, lately below that
    "always_tied",  # in a run whose rewards are all the same
    "too_few_groups",  # tied so far, but in fewer than `min_groups` groups
    "teaches",  # at least one group did not tie
]
WASTEFUL: tuple[PromptStatus, ...] = ("too_easy", "too_hard", "always_tied")


@dataclass(frozen=True)
class PromptRow:
    """One line of the exported ledger. Dataset rows that share a prompt but differ in a column are apart."""

    prompt_id: str
    columns: Mapping[str, object]
    status: PromptStatus
    groups: int
    tied_groups: int
    last_reward: float | None  # the mean of its newest group
    tokens: int  # of its completions
    prompt: Any = None  # only if the run kept text


@dataclass(slots=True)
class _Tally:
    """What the groups of one dataset row have shown so far."""

    groups: int = 0
    tied_groups: int = 0
    last_reward: float | None = None
    tokens: int = 0
    first: Group | None = None  # without its rollouts


class PromptLedger:
    """Counts, over stored training rounds, how often each prompt gave a zero-variance group.

    Args:
        limit: If given, it follows only so many prompts, the first ones, and keeps just their counts.
        min_groups: How often a prompt must have tied before it counts as one that always does.

    Attributes:
        complete: Whether it follows every prompt.
    """

    def __init__(self, limit: int | None = None, *, min_groups: int = MIN_GROUPS) -> None:
        self.min_groups = min_groups
        self.complete = True
        self._limit = limit
        self._tallies: dict[str, _Tally] = {}
        self._lowest_rewards: list[float] = []
        self._highest_rewards: list[float] = []

    def add(self, round_: Round) -> None:
        """Count the groups of the next round."""
        all_rewards = []
        for group in round_.groups:
            rewards = _usable_rewards(group)
            all_rewards += rewards
            tally = self._tally_of(group)
            if tally is None:
                continue
            tally.tokens += sum(rollout.length or 0 for rollout in group.rollouts)
            if len(rewards) > 1:  # fewer can neither tie nor differ
                tally.groups += 1
                tally.tied_groups += max(rewards) - min(rewards) <= TIE_TOLERANCE and group.tied
                tally.last_reward = sum(rewards) / len(rewards)
        self._lowest_rewards = heapq.nsmallest(STRAY_REWARDS + 1, self._lowest_rewards + all_rewards)
        self._highest_rewards = heapq.nlargest(STRAY_REWARDS + 1, self._highest_rewards + all_rewards)

    def totals(self) -> dict[PromptStatus, tuple[int, int]]:
        """The number of prompts, and of tokens, with each status that occurs."""
        totals: dict[PromptStatus, tuple[int, int]] = {}
        for tally in self._tallies.values():
            status = self._status(tally)
            prompts, tokens = totals.get(status, (0, 0))
            totals[status] = (prompts + 1, tokens + tally.tokens)
        return totals

    def rows(self) -> Iterator[PromptRow]:
        """A row for each prompt, unless there is a limit. The costliest of those that teach nothing come first."""

        def order(tally: _Tally) -> tuple[bool, int]:
            return self._status(tally) not in WASTEFUL, -tally.tokens

        for tally in sorted(self._tallies.values(), key=order):
            if tally.first is None:
                continue
            yield PromptRow(
                prompt_id=tally.first.prompt_id or "",
                columns=tally.first.columns,
                status=self._status(tally),
                groups=tally.groups,
                tied_groups=tally.tied_groups,
                last_reward=tally.last_reward,
                tokens=tally.tokens,
                prompt=tally.first.prompt,
            )

    def _tally_of(self, group: Group) -> _Tally | None:
        """None for a new prompt once the limit is reached."""
        prompt_hash = group.prompt_id or prompt_id(group.prompt)
        key = prompt_hash
        if group.columns:
            key += json.dumps(short_columns(group.columns), sort_keys=True)
        if key in self._tallies:
            return self._tallies[key]
        if len(self._tallies) == self._limit:
            self.complete = False
            return None
        tally = _Tally()
        if not self._limit:
            tally.first = Group((), group.prompt, prompt_hash, short_columns(group.columns))
        self._tallies[key] = tally
        return tally

    def _status(self, tally: _Tally) -> PromptStatus:
        if tally.tied_groups < tally.groups:
            return "teaches"
        if tally.groups < self.min_groups or tally.last_reward is None:
            return "too_few_groups"
        low = self._lowest_rewards[-1]
        high = self._highest_rewards[-1]
        if high - low <= TIE_TOLERANCE:
            return "always_tied"  # every reward of the run is the same, so none is known to be good or bad
        if tally.last_reward >= high - TOP_SHARE * (high - low):
            return "too_easy"
        return "too_hard"


def with_prompts(rows: Sequence[PromptRow], run: RunReader) -> list[PromptRow]:
    """The rows with the text of their prompts, where the run has stored it."""
    prompts = run.prompts({row.prompt_id for row in rows if row.prompt is None})
    return [replace(row, prompt=prompts[row.prompt_id]) if row.prompt_id in prompts else row for row in rows]


def read_ledger(run: RunReader, *, since_step: int = 0, min_groups: int = MIN_GROUPS) -> PromptLedger:
    """The ledger of a stored run's training rounds, from a step on."""
    ledger = PromptLedger(min_groups=min_groups)
    for round_ in run.read_as(streams.TRAIN_ROUNDS, RewardsOnly):
        if round_.step >= since_step:
            ledger.add(round_)
    return ledger


@dataclass(frozen=True)
class _Filter:
    """A plain value, so that `datasets` can hash it for its cache and send it to worker processes."""

    columns: tuple[str, ...]
    dropped: frozenset[str]

    def __call__(self, row: Mapping[str, object]) -> bool:
        for name in ("prompt", *self.columns):
            if name not in row:
                raise ValueError(f"This dataset lacks the column {name!r}. Filter it as it was given to the trainer.")
        prompt = to_plain(row["prompt"])
        columns = {name: to_plain(row[name]) for name in self.columns}
        if row_key(prompt_id(prompt), columns) in self.dropped:
            return False
        # The run knows a row that holds a secret only by its masked text.
        masked_prompt, masked_columns = mask_users_text([prompt, columns])
        return row_key(prompt_id(masked_prompt), masked_columns) not in self.dropped


def prompt_filter(path: str | os.PathLike[str], *, drop: Collection[str] = WASTEFUL) -> _Filter:
    """A predicate for `dataset.filter` that drops the prompts that taught a run nothing.

    A row is known by its prompt and its other columns, so filter the dataset as it was given to the trainer. A row that
    the run never trained on is kept, and so is one whose prompt the trainer changed, as by adding an observation.

    Args:
        path: A file from `grpo-guard prompts --out`, a run folder, a reports folder for its newest run, or a pack.
        drop: The statuses to drop, of "too_easy", "too_hard", "always_tied", "too_few_groups" and "teaches".
            By default the first three.
    """
    if isinstance(drop, str):
        drop = (drop,)
    for status in drop:
        require_choice("drop", status, (*WASTEFUL, "too_few_groups", "teaches"))
    source = Path(path).expanduser()
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a run folder, or a file from `grpo-guard prompts --out`.")
    folder = find_guarded_run(source)
    if folder is None and source.is_file():
        rows = list(read_lines(source, PromptRow))
    else:
        rows = list(read_ledger(RunReader(folder or find_run(source))).rows())
    if not rows:
        raise InputError(f"{source} holds no prompts, so there is nothing to filter by.")

    dropped = [row for row in rows if row.status in drop]
    if not dropped:
        return _Filter((), frozenset())
    keys = frozenset(row_key(row.prompt_id, row.columns) for row in dropped)
    return _Filter(tuple(dropped[0].columns), keys)


def row_key(prompt_hash: str | None, columns: Mapping[str, object]) -> str:
    """What tells one dataset row from another, whether or not its run kept text."""
    content = strict({"is": (prompt_hash, short_columns(columns))})
    return short_hash(content["is"])


def _usable_rewards(group: Group) -> list[float]:
    rewards = []
    for rollout in group.rollouts:
        if rollout.reward is not None and abs(rollout.reward) < LARGEST_REWARD:
            rewards.append(rollout.reward)
    return rewards
