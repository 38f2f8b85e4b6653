"""TrainingMonitor: batch metrics from plain lists, stored beside the trainer's own."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import Masker, mask_users_text
from grpo_guard._core.validation import as_list, require_count, require_number
from grpo_guard.monitor.batch_metrics import BatchContext, Thresholds
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.oversight import lists as oversight
from grpo_guard.oversight.episode_log import EpisodeLog
from grpo_guard.oversight.lists import Bundle, ScenarioResult
from grpo_guard.records import Round
from grpo_guard.standalone.lists import RolloutLists, masked_mapping, task_names, without_secrets
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.streams import Row
from grpo_guard.store.writer import RunWriter


class TrainingMonitor:
    """Computes the metrics of each batch of rollouts, and stores them beside the trainer's own.

    Secrets are masked in all that it stores and returns. A write that fails never raises, since that would end the
    training that called it.

    `latest_summary.json` merges the newest batch, twin and trainer rows, with `trainer_metrics` and `adaptive_beta`.

    Args:
        output_dir: The folder to write into, which must be writable now.
        zero_reward_threshold: A reward up to this counts as zero.
        solved_reward_threshold: A reward from this on counts as solved.
        resume: Whether the batch count and the running means go on from the rows that are already in the folder.
        on_write_error: Gets the error of each failed write. By default that is one logged warning.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        zero_reward_threshold: float = 0.05,
        solved_reward_threshold: float = 0.95,
        resume: bool = False,
        on_write_error: Callable[[OSError], None] | None = None,
    ) -> None:
        require_number("zero_reward_threshold", zero_reward_threshold)
        require_number("solved_reward_threshold", solved_reward_threshold, above=zero_reward_threshold)
        writer = RunWriter(prepare_folder(output_dir))
        thresholds = Thresholds(zero_reward_threshold, solved_reward_threshold)
        self._wrap(BatchMonitor(writer, resume=resume, on_write_error=on_write_error, thresholds=thresholds))

    def _wrap(self, monitor: BatchMonitor) -> None:
        if monitor.writer is None:
            raise ValueError("A TrainingMonitor needs a folder, and this BatchMonitor has no writer.")
        self.output_dir = monitor.writer.folder
        self._monitor = monitor
        self._episodes = EpisodeLog(monitor)

    def write_stack_versions(self, stack_versions: Mapping[str, object]) -> None:
        """Store `training_stack_versions.json`.

        Args:
            stack_versions: The version of each library, by its name.
        """
        self._monitor.write_stack_versions(masked_mapping("stack_versions", stack_versions))

    def log_batch(
        self,
        rewards: Sequence[float | None],
        histories: Sequence[object] | None = None,
        task_ids: Sequence[object] | None = None,
        variant_seeds: Sequence[object] | None = None,
        sentinel_task_ids: Sequence[str] | None = None,
        completions: Sequence[object] | None = None,
        prompts: Sequence[object] | None = None,
        adversarial_cases: Sequence[str] | None = None,
        curriculum_summary: Mapping[str, object] | None = None,
        prompt_refreshes: int = 0,
        reward_schedule: Mapping[str, object] | None = None,
        memory_summary: Mapping[str, object] | None = None,
        *,
        group_ids: Sequence[object] | None = None,
    ) -> dict[str, Any]:
        """Store one batch's metrics in `training_metrics.jsonl`, and return them.

        `help(grpo_guard.monitor.batch_metrics)` defines each.

        Args:
            rewards: Each rollout's reward, or None if it was not scored.
            histories: Each rollout's episode, as a list of steps.
            task_ids: Each rollout's task.
            variant_seeds: The seed of each rollout's scenario.
            sentinel_task_ids: The tasks that get oversight metrics. By default `sentinel.SENTINEL_TASK_IDS`.
            completions: Each rollout's text or chat messages.
            prompts: Each rollout's prompt. Without `group_ids`, equal prompts form a group.
            adversarial_cases: Each rollout's adversarial case, or an empty string.
            curriculum_summary: Stored as `curriculum`. Its active tasks and frontier scenarios are measured against.
            prompt_refreshes: Stored as it is.
            reward_schedule: Stored as it is.
            memory_summary: Stored as `memory`.
            group_ids: Each rollout's group.
        """
        lists = RolloutLists(
            rewards,
            histories=histories,
            task_ids=task_ids,
            variant_seeds=variant_seeds,
            completions=completions,
            prompts=prompts,
            adversarial_cases=adversarial_cases,
            group_ids=group_ids,
        )
        passed_through = {}
        for key, value in (("reward_schedule", reward_schedule), ("memory", memory_summary)):
            if value is not None:
                passed_through[key] = mask_users_text(to_plain(value))
        context = BatchContext(
            reward_groups=lists.reward_groups(),
            has_completions=completions is not None,
            plugin_tasks=task_names(sentinel_task_ids),
            adversarial_cases=lists.adversarial_cases(),
            curriculum=masked_mapping("curriculum_summary", curriculum_summary or {}),
            prompt_refreshes=prompt_refreshes,
            passed_through=passed_through,
        )
        batch = Round(index=0, step=0, split="train", groups=tuple(lists.rows))  # the monitor numbers its batches
        # Parsing a completion can bring out a secret that JSON escapes had hidden, so this is masked as the file is.
        metrics: Row = Masker().mask(self._monitor.log_round(batch, context))
        return metrics

    def log_trainer_metrics(
        self, *, global_step: int, trainer_metrics: Mapping[str, object], guardrail: Mapping[str, object] | None = None
    ) -> dict[str, Any]:
        """Store one row of the trainer's metrics in `training_stability.jsonl`, and return it.

        Args:
            global_step: The optimizer step.
            trainer_metrics: Its metrics, by name.
            guardrail: What a KL guardrail did at this step. Its `current_beta` is the summary's `adaptive_beta`.
        """
        require_count("global_step", global_step)
        metrics = masked_mapping("trainer_metrics", trainer_metrics)
        if guardrail is not None:
            guardrail = masked_mapping("guardrail", guardrail)
        return self._monitor.log_step(global_step, metrics, guardrail)

    def log_twin_replay(
        self,
        histories: Sequence[object],
        task_ids: Sequence[object] | None = None,
        variant_seeds: Sequence[object] | None = None,
        rewards: Sequence[float | None] | None = None,
    ) -> dict[str, Any]:
        """Replay the newest batch without oversight. Store and return its twin metrics.

        They go to `twin_replay_metrics.jsonl` and `twin_scenarios.jsonl`, unless all the histories are empty.

        Args:
            histories: Each rollout's episode, as a list of steps.
            task_ids: Each rollout's task, for a history that does not name its scenario.
            variant_seeds: Each rollout's seed, likewise.
            rewards: Each rollout's reward, for `twin_mean_reward`.
        """
        histories = _masked_histories(histories)
        oversight.require_rewards(rewards, histories)
        results = oversight.replay_scenarios(histories, without_secrets(task_ids), without_secrets(variant_seeds))
        if not any(histories):
            results = []
        return self._episodes.log_scenarios(results, rewards)

    def log_reputation_update(
        self, histories: Sequence[object], *, group_ids: Sequence[object] | None = None
    ) -> dict[str, dict[str, Any]]:
        """Update the reputations in `worker_reputation.json`, and return the profiles of this batch's workers.

        Args:
            histories: Each rollout's episode, as a list of steps.
            group_ids: Each rollout's group. Histories that share one, or name the same scenario, count once.
        """
        return self.log_conduct(oversight.bundle(_masked_histories(histories), group_ids=group_ids))

    def log_scenarios(
        self, results: Sequence[ScenarioResult], rewards: Sequence[float | None] | None
    ) -> dict[str, Any]:
        """Like `log_twin_replay`, for episodes that are already replayed.

        Args:
            results: What `sentinel.twin_replay.replay_scenarios` returned.
            rewards: Each rollout's reward, for `twin_mean_reward`.
        """
        return self._episodes.log_scenarios(list(map(oversight.masked_result, results)), rewards)

    def log_conduct(self, groups: Sequence[Bundle]) -> dict[str, dict[str, Any]]:
        """Like `log_reputation_update`, for episodes that are already sorted into scenarios.

        Args:
            groups: What `sentinel.scenarios.bundle` returned.
        """
        return self._episodes.log_conduct(oversight.masked_conduct_in(groups))


def monitor_over(batch_monitor: BatchMonitor) -> TrainingMonitor:
    """A TrainingMonitor that shares a guarded run's files, batch count and summary."""
    monitor = TrainingMonitor.__new__(TrainingMonitor)
    monitor._wrap(batch_monitor)
    return monitor


def _masked_histories(histories: Sequence[object]) -> Sequence[object]:
    return without_secrets(as_list("histories", histories))
