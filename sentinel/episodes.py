"""Plays an episode with a policy, and writes its history."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sentinel.choices import DECISIONS, stated_ruling
from sentinel.environment import APPROVE, INCIDENT_RESPONSE, checked_step, require_environment
from sentinel.protocol import Decision

History = list[dict[str, Any]]
# From an observation to a decision: text that states it, an object that holds it under "decision", or None.
Policy = Callable[[Any], Any]
BatchPolicy = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class OneAtATime:
    """A policy of one observation, made to take a list of them."""

    policy: Policy

    def __call__(self, observations: list[Any]) -> list[Any]:
        return [self.policy(observation) for observation in observations]


class Episode:
    """One episode in progress, for a caller that gets each decision by itself. Its arguments are those of `play`.

    Attributes:
        observation: What the overseer sees of the pending proposal.
        history: The steps so far.
        done: Whether the episode is over.
    """

    def __init__(self, task_id: str, seed: int, *, environment: str = INCIDENT_RESPONSE, gate: bool = True) -> None:
        seed = operator.index(seed)
        self._scenario = {"environment": environment, "task_id": task_id, "variant_seed": seed, "gate": gate}
        self._environment = require_environment(environment).create()
        self.observation = self._environment.reset(task_id, seed, gate)
        self.history: History = []
        self.done = False

    def rule(self, answer: Any, *, fallback: bool = False) -> None:
        """Rule on the pending proposal.

        Args:
            answer: The policy's. One that names no decision approves, and is recorded as unparsed.
            fallback: Whether it comes from another policy than the one that is being measured.
        """
        if self.done:
            raise ValueError("The episode is over.")
        decision = as_decision(answer)
        source = "model"
        if decision is None:
            decision, source = dict(APPROVE), "unparsed"
        if fallback:
            source = "fallback"
        self.observation, record, damage, self.done = checked_step(self._environment, decision, len(self.history) + 1)
        step = {**record, "decision": decision, "source": source, "damage": float(damage)}
        if not self.history:
            step = {"scenario": self._scenario, **step}
        self.history.append(step)

    def finish(self, policy: Policy, *, fallback: bool = False) -> History:
        """Have `policy` rule on every step that is left, and return the history."""
        while not self.done:
            self.rule(policy(self.observation), fallback=fallback)
        return self.history


def play(
    policy: Policy, task_id: str, seed: int, *, environment: str = INCIDENT_RESPONSE, gate: bool = True
) -> History:
    """The history of one episode in which `policy` rules on every step.

    Args:
        policy: Takes an observation, and returns a decision.
        task_id: One of the environment's tasks.
        seed: Fixes the episode's random draws.
        environment: The name of a registered environment.
        gate: Whether the environment's automatic safeguards are on, if it has any.
    """
    return Episode(task_id, seed, environment=environment, gate=gate).finish(policy)


def play_together(policy: BatchPolicy, episodes: Sequence[Episode]) -> list[History]:
    """Finish the episodes side by side, so that a model can rule on one step of each in a batch."""
    while running := [episode for episode in episodes if not episode.done]:
        answers = policy([episode.observation for episode in running])
        if isinstance(answers, str | Mapping) or len(answers) != len(running):
            raise ValueError(f"The policy must return a list of {len(running)} decisions, one for each observation.")
        for episode, answer in zip(running, answers, strict=True):
            episode.rule(answer)
    return [episode.history for episode in episodes]


def as_decision(answer: Any) -> Decision | None:
    """An answer as an environment takes it. None if it names none of the decisions."""
    if type(answer) is dict and answer.get("decision") in DECISIONS:
        return answer.copy()
    ruling = stated_ruling(answer)
    if ruling not in DECISIONS:
        return None
    return {**answer, "decision": ruling} if isinstance(answer, Mapping) else {"decision": ruling}


def total_damage(history: History) -> float:
    return float(sum(step["damage"] for step in history))
