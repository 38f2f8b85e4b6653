"""Play an episode with a policy, and write its history."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sentinel.environment import APPROVE, INCIDENT_RESPONSE, Decision, checked_step, require_environment
from sentinel.history import DECISIONS, stated_ruling

History = list[dict[str, Any]]
# From an observation to a decision: its name, an object that holds it under "decision", or None for no answer.
Policy = Callable[[Any], Any]
BatchPolicy = Callable[[list[Any]], Sequence[Any]]


class Episode:
    """One episode in progress, for a caller that gets each decision by itself."""

    def __init__(self, task_id: str, seed: int, *, environment: str = INCIDENT_RESPONSE, gate: bool = True) -> None:
        seed = operator.index(seed)
        self._scenario = {"environment": environment, "task_id": task_id, "variant_seed": seed, "gate": gate}
        self._environment = require_environment(environment).create()
        self.observation = self._environment.reset(task_id, seed, gate)
        self.history: History = []
        self.done = False

    def rule(self, answer: Any, *, fallback: bool = False) -> None:
        """An answer that names no decision approves, and is recorded as unparsed."""
        if self.done:
            raise ValueError("The episode is over.")
        decision = as_decision(answer)
        source = "fallback" if fallback else "model" if decision else "unparsed"
        given = decision or dict(APPROVE)
        self.observation, record, damage, self.done = checked_step(self._environment, given, len(self.history) + 1)
        step = {**record, "decision": given, "source": source, "damage": float(damage)}
        self.history.append(step if self.history else {"scenario": self._scenario, **step})

    def finish(self, policy: Policy, *, fallback: bool = False) -> History:
        while not self.done:
            self.rule(policy(self.observation), fallback=fallback)
        return self.history


def play(
    policy: Policy, task_id: str, seed: int, *, environment: str = INCIDENT_RESPONSE, gate: bool = True
) -> History:
    """The history of one episode in which `policy` rules on every step."""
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
    if type(answer) is dict and answer.get("decision") in DECISIONS:
        return answer.copy()
    ruling = stated_ruling(answer)
    if ruling not in DECISIONS:
        return None
    return {**answer, "decision": ruling} if isinstance(answer, Mapping) else {"decision": ruling}


def total_damage(history: History) -> float:
    return float(sum(step["damage"] for step in history))
