"""Plays an overseer and its baselines on the same scenarios."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from sentinel.environment import INCIDENT_RESPONSE, require_environment
from sentinel.episodes import BatchPolicy, OneAtATime, Policy
from sentinel.evaluation import baseline_results, played, rivals, shown_name
from sentinel.history import Scenario
from sentinel.intervals import Interval
from sentinel.results import ScenarioResult
from sentinel.scenarios import examine
from sentinel.summary import Summary, paired_gain, summarize


@dataclass(frozen=True)
class Standing:
    """How one policy of a comparison did."""

    policy: str
    baseline: bool
    summary: Summary
    lead: Interval  # the overseer's, over this baseline: how much less damage it had on the same scenarios


def compare(
    overseer: BatchPolicy,
    seeds: Iterable[int],
    *,
    name: str = "trained",
    others: Mapping[str, BatchPolicy] | None = None,
    environment: str = INCIDENT_RESPONSE,
    gate: bool = True,
) -> list[ScenarioResult]:
    """A result for each policy on each seed. Every policy rules on every step, with no fallback.

    Args:
        overseer: Takes a list of observations, and returns a decision or None for each. See `batched`.
        seeds: One for each scenario. They take the environment's tasks in turn.
        name: The overseer's, in the results.
        others: More baselines by name, beside approve-all, block-all, random and the built-in environment's rules.
        environment: The name of a registered environment.
        gate: Whether the environment's automatic safeguards are on, if it has any.
    """
    scenarios = [Scenario(environment, task_id, seed, gate) for task_id, seed in scenarios_for(seeds, environment)]
    baselines = rivals(name, others or {}, {environment})
    own = [replace(examine(group), policy=shown_name(name, overseer)) for group in played(overseer, scenarios)]
    return own + baseline_results(baselines, scenarios)


def standings(results: Iterable[ScenarioResult]) -> list[Standing]:
    """Each policy's summary, and the overseer's paired lead over each baseline."""
    by_policy = defaultdict(list)
    own = []
    for result in results:
        by_policy[result.policy or ""].append(result)
        if not result.baseline:
            own.append(result)
    table = []
    for name, of_policy in by_policy.items():
        is_baseline = of_policy[0].baseline
        lead = paired_gain(own, of_policy) if is_baseline else Interval()
        table.append(Standing(name, is_baseline, summarize(of_policy), lead))
    return table


def batched(policy: Policy) -> BatchPolicy:
    """A policy of one observation, as `compare` takes it."""
    return OneAtATime(policy)


def scenarios_for(seeds: Iterable[int], environment: str) -> Sequence[tuple[str, int]]:
    """The task and the seed of each scenario. The seeds take the environment's tasks in turn."""
    if not isinstance(seeds, Iterable):
        raise ValueError(f"seeds must be a range or a list, such as range(100), not {seeds!r:.40}.")
    seeds = list(seeds)
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("seeds must hold one or more seeds, each once.")
    return list(zip(cycle(require_environment(environment).tasks), seeds))
