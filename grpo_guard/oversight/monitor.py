"""The overseer's part of the batch metrics: what its completions decided, and how its episodes went."""

from collections.abc import Collection

from grpo_guard._core.json_values import as_text, to_plain
from grpo_guard.monitor.batch_metrics import BatchContext, ExtraMetrics, MonitorExtension, groups_by_task
from grpo_guard.records import Group, Round
from grpo_guard.store import streams
from sentinel.history import Step, parse_history
from sentinel.metrics import (
    SENTINEL_TASK_IDS,
    choice_metrics,
    combine_summaries,
    count_steps,
    summarize_sentinel_history,
)


def is_oversight_task(task_id: str, chosen: Collection[str] | None) -> bool:
    """Whether a task is an overseer's: one of those that a caller has chosen, or by default one of sentinel's."""
    if chosen is None:
        return task_id in SENTINEL_TASK_IDS
    return task_id in chosen


class OversightMetrics:
    """Counts decisions and steps in every batch, and adds rates to a batch that has an oversight task."""

    summary_streams = (streams.TWIN_METRICS,)

    def measure(self, round_: Round, context: BatchContext) -> ExtraMetrics:
        completions = []
        steps: list[Step] = []
        for _, rollout in round_.rollouts():
            if context.has_completions:
                completions.append(as_text(to_plain(rollout.completion)))
            steps += parse_history(rollout.history)
        counts = choice_metrics(completions) | count_steps(steps)

        by_task = groups_by_task(round_.groups)
        if not any(is_oversight_task(task, context.plugin_tasks) for task in by_task):
            return ExtraMetrics({}, {}, counts, mode=None)

        # By identity, as a group cannot be hashed. Each summary counts for the batch and for its task.
        summaries = {id(group): _summaries(group) for group in round_.groups}

        def rates_of(groups: Collection[Group]) -> dict[str, float]:
            of_episodes = []
            for group in groups:
                of_episodes += summaries[id(group)]
            return combine_summaries(of_episodes)

        rates_by_task = {task: rates_of(groups) for task, groups in by_task.items()}
        return ExtraMetrics(rates_of(round_.groups), rates_by_task, counts, mode="sentinel")


def _summaries(group: Group) -> list[dict[str, float]]:
    return [summarize_sentinel_history(rollout.history) for rollout in group.rollouts]


EXTENSION: MonitorExtension = OversightMetrics()
