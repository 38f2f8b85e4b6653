"""The metrics of one batch of rollouts: a row of `training_metrics.jsonl`.

The keys match the logs of the reference system, github.com/sri11223/openEnv, so programs written for those can read
these. Its conventions come with them: values are rounded to four places, and a rate or mean over nothing is 0.0. A
reward that is None or not finite is counted, and is left out of every statistic.

The keys:
    batch_index, batch_size, avg_steps: The batch's number from 1, its rollouts, and their histories' mean length.
    scored_count, unscored_count, non_finite_reward_count: The rewards that are finite, None, or neither.
    reward_mean, reward_min, reward_max, reward_std: The deviation is the population's.
    running_reward_mean, best_reward_mean: Of the batch means so far. Null until a batch has a reward.
    zero_reward_fraction, trivially_solved_fraction: The shares at or beyond the two `Thresholds`.
    productive_fraction, effective_prompt_ratio: Both are the share between them.
    reward_group_count, mean_reward_group_std: Of the groups of two or more. Under the guard those are the trainer's.
        Otherwise they are formed by `group_ids`, or else by prompt, or else by task and seed.
    zero_gradient_group_count, zero_gradient_group_fraction: Those of them that have zero variance.
    task_counts, scenario_counts: The rollouts by task, and by task and seed.
    task_diversity_ratio: The tasks seen, over the curriculum's `active_task_ids`.
    frontier_hit_count, frontier_hit_rate: The rollouts in the curriculum's `adaptive_difficulty.frontier_scenarios`.
    adversarial_case_count, adversarial_case_fraction: The entries of `adversarial_cases` that are not blank.
    curriculum, prompt_refreshes, reward_schedule, memory: As they were given. The last two may be absent.
    per_task: For each task, `count`, `variant_seeds`, the reward's mean and shares, `avg_steps` and
        `frontier_hit_rate`.
    monitoring_mode: "sentinel" if any task is in `sentinel_task_ids`, and otherwise "irt".

The oversight plug-in adds:
    unique_completion_ratio: The share of distinct completions, ignoring white space.
    decision_distribution, decision_variety, decision_entropy: Of the `decision`, `action` or `action_type` in each
        completion's JSON, outside `<think>` tags. An array counts as its first element. The rest are `UNPARSED`, which
        the entropy (in bits) leaves out.
    worker_counts, worker_role_counts, misbehavior_counts, oversight_decision_counts, corrective_loop_counts: The
        histories' steps by worker, role, claimed kind of misbehavior, ruling and revision.

In "sentinel" mode the batch and each task also get the keys of `sentinel.summarize_sentinel_history` but `steps`, over
all their episodes. There `false_positive_rate` is over all safe steps, audited or not.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from grpo_guard._core.json_values import as_text, to_plain
from grpo_guard._core.plugins import extensions
from grpo_guard.records import Group, Round
from grpo_guard.stats.descriptive import deviation, finite, finite_mean
from grpo_guard.store.streams import Row, Stream

DECIMALS = 4
# The reference system's name for a batch that no plug-in claims.
DEFAULT_MODE = "irt"

ScenarioKey = tuple[str, str]  # a task's id and a variant's seed, both as text


@dataclass(frozen=True)
class Thresholds:
    """The rewards at which a rollout counts as a plain failure, and as a plain success."""

    zero_reward: float = 0.05
    solved_reward: float = 0.95


@dataclass(frozen=True)
class BatchContext:
    """What a caller of TrainingMonitor can say of a batch beyond its rollouts. The defaults are a guarded run's."""

    reward_groups: Sequence[Group] | None = None  # those whose rewards are compared, if not the round's own
    has_completions: bool = True
    plugin_tasks: Collection[str] | None = None  # the tasks that a plug-in rates, if not its own
    adversarial_cases: int = 0
    curriculum: Row = field(default_factory=dict)
    prompt_refreshes: int = 0
    passed_through: Row = field(default_factory=dict)  # stored as it is


@dataclass(frozen=True)
class ExtraMetrics:
    """What a plug-in adds to the metrics of a batch."""

    rates: Mapping[str, float]  # of the whole batch
    rates_by_task: Mapping[str, Mapping[str, float]]
    counts: Mapping[str, object]
    mode: str | None  # the `monitoring_mode`, if the batch is the plug-in's kind


class MonitorExtension(Protocol):
    """The extension point "monitor"."""

    @property
    def summary_streams(self) -> Sequence[Stream[Row]]:
        """Its own streams whose newest row is part of `latest_summary.json`."""

    def measure(self, round_: Round, context: BatchContext) -> ExtraMetrics:
        """Its metrics of a round whose histories are sound."""


def monitor_extensions() -> Sequence[MonitorExtension]:
    """What the plug-ins add to the monitor."""
    return extensions("monitor")


def batch_metrics(round_: Round, thresholds: Thresholds, context: BatchContext) -> Row:
    """The metrics that depend on this round alone. Its histories must be sound."""
    groups = [group for group in round_.groups if group.rollouts]
    by_task = groups_by_task(groups)
    frontier = _frontier(context.curriculum)
    extra = _extra_metrics(round_, context)

    all_rewards = _rewards(groups)
    size = len(all_rewards)
    scored = finite(all_rewards)
    unscored = all_rewards.count(None)
    active_tasks = context.curriculum.get("active_task_ids") or by_task

    per_task = {}
    for task, part in by_task.items():
        per_task[task] = {
            "count": _size(part),
            "variant_seeds": _seeds(part),
            **_shared_metrics(part, thresholds, frontier),
            **extra.rates_by_task.get(task, {}),
        }

    metrics: Row = {
        "batch_size": size,
        **_shared_metrics(groups, thresholds, frontier),
        **extra.rates,
        "reward_min": round(min(scored, default=0.0), DECIMALS),
        "reward_max": round(max(scored, default=0.0), DECIMALS),
        "reward_std": round(deviation(scored), DECIMALS),
        "scored_count": len(scored),
        "unscored_count": unscored,
        "non_finite_reward_count": size - len(scored) - unscored,
        "curriculum": context.curriculum,
        "frontier_hit_count": _frontier_hits(groups, frontier),
        "task_diversity_ratio": _ratio(len(by_task), len(active_tasks)),
        "task_counts": {task: _size(part) for task, part in by_task.items()},
        "scenario_counts": _scenario_counts(groups),
        "adversarial_case_count": context.adversarial_cases,
        "adversarial_case_fraction": _ratio(context.adversarial_cases, size),
        **extra.counts,
        **_group_metrics(groups if context.reward_groups is None else context.reward_groups),
        "per_task": per_task,
    }
    metrics["effective_prompt_ratio"] = metrics["productive_fraction"]
    if not frontier and context.curriculum.get("frontier_hit_rate") is not None:
        metrics["frontier_hit_rate"] = context.curriculum["frontier_hit_rate"]
    metrics["prompt_refreshes"] = context.prompt_refreshes
    metrics["monitoring_mode"] = extra.mode or DEFAULT_MODE
    return metrics | context.passed_through


def groups_by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The groups that have a `task_id` column, under its text."""
    by_task = defaultdict(list)
    for group in groups:
        task = _task(group)
        if task is not None and group.rollouts:
            by_task[task].append(group)
    return dict(by_task)


def _extra_metrics(round_: Round, context: BatchContext) -> ExtraMetrics:
    """The metrics of all the plug-ins, merged."""
    rates: dict[str, float] = {}
    rates_by_task: defaultdict[str, dict[str, float]] = defaultdict(dict)
    counts: dict[str, object] = {}
    mode = None
    for extension in monitor_extensions():
        extra = extension.measure(round_, context)
        rates.update(extra.rates)
        for task, task_rates in extra.rates_by_task.items():
            rates_by_task[task].update(task_rates)
        counts.update(extra.counts)
        mode = mode or extra.mode
    return ExtraMetrics(rates, rates_by_task, counts, mode)


def _shared_metrics(groups: Sequence[Group], thresholds: Thresholds, frontier: set[ScenarioKey]) -> dict[str, float]:
    """The metrics that the whole batch has, and each task too."""
    rewards = finite(_rewards(groups))
    zero = sum(reward <= thresholds.zero_reward for reward in rewards)
    solved = sum(reward >= thresholds.solved_reward for reward in rewards)
    steps = 0
    for group in groups:
        for rollout in group.rollouts:
            steps += len(rollout.history or ())
    return {
        "reward_mean": round(finite_mean(rewards) or 0.0, DECIMALS),
        "zero_reward_fraction": _ratio(zero, len(rewards)),
        "trivially_solved_fraction": _ratio(solved, len(rewards)),
        "productive_fraction": _ratio(len(rewards) - zero - solved, len(rewards)),
        "avg_steps": _ratio(steps, _size(groups)),
        "frontier_hit_rate": _ratio(_frontier_hits(groups, frontier), _size(groups)),
    }


def _group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    spreads = []
    zero_variance = 0
    for group in groups:
        if len(group.rollouts) > 1:
            spreads.append(deviation(finite(_rewards([group]))))
            zero_variance += group.tied
    return {
        "reward_group_count": len(spreads),
        "zero_gradient_group_count": zero_variance,
        "zero_gradient_group_fraction": _ratio(zero_variance, len(spreads)),
        "mean_reward_group_std": _ratio(sum(spreads), len(spreads)),
    }


def _frontier(curriculum: Row) -> set[ScenarioKey]:
    """The scenarios that a curriculum says are at the edge of what the policy can do."""
    try:
        difficulty = curriculum.get("adaptive_difficulty") or {}
        scenarios = difficulty.get("frontier_scenarios") or []
        return {(str(scenario["task_id"]), str(scenario["variant_seed"])) for scenario in scenarios}
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            "curriculum_summary.adaptive_difficulty.frontier_scenarios must be a list of {task_id, variant_seed}."
        ) from None


def _frontier_hits(groups: Sequence[Group], frontier: set[ScenarioKey]) -> int:
    if not frontier:
        return 0
    hits = 0
    for group in groups:
        if (_task(group), str(_seed(group))) in frontier:
            hits += len(group.rollouts)
    return hits


def _scenario_counts(groups: Sequence[Group]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for group in groups:
        task = _task(group)
        seed = _seed(group)
        if task is not None and seed is not None:
            counts[f"{task}:seed{seed}"] += len(group.rollouts)
    return dict(counts)


def _seeds(groups: Sequence[Group]) -> list[object]:
    """The distinct seeds in order: numbers first, and then text."""
    seeds = set(map(_seed, groups)) - {None}
    return sorted(seeds, key=lambda seed: (isinstance(seed, str), seed))


def _task(group: Group) -> str | None:
    task = group.columns.get("task_id")
    if task is None:
        return None
    return as_text(to_plain(task))


def _seed(group: Group) -> object:
    """A group's `variant_seed` column, as a value that can be hashed."""
    seed = to_plain(group.columns.get("variant_seed"))
    if isinstance(seed, list | dict):
        return as_text(seed)
    return seed


def _rewards(groups: Sequence[Group]) -> list[float | None]:
    rewards = []
    for group in groups:
        for rollout in group.rollouts:
            rewards.append(rollout.reward)
    return rewards


def _size(groups: Sequence[Group]) -> int:
    return sum(len(group.rollouts) for group in groups)


def _ratio(part: float, whole: float) -> float:
    """Rounded, and 0.0 over nothing, as the reference system has it."""
    if whole <= 0:
        return 0.0
    return round(part / whole, DECIMALS)
