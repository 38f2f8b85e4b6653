"""Feeds a guarded run's training rounds to its TrainingMonitor. It runs on the writer's thread."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grpo_guard.faults import FaultLog
from grpo_guard.monitor.training_monitor import TrainingMonitor
from grpo_guard.records import Group, Rollout, Round
from sentinel.history import parse_history


class RoundMonitor:
    def __init__(self, monitor: TrainingMonitor, faults: FaultLog) -> None:
        self._monitor, self._faults = monitor, faults

    def log(self, round_: Round) -> Mapping[str, Any]:
        """Returns the round's batch metrics. Its histories must be sound."""
        pairs = list(round_.rollouts())
        return self._monitor.log_batch(
            [rollout.reward for _, rollout in pairs],
            [rollout.history for _, rollout in pairs],
            [group.columns.get("task_id") for group, _ in pairs],
            [group.columns.get("variant_seed") for group, _ in pairs],
            completions=[rollout.completion for _, rollout in pairs],
            group_ids=[number for number, group in enumerate(round_.groups) for _ in group.rollouts],
        )

    def with_sound_histories(self, round_: Round) -> Round:
        """A malformed history is counted as a fault and left out, and the other episodes go on."""

        def checked(rollout: Rollout, episode: str) -> Rollout:
            with self._faults.shield("reading an episode history"):
                parse_history(rollout.history, episode)
                return rollout
            return replace(rollout, history=None)

        def checked_group(group: Group, number: int) -> Group:
            where = f"of group {number} in round {round_.index}"
            numbered = enumerate(group.rollouts, 1)
            return replace(group, rollouts=tuple(checked(rollout, f"rollout {n} {where}") for n, rollout in numbered))

        return replace(round_, groups=tuple(checked_group(group, n) for n, group in enumerate(round_.groups, 1)))
