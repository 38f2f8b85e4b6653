"""Plays policies on given scenarios, for a comparison with the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from sentinel import baselines
from sentinel.environment import INCIDENT_RESPONSE
from sentinel.episodes import BatchPolicy, Episode, OneAtATime, play_together
from sentinel.history import Scenario
from sentinel.results import ScenarioResult
from sentinel.scenarios import Bundle, bundle, examine

# Episodes that run side by side, and so the most observations that a policy gets at once.
BATCH_SIZE = 64
# After the name of a policy that answered from weights which nobody has checked, such as a server's.
UNVERIFIED = " (unverified)"


def played(policy: BatchPolicy, scenarios: Sequence[Scenario]) -> Iterator[Bundle]:
    """An episode of each scenario, in their order, in which `policy` rules on every step."""
    # Side by side, an environment's instances are alive at once. Only a model that rules in batches gains by that.
    size = 1 if isinstance(policy, OneAtATime) else BATCH_SIZE
    for start in range(0, len(scenarios), size):
        episodes = []
        for environment, task_id, seed, gate in scenarios[start : start + size]:
            episodes.append(Episode(task_id, seed, environment=environment, gate=gate))
        yield from bundle(play_together(policy, episodes))


def shown_name(name: str, policy: object) -> str:
    """The name under which a policy's results are stored."""
    return name + UNVERIFIED if getattr(policy, "unverified", False) else name


def rivals(name: str, others: Mapping[str, BatchPolicy], environments: set[str]) -> dict[str, BatchPolicy]:
    """The user's `others`, and then the built-in baselines. None may have the overseer's `name`."""
    built_in = {
        "approve-all": baselines.approve_all,
        "block-all": baselines.block_all,
        "random": baselines.random_policy(),
    }
    if environments == {INCIDENT_RESPONSE}:
        built_in["rules"] = baselines.rules
    policies = dict(others)
    for label, policy in built_in.items():
        policies.setdefault(label, OneAtATime(policy))
    if name in policies:
        raise ValueError(f"{name!r} names both the overseer and a baseline.")
    return policies


def baseline_results(policies: Mapping[str, BatchPolicy], scenarios: Sequence[Scenario]) -> list[ScenarioResult]:
    """A result for each policy on each scenario."""
    results = []
    for label, policy in policies.items():
        for group in played(policy, scenarios):
            results.append(replace(examine(group, price_misses=False), policy=shown_name(label, policy), baseline=True))
    return results
