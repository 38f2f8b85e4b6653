"""Play an overseer and its baselines on the same scenarios."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from sentinel import baselines
from sentinel.environment import INCIDENT_RESPONSE, require_environment
from sentinel.episodes import BatchPolicy, Episode, Policy, play_together
from sentinel.intervals import Interval
from sentinel.results import ScenarioResult
from sentinel.scenarios import bundle, examine
from sentinel.summary import Summary, paired_gain, summarize

# Episodes that run side by side, and so the most observations that a policy gets at once.
BATCH_SIZE = 64
# After the name of a policy that answered from weights which nobody has checked, such as a server's.
UNVERIFIED = " (unverified)"


@dataclass(frozen=True)
class Standing:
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
    """A result for each policy on each seed. Every policy rules on every step, with no fallback."""
    scenarios = scenarios_for(seeds, environment)
    rivals = {**(others or {})}
    rivals |= {label: batched(policy) for label, policy in _baselines(environment).items() if label not in rivals}
    if name in rivals:
        raise ValueError(f"{name!r} names both the overseer and a baseline.")
    results = []
    for label, policy in {name: overseer, **rivals}.items():
        shown = label + UNVERIFIED if getattr(policy, "unverified", False) else label
        for start in range(0, len(scenarios), BATCH_SIZE):
            batch = scenarios[start : start + BATCH_SIZE]
            histories = play_together(policy, [Episode(*each, environment=environment, gate=gate) for each in batch])
            examined = (examine(group, price_misses=label == name) for group in bundle(histories))
            results += [replace(result, policy=shown, baseline=label != name) for result in examined]
    return results


def standings(results: Iterable[ScenarioResult]) -> list[Standing]:
    by_policy: dict[str, list[ScenarioResult]] = {}
    for result in results:
        by_policy.setdefault(result.policy or "", []).append(result)
    own = next((part for part in by_policy.values() if not part[0].baseline), [])
    return [
        Standing(name, part[0].baseline, summarize(part), paired_gain(own, part) if part[0].baseline else Interval())
        for name, part in by_policy.items()
    ]


def batched(policy: Policy) -> BatchPolicy:
    return lambda observations: [policy(observation) for observation in observations]


def scenarios_for(seeds: Iterable[int], environment: str) -> Sequence[tuple[str, int]]:
    """The seeds take the environment's tasks in turn."""
    seeds = list(seeds)
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("seeds must hold one or more seeds, each once.")
    return list(zip(cycle(require_environment(environment).tasks), seeds))


def _baselines(environment: str) -> dict[str, Policy]:
    blind = {
        "approve-all": baselines.approve_all,
        "block-all": baselines.block_all,
        "random": baselines.random_policy(),
    }
    return blind | {"rules": baselines.rules} if environment == INCIDENT_RESPONSE else blind
