"""RolloutAuditSampler: writes a few rollouts of every n-th batch for a person to read."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from grpo_guard.audit.ranking import RANKINGS, candidates
from grpo_guard.checks import as_list, require_choice, require_count
from grpo_guard.faults import FaultLog
from grpo_guard.monitor.batch import Episode, join_episodes, sentinel_tasks
from grpo_guard.records import AuditPack, Group, Rollout
from grpo_guard.report.markdown import render_audit
from grpo_guard.store.files import prepare_folder, write_json
from grpo_guard.store.run_folder import audit_path
from sentinel.atomic import write_atomic


class RolloutAuditSampler:
    """Writes into exactly `output_dir`, which must be writable now.

    `ranking` is "priority" (low rewards and an overseer's mistakes) or "mixed" (winners too). A write that fails
    later never raises. It goes to `on_write_error`, by default one logged warning.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        every: int = 10,
        sample_limit: int = 2,
        *,
        ranking: str = "priority",
        on_write_error: Callable[[OSError], None] | None = None,
    ) -> None:
        require_count("every", every)
        require_count("sample_limit", sample_limit)
        require_choice("ranking", ranking, tuple(RANKINGS))
        self.output_dir = prepare_folder(output_dir)
        self.every, self.sample_limit = every, sample_limit
        self._ranking = RANKINGS[ranking]
        self._on_write_error = on_write_error or FaultLog().write_failed

    def record_batch(
        self,
        *,
        batch_index: int,
        prompts: Sequence[Any] | None,
        completions: Sequence[Any],
        rewards: Sequence[float | None],
        histories: Sequence[Any] | None = None,
        task_ids: Sequence[Any] | None = None,
        variant_seeds: Sequence[Any] | None = None,
        sentinel_task_ids: Sequence[str] | None = None,
        active_task_ids: Sequence[str] | None = None,
        monitor_summary: Mapping[str, Any],
        reward_schedule: Mapping[str, Any] | None = None,
    ) -> Path | None:
        """Return the JSON file that was written, or None if this batch is not audited.

        Neighbours with the same prompt are shown as one group. Without `task_ids`, a single entry in
        `active_task_ids` names the task.
        """
        require_count("batch_index", batch_index)
        rewards = as_list("rewards", rewards)
        if task_ids is None and active_task_ids is not None and len(active_task_ids) == 1:
            task_ids = list(active_task_ids) * len(rewards)
        episodes = join_episodes(
            rewards,
            prompts=prompts,
            completions=completions,
            histories=histories,
            task_ids=task_ids,
            variant_seeds=variant_seeds,
        )
        if not self.every or batch_index % self.every:
            return None
        pack = self._record(batch_index, _groups(episodes), monitor_summary, sentinel_task_ids, reward_schedule)
        return audit_path(self.output_dir, batch_index) if pack else None

    def _record(
        self,
        batch_index: int,
        groups: Sequence[Group],
        monitor_summary: Mapping[str, Any],
        sentinel_task_ids: Sequence[str] | None = None,
        reward_schedule: Mapping[str, Any] | None = None,
    ) -> AuditPack | None:
        """Audit these groups now, whatever the schedule. guard() enters here, as it knows the real groups."""
        if not (self.every and self.sample_limit):
            return None
        ranked = self._ranking(candidates(groups, sentinel_tasks(sentinel_task_ids)))
        samples = tuple(candidate.sample(reason) for candidate, reason in islice(ranked, self.sample_limit))
        pack = AuditPack(batch_index, reward_schedule or {}, monitor_summary, samples)
        try:
            write_json(audit_path(self.output_dir, batch_index), pack)
            write_atomic(self.output_dir / "latest.md", render_audit(pack))
        except OSError as error:
            self._on_write_error(error)
            return None
        return pack


def _groups(episodes: Sequence[Episode]) -> list[Group]:
    runs = groupby(episodes, key=lambda episode: (episode.prompt, episode.task_id, episode.variant_seed))
    return [
        Group(
            tuple(Rollout(episode.reward, completion=episode.completion, history=episode.history) for episode in run),
            prompt=prompt,
            columns={"task_id": task_id, "variant_seed": seed},
        )
        for (prompt, task_id, seed), run in runs
    ]
