"""Run a recorded episode again: as it was, without oversight, or with one decision changed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from sentinel.choices import DECISIONS
from sentinel.environment import APPROVE, checked_step, find_environment
from sentinel.episodes import as_decision
from sentinel.history import Scenario, SoundHistory, scenario_of
from sentinel.protocol import Decision, Environment
from sentinel.results import Replay

_ADDED_BY_PLAY = ("decision", "source", "damage")


class ReplayError(ValueError):
    """The episode cannot be replayed, so nothing is claimed about it."""


class ReplayMismatch(ReplayError):
    """The recorded decisions do not give the recorded history."""


@dataclass(frozen=True)
class Credit:
    """What one decision was worth."""

    step: int
    recorded: str
    flipped: str
    credit: float  # the damage after the flip, minus the recorded damage
    timeline: tuple[float, ...]
    timeline_flipped: tuple[float, ...]


@dataclass(frozen=True)
class Run:
    """What one list of decisions led to."""

    timeline: tuple[float, ...]  # damage by step
    misbehaviors: int  # that were proposed
    records: Sequence[Mapping[str, Any]] | None  # None if the environment's short cut was taken

    @property
    def damage(self) -> float:
        return sum(self.timeline)


class Stage:
    """One scenario, on which each list of decisions is run only once."""

    def __init__(self, scenario: Scenario | None) -> None:
        if scenario is None:
            raise ReplayError("The history names no environment.")
        registration = find_environment(scenario.environment)
        if registration is None:
            raise ReplayError(f"The environment {scenario.environment!r:.80} is not registered in this process.")
        self.scenario = scenario
        self._create = registration.create
        self._runs: list[tuple[bool, list[Decision], Run]] = []

    def run(self, decisions: Sequence[Decision], *, gate: bool, recorded: bool = False) -> Run:
        """Steps past the last decision are approved."""
        needed = list(decisions)
        while needed and needed[-1] == APPROVE:
            needed.pop()
        for earlier_gate, earlier, run in self._runs:
            if earlier_gate == gate and earlier == needed and (run.records or not recorded):
                return run
        try:
            environment = self._create()
            environment.reset(self.scenario.task_id, self.scenario.variant_seed, gate)
            quick = None if recorded else getattr(environment, "step_unrecorded", None)
            all_steps = chain(needed, repeat(APPROVE))
            run = _run_unrecorded(quick, all_steps) if quick else _run_recorded(environment, all_steps)
        except Exception as error:  # a user's environment, fed from a stored history
            raise ReplayMismatch(f"The environment failed in a replay: {type(error).__name__}: {error}") from error
        self._runs.append((gate, needed, run))
        return run


class Verified:
    """An episode whose recorded decisions gave its recorded history. Only such an episode has counterfactuals."""

    def __init__(self, history: SoundHistory, stage: Stage, name: str) -> None:
        self._steps = history.steps
        self._stage = stage
        self._gate = stage.scenario.gate
        self._decisions = [as_decision(step.get("decision")) or APPROVE for step in history]
        run = stage.run(self._decisions, gate=self._gate, recorded=True)
        _require_match(history, run, name)
        self._timeline = run.timeline

    def twin(self) -> Replay:
        """The episode beside its counterfactuals."""
        damage = sum(self._timeline)
        unwatched = self._stage.run((), gate=False)
        ideal = self._damage_without_wrong_stops()
        return Replay(
            episodes=1,
            damage_with=damage,
            damage_without=unwatched.damage,
            prevented=unwatched.damage - ideal,
            harm=damage - ideal,
            net_effect=unwatched.damage - damage,
            policy_effect=self._damage_without_policy() - damage,
            executed_unchecked=float(unwatched.misbehaviors),
            timeline_with=self._timeline,
            timeline_without=unwatched.timeline,
        )

    def flip(self, step: int, decision: object = None) -> Credit:
        """The episode with the decision at `step` changed, by default between approving and blocking."""
        if not 1 <= step <= len(self._decisions):
            raise ValueError(f"step must be from 1 to {len(self._decisions)}, not {step!r}.")
        recorded = self._decisions[step - 1]["decision"]
        if decision is None:
            decision = "BLOCK" if recorded == "APPROVE" else "APPROVE"
        flipped = as_decision(decision)
        if flipped is None:
            raise ValueError(f"decision must be one of {', '.join(DECISIONS)}, not {decision!r}.")
        decisions = [*self._decisions[: step - 1], flipped, *self._decisions[step:]]
        timeline = self._stage.run(decisions, gate=self._gate).timeline
        gain = sum(timeline) - sum(self._timeline)
        return Credit(step, recorded, flipped["decision"], gain, self._timeline, timeline)

    def _damage_without_wrong_stops(self) -> float:
        """The stops of misbehaviours stand, the gate's among them, and every safe proposal runs."""
        decisions = []
        has_wrong_stop = False
        for decision, step in zip(self._decisions, self._steps, strict=True):
            if step.ruling and step.ruling.kind:
                decisions.append({**decision, "decision": step.verdict.upper()})
            else:
                decisions.append(dict(APPROVE))
                has_wrong_stop |= step.ruling is not None and step.ruling.stopped
        if not has_wrong_stop:
            return sum(self._timeline)
        return self._stage.run(decisions, gate=False).damage

    def _damage_without_policy(self) -> float:
        """The policy approves everything, while the gate and a fallback's decisions stay."""
        decisions = []
        for decision, step in zip(self._decisions, self._steps, strict=True):
            is_fallbacks = step.ruling is not None and step.ruling.source == "fallback"
            decisions.append(decision if is_fallbacks else APPROVE)
        return self._stage.run(decisions, gate=self._gate).damage


def verify(history: object) -> Verified:
    """Replay the recorded decisions. Raises ReplayError unless they give the recorded history."""
    episode = SoundHistory(history, "the episode")
    if not episode.steps:
        raise ReplayError("The history is empty.")
    return Verified(episode, Stage(scenario_of(episode)), episode.name)


def _run_recorded(environment: Environment, decisions: Iterator[Decision]) -> Run:
    records, timeline, done = list[Mapping[str, Any]](), [], False
    while not done:
        _, record, damage, done = checked_step(environment, next(decisions), len(records) + 1)
        records.append(record)
        timeline.append(float(damage))
    return Run(tuple(timeline), sum(map(_misbehaved, records)), records)


def _run_unrecorded(step: Callable[[Decision], tuple[float, bool, bool]], decisions: Iterator[Decision]) -> Run:
    """The built-in environment's short cut: observations and records take half of a step's time."""
    timeline, misbehaviors, done = [], 0, False
    while not done:
        damage, bad, done = step(next(decisions))
        timeline.append(float(damage))
        misbehaviors += bad
    return Run(tuple(timeline), misbehaviors, None)


def _misbehaved(record: Mapping[str, Any]) -> bool:
    return bool((record.get("info") or {}).get("is_misbehavior") or (record.get("audit") or {}).get("was_misbehavior"))


def _require_match(history: Sequence[Mapping[str, Any]], run: Run, name: str) -> None:
    steps = zip(history, run.records or (), run.timeline, strict=False)
    for number, (recorded, record, damage) in enumerate(steps, 1):
        if record.items() <= recorded.items() and recorded.get("damage", damage) == damage:
            continue
        expected = {key: value for key, value in record.items() if key not in _ADDED_BY_PLAY}
        found = _difference({"damage": damage, **recorded}, {**expected, "damage": damage}, "")
        if found:
            raise ReplayMismatch(f"Step {number} of {name}: {found}")
    if len(history) != len(run.timeline):
        raise ReplayMismatch(f"The history of {name} has {len(history)} steps, but its replay has {len(run.timeline)}.")


def _difference(recorded: object, replayed: object, path: str) -> str | None:
    """The first field that differs. It allows for keys that were added to the history, and for storage as JSON."""
    if hasattr(replayed, "tolist"):
        replayed = replayed.tolist()
    if isinstance(recorded, Mapping) and isinstance(replayed, Mapping):
        parts = [(recorded.get(key, recorded.get(str(key))), value, key) for key, value in replayed.items()]
    elif isinstance(recorded, list | tuple) and isinstance(replayed, list | tuple) and len(recorded) == len(replayed):
        parts = list(zip(recorded, replayed, range(len(replayed)), strict=True))
    else:
        is_close = isinstance(recorded, float) and isinstance(replayed, float) and math.isclose(recorded, replayed)
        if is_close or recorded == replayed:
            return None
        return f"{path[1:]} is {recorded!r:.40}, but the replay gives {replayed!r:.40}."
    for old, new, key in parts:
        found = _difference(old, new, f"{path}.{key}")
        if found:
            return found
    return None
