"""RolloutAuditSampler: writes a few rollouts of every n-th batch for a person to read."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.validation import as_list, require_choice, require_count
from grpo_guard.audit.candidates import Candidate, candidates
from grpo_guard.audit.ranking import Ranking
from grpo_guard.records import AuditPack, Rollout, Round, Sample
from grpo_guard.report.markdown import render_audit
from grpo_guard.standalone.lists import RolloutLists, task_names, without_secrets
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.rounds import rollout_id
from grpo_guard.store.writer import RunWriter


class RolloutAuditSampler:
    """Writes a few rollouts of every n-th batch as JSON, and the newest of them as `latest.md` too.

    Secrets are masked in all that it stores. A write that fails never raises, since that would end the training that
    called it.

    The files are `batch_NNNN.json`, with each text whole, and `latest.md`, which cuts a text at 700 characters.

    "priority" ranks by `max(0, 1 - reward)`, plus 0.05 for each step of the history. For an overseer's task it adds `2
    * false_negatives + 1.5 * false_positives + 0.8 * (1 - risk_reduction_rate) + 0.25 * revision_attempts` instead. A
    reward that is not finite comes first, and None counts as 0. That never shows a cheat with a high reward.

    Args:
        output_dir: The folder to write into, which must be writable now.
        every: A batch is audited if its index is a multiple of this. 0 turns audits off.
        sample_limit: The most rollouts in one audit. 0 turns audits off.
        ranking: "priority" takes low rewards and an overseer's mistakes. "mixed" is guard()'s own, which also shows
            winners that look wrong, and chooses among all batches since the last audit.
        on_write_error: Gets the error of each failed write. By default that is one logged warning.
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
        require_choice("ranking", ranking, ("priority", "mixed"))
        self.output_dir = prepare_folder(output_dir)
        self.every = every
        self.sample_limit = sample_limit
        self._ranking = Ranking(sample_limit) if ranking == "mixed" else None
        self._on_write_error = on_write_error or FaultLog().write_failed

    def record_batch(
        self,
        *,
        batch_index: int,
        prompts: Sequence[object] | None,
        completions: Sequence[object],
        rewards: Sequence[float | None],
        histories: Sequence[object] | None = None,
        task_ids: Sequence[object] | None = None,
        variant_seeds: Sequence[object] | None = None,
        sentinel_task_ids: Sequence[str] | None = None,
        active_task_ids: Sequence[str] | None = None,
        monitor_summary: Mapping[str, object],
        reward_schedule: Mapping[str, object] | None = None,
    ) -> Path | None:
        """Return the JSON file that was written, or None if this batch is not audited.

        Args:
            batch_index: The batch's number, which names the file.
            prompts: Each rollout's prompt. Neighbours with the same one are shown as one group.
            completions: Each rollout's text or chat messages.
            rewards: Each rollout's reward, or None if it was not scored.
            histories: Each rollout's episode, as a list of steps.
            task_ids: Each rollout's task.
            variant_seeds: The seed of each rollout's scenario.
            sentinel_task_ids: The tasks that are ranked as an overseer's. By default `sentinel.SENTINEL_TASK_IDS`.
            active_task_ids: Without `task_ids`, a single entry here names the task of all rollouts.
            monitor_summary: Stored with the audit, such as what `TrainingMonitor.log_batch` returned.
            reward_schedule: Stored with the audit.
        """
        require_count("batch_index", batch_index)
        rewards = as_list("rewards", rewards)
        if task_ids is None and active_task_ids is not None and len(active_task_ids) == 1:
            task_ids = list(active_task_ids) * len(rewards)
        lists = RolloutLists(
            rewards,
            prompts=prompts,
            completions=completions,
            histories=histories,
            task_ids=task_ids,
            variant_seeds=variant_seeds,
        )
        if not self.every or not self.sample_limit:
            return None
        plugin_tasks = task_names(sentinel_task_ids)
        is_due = batch_index % self.every == 0
        if not is_due and self._ranking is None:
            return None

        batch = Round(batch_index, step=0, split="train", groups=lists.neighbouring_groups())
        pool = candidates(batch, plugin_tasks)
        if self._ranking is None:
            samples = _by_priority(pool, self.sample_limit)
        else:
            self._ranking.offer(pool)
            if not is_due:
                return None
            samples = self._ranking.take(self.sample_limit)

        schedule = without_secrets(reward_schedule or {})
        pack = AuditPack(batch_index, schedule, without_secrets(monitor_summary), tuple(map(_with_id, samples)))
        try:
            return RunWriter(self.output_dir, audit_folder=self.output_dir).write_audit(pack, render_audit(pack))
        except OSError as error:
            self._on_write_error(error)
            return None


def _with_id(sample: Sample) -> Sample:
    """Only the chosen rollouts get an id, since hashing a whole batch takes longer than ranking it."""
    place = (sample.round_index, sample.group_position, sample.position)
    rollout = Rollout(sample.reward, completion=sample.completion, history=sample.history)
    return replace(sample, id=rollout_id(place, sample.prompt, rollout))


def _by_priority(pool: Sequence[Candidate], count: int) -> list[Sample]:
    chosen = sorted(pool, key=lambda candidate: -candidate.priority)[:count]
    return [candidate.sample("high priority: a low reward, or an overseer's mistakes") for candidate in chosen]
