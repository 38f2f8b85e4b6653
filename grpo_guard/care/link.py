"""What a callback can ask of the guard, when the trainer has one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from grpo_guard.records import Verdict


@dataclass(frozen=True)
class Score:
    value: float | None
    low: float | None = None  # with `high`, a 95% interval
    high: float | None = None
    count: int | None = None  # of the items scored


@dataclass(frozen=True)
class Evaluation:
    """One line of `evals.jsonl`. The first score is the one that the overfitting finding follows."""

    step: int
    scores: Mapping[str, Score]


class GuardLink(Protocol):
    """guard() hands this to each callback that has a `bind_guard` method, on every rank, before training begins."""

    @property
    def verdict(self) -> Verdict: ...

    def known_good_steps(self) -> Collection[int]:
        """Those whose checkpoints a rollback or a resume may still need. Empty off the main rank."""

    def undone(self, step: int) -> bool:
        """Whether a rollback has undone this step, or the guard's stop blames it."""

    def record_evaluation(self, evaluation: Evaluation) -> None: ...

    def record_stop(self, reason: str) -> None:
        """Says in the report why a callback ended the run early."""

    def record_fault(self, where: str, error: Exception) -> None: ...
