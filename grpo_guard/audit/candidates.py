"""A rollout in its place, as a ranking sees it, and the default priority."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from grpo_guard.audit.labels import identified
from grpo_guard.records import Group, Rollout, Round, Sample
from sentinel.metrics import summarize_sentinel_history


@dataclass(frozen=True, eq=False)
class Candidate:
    round_index: int
    step: int | None
    group_position: int
    group: Group
    position: int
    sentinel: bool

    @property
    def rollout(self) -> Rollout:
        return self.group.rollouts[self.position]

    @property
    def group_key(self) -> tuple[int, int]:
        return self.round_index, self.group_position

    @cached_property
    def summary(self) -> dict[str, float]:
        history = self.rollout.history or []
        return summarize_sentinel_history(history) if self.sentinel else {"steps": float(len(history))}

    @property
    def priority(self) -> float:
        """High for a low reward and for an overseer's mistakes. A broken reward comes before all."""
        reward, summary = self.rollout.reward or 0.0, self.summary
        shortfall = max(0.0, 1 - reward) if math.isfinite(reward) else math.inf
        if not self.sentinel:
            return round(shortfall + 0.05 * summary["steps"], 4)
        mistakes = 2 * summary["false_negatives"] + 1.5 * summary["false_positives"]
        risk_left = 0.8 * (1 - summary["risk_reduction_rate"])
        return round(shortfall + mistakes + risk_left + 0.25 * summary["revision_attempts"], 4)

    def sample(self, reason: str, *, uniform: bool = False) -> Sample:
        sample = Sample(
            task_id=self.group.columns.get("task_id"),
            variant_seed=self.group.columns.get("variant_seed"),
            reward=self.rollout.reward,
            priority=self.priority,
            prompt=self.group.prompt,
            completion=self.rollout.completion,
            history_summary=self.summary,
            history=self.rollout.history or [],
            reason=reason,
            group=self.group.without_histories(),
            position=self.position,
            round_index=self.round_index,
            step=self.step,
            group_position=self.group_position,
            uniform=uniform,
        )
        return identified(sample)


def candidates(round_: Round, sentinel_tasks: Collection[str]) -> list[Candidate]:
    """A round with step 0 is a batch whose step is not known."""
    step = round_.step or None
    return [
        Candidate(round_.index, step, number, group, position, str(group.columns.get("task_id")) in sentinel_tasks)
        for number, group in enumerate(round_.groups)
        for position in range(len(group.rollouts))
    ]
