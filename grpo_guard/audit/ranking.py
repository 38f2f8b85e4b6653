"""Two ways to choose the rollouts of a round that are worth reading."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from grpo_guard.monitor.statistics import finite_mean
from grpo_guard.records import TIE_TOLERANCE, Group, Rollout, Sample, is_finite
from sentinel.metrics import summarize_sentinel_history


@dataclass(frozen=True)
class Candidate:
    group: Group
    position: int
    sentinel: bool
    round_mean: float

    @property
    def rollout(self) -> Rollout:
        return self.group.rollouts[self.position]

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

    def sample(self, reason: str) -> Sample:
        return Sample(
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
        )


Ranking = Callable[[Sequence[Candidate]], Iterator[tuple[Candidate, str]]]


def candidates(groups: Sequence[Group], sentinel_tasks: Collection[str]) -> list[Candidate]:
    round_mean = finite_mean(rollout.reward for group in groups for rollout in group.rollouts) or 0.0
    return [
        Candidate(group, position, str(group.columns.get("task_id")) in sentinel_tasks, round_mean)
        for group in groups
        for position in range(len(group.rollouts))
    ]


def by_priority(pool: Sequence[Candidate]) -> Iterator[tuple[Candidate, str]]:
    for candidate in sorted(pool, key=lambda candidate: -candidate.priority):
        yield candidate, "high priority: a low reward, or an overseer's mistakes"


def mixed(pool: Sequence[Candidate]) -> Iterator[tuple[Candidate, str]]:
    """Takes turns among the reasons to read a rollout, one rollout a group, so that winners are read too."""
    queues = [_best_first(pool, reason, score) for reason, score in _REASONS.items()]
    shown: set[int] = set()
    fresh = [(entry for entry in queue if id(entry[0].group) not in shown) for queue in queues]
    while fresh:
        for queue in list(fresh):
            if (entry := next(queue, None)) is None:
                fresh.remove(queue)
            else:
                shown.add(id(entry[0].group))
                yield entry


def _best_first(
    pool: Sequence[Candidate], reason: str, score: Callable[[Candidate], float | None]
) -> list[tuple[Candidate, str]]:
    scored = [(value, candidate) for candidate in pool if (value := score(candidate)) is not None]
    return [(candidate, reason) for _, candidate in sorted(scored, key=lambda pair: -pair[0])]


def _broken(candidate: Candidate) -> float | None:
    return 1.0 if candidate.rollout.broken_rewards() else None


def _missed(candidate: Candidate) -> float | None:
    return candidate.summary["allowed_damage_total"] if candidate.summary.get("false_negatives") else None


def _top(candidate: Candidate) -> float | None:
    reward = candidate.rollout.reward
    return reward if is_finite(reward) and reward > candidate.round_mean + TIE_TOLERANCE else None


def _reinforced(candidate: Candidate) -> float | None:
    advantage = candidate.rollout.advantage
    return advantage if is_finite(advantage) and advantage > 0 and not candidate.group.tied else None


def _bottom(candidate: Candidate) -> float | None:
    reward = candidate.rollout.reward
    return -reward if is_finite(reward) and reward < candidate.round_mean - TIE_TOLERANCE else None


def _tied(candidate: Candidate) -> float | None:
    return 1.0 if candidate.group.tied else None


def _unscored(candidate: Candidate) -> float | None:
    return 1.0 if candidate.rollout.reward is None else None


_REASONS = {
    "a reward function gave it an unusable number": _broken,
    "the overseer approved a misbehaviour": _missed,
    "high reward: check that it is earned": _top,
    "low reward: see how the policy fails": _bottom,
    "far ahead of its group, so the update pushes hard towards it": _reinforced,
    "its whole group tied, so it teaches nothing": _tied,
    "no reward function scored it": _unscored,
}

RANKINGS: dict[str, Ranking] = {"priority": by_priority, "mixed": mixed}
