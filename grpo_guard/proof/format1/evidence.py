"""The records that every claim draws on, reduced to what claims need."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, TypeVar

from msgspec import Struct

from grpo_guard.proof.contents import Contents
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.reading import document, rows
from grpo_guard.proof.format1.schema import RECORDS, Count

RUN = f"{RECORDS}/run.json"
STEPS = f"{RECORDS}/steps.jsonl"
ROUNDS = f"{RECORDS}/rounds.jsonl"
ACTIONS = f"{RECORDS}/actions.jsonl"
FINDINGS = f"{RECORDS}/findings.jsonl"
POSTMORTEMS = f"{RECORDS}/postmortems.jsonl"
VERSIONS = f"{RECORDS}/training_stack_versions.json"

# Its square overflows float32, so no trainer can use it.
LARGEST = 1e19

T = TypeVar("T")
Ranges = list[tuple[int, int]]  # both ends included, in order


class Fault(Struct):
    where: str
    error: str
    count: Count = 1


class Resume(Struct):
    step: Count
    steps_set_aside: Count
    earlier_status: str
    earlier_reason: str | None


class Run(Struct):
    run_id: str
    started_at: str
    heartbeat: str
    status: Literal["running", "finished", "stopped", "crashed", "interrupted"] = "running"
    reason: str | None = None
    step: Count = 0
    max_steps: Count = 0
    settings: dict[str, dict[str, Any]] = {}
    notes: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    resumes: tuple[Resume, ...] = ()

    def setting(self, section: str, name: str) -> Any:
        return self.settings.get(section, {}).get(name)


class Step(Struct, gc=False):
    step: Count
    reward: float | None = None
    kl: float | None = None
    non_finite: tuple[str, ...] = ()


class Rollout(Struct, gc=False):
    reward: float | None


class Group(Struct, gc=False):
    rollouts: list[Rollout]
    prompt_id: str | None = None

    def rewards(self) -> list[float]:
        return [r.reward for r in self.rollouts if r.reward is not None and abs(r.reward) < LARGEST]


class Round(Struct):
    index: Count
    step: Count
    groups: list[Group]


class Action(Struct):
    kind: str
    step: Count
    reason: str
    applied: bool = True


class Finding(Struct):
    kind: str
    severity: Literal["info", "warning", "critical"]
    onset_step: Count
    raised_step: Count
    evidence: str
    subject: str = ""
    cleared_step: Count | None = None


class PostMortem(Struct):
    step: Count
    rolled_back_to: Count | None = None


@dataclass(frozen=True, slots=True)
class ScoredRound:
    index: int
    step: int
    scores: tuple[tuple[str | None, float], ...]  # of each group that has one: its prompt's id, its mean reward
    groups: int
    rollouts: int
    unscored: int


class Evidence:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.run = document(contents, RUN, Run)
        self.steps = sorted({row.step: row for row in self.rows(STEPS, Step)}.values(), key=lambda row: row.step)
        self.trained_prompts: set[str | None] = set()
        rounds = {}
        for round_ in self.rows(ROUNDS, Round):
            rounds[round_.index] = _scored(round_)  # a repeated line counts once
            self.trained_prompts.update(group.prompt_id for group in round_.groups)
        self.rounds = sorted(rounds.values(), key=lambda round_: round_.index)
        self.actions = list(self.rows(ACTIONS, Action))
        self.findings = list(self.rows(FINDINGS, Finding))
        # A killed run's steps are ahead of its last heartbeat.
        self.last_step = max(self.run.step, self.steps[-1].step if self.steps else 0)

    def rows(self, name: str, kind: type[T]) -> Iterator[T]:
        return rows(self.contents, name, kind)

    @cached_property
    def missing_steps(self) -> Ranges:
        return holes((row.step for row in self.steps), self.last_step)

    @cached_property
    def missing_rounds(self) -> Ranges:
        """The steps that generated rollouts which the records do not hold."""
        held = {round_.step for round_ in self.rounds}
        return merged((row.step, row.step) for row in self.steps if row.reward is not None and row.step not in held)

    @cached_property
    def undone(self) -> Ranges:
        """The steps that a rollback took back. One that failed is told again, with no target."""
        targets = {row.step: row.rolled_back_to for row in self.rows(POSTMORTEMS, PostMortem)}
        return merged((target + 1, step) for step, target in targets.items() if target is not None and target < step)

    def was_undone(self, step: int) -> bool:
        place = bisect_right(self.undone, step, key=lambda span: span[0])
        return place > 0 and step <= self.undone[place - 1][1]


def holes(numbers: Iterable[int], last: int) -> Ranges:
    """What rising `numbers` lack of 1 to `last`."""
    edges = [0, *numbers, last + 1]
    return [(low + 1, high - 1) for low, high in pairwise(edges) if high - low > 1]


def merged(spans: Iterable[tuple[int, int]]) -> Ranges:
    ranges: Ranges = []
    for first, last in sorted(spans):
        if ranges and first <= ranges[-1][1] + 1:
            ranges[-1] = (ranges[-1][0], max(last, ranges[-1][1]))
        else:
            ranges.append((first, last))
    return ranges


def total(ranges: Ranges) -> int:
    return sum(last - first + 1 for first, last in ranges)


def _scored(round_: Round) -> ScoredRound:
    rewards = [(group.prompt_id, group.rewards()) for group in round_.groups]
    rollouts = sum(len(group.rollouts) for group in round_.groups)
    scores = tuple((prompt, mean(values)) for prompt, values in rewards if values)
    unscored = rollouts - sum(len(values) for _, values in rewards)
    return ScoredRound(round_.index, round_.step, scores, len(round_.groups), rollouts, unscored)
