"""Reads the checkpoint state of format 1, in which the policy held the recent steps and the vetoes."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo_guard.control.guardrail import SavedGuardrail, Steering
from grpo_guard.control.policy import PolicyState
from grpo_guard.detect.curves.stages import RESTORED_AS_LOW
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.detect.runner import RunnerState
from grpo_guard.detect.task import RewardFunction, Stage
from grpo_guard.detect.vetoes import Vetoes
from grpo_guard.records import StepMetrics
from grpo_guard.stats.columns import Columns
from grpo_guard.store.files import parse


@dataclass(frozen=True)
class _Trail:
    rows: list[StepMetrics] = field(default_factory=list)
    scored: list[StepMetrics] = field(default_factory=list)  # the newest rows that have a reward


@dataclass(frozen=True)
class _Guardrail:
    settings: Steering
    controller: dict[str, float | None]


@dataclass(frozen=True)
class _Memory:
    trail: _Trail
    guardrail: _Guardrail | None


@dataclass(frozen=True)
class _Fall:
    before: float
    after: float


@dataclass(frozen=True)
class _Shift:
    fall: _Fall
    since: int


@dataclass(frozen=True)
class _Policy:
    memory: _Memory
    checkpoints: dict[int, _Memory]
    vetoes: Vetoes
    rollback_steps: tuple[int, ...]
    noted_beta: float
    shift: _Shift | None
    dry_run: bool


@dataclass(frozen=True)
class _State:
    policy: _Policy
    detection: dict[str, Any]


def state_from_format_1(row: dict[str, Any], source: Path) -> dict[str, Any]:
    """A checkpoint's state with the fields of the current format."""
    old = parse(_State, row, source)
    policy = old.policy
    policy_state = PolicyState(
        guardrail=_saved_guardrail(policy.memory),
        checkpoints={step: _saved_guardrail(memory) for step, memory in policy.checkpoints.items()},
        rollbacks=len(policy.rollback_steps),
        noted_beta=policy.noted_beta,
        dry_run=policy.dry_run,
    )
    rollouts = {
        "HackDetector": old.detection.get("hacks", {}),
        "BrokenRewards": old.detection.get("broken_rewards", {}),
    }
    judge = old.detection | {
        "curves": _runner_state(parse(RunnerState, old.detection.get("engine", {}), source), policy),
        "rollouts": rollouts,
        "last_rollback": 0 if policy.dry_run else max(policy.rollback_steps, default=0),
    }
    unchanged = {name: value for name, value in row.items() if name not in ("format_version", "non_finite")}
    return unchanged | {"policy": policy_state, "judge": judge}


def callback_state_from_format_1(row: dict[str, Any], source: str) -> dict[str, Any]:
    """What GRPOStabilityCallback keeps in the trainer's own state, with the fields of the current format."""
    memory = parse(_Memory, row, source)
    by_step = {row.step: row for row in (*memory.trail.scored, *memory.trail.rows)}
    curves = RunCurves()
    if by_step:
        curves.extend(Columns.of([by_step[step] for step in sorted(by_step)]))
    return {"guardrail": _saved_guardrail(memory), "curves": curves}


def _saved_guardrail(memory: _Memory) -> SavedGuardrail | None:
    if memory.guardrail is None:
        return None
    last_step = memory.trail.rows[-1].step if memory.trail.rows else None
    return SavedGuardrail(memory.guardrail.settings, memory.guardrail.controller, last_step)


def _runner_state(state: RunnerState, policy: _Policy) -> RunnerState:
    """The detectors' state, with what the policy used to hold."""
    curves, trail = state.history, policy.memory.trail
    state.recent = state.recent or list(trail.rows)
    curves.vetoes = policy.vetoes
    for name, scores in curves.functions.items():
        curves.task.functions[name] = RewardFunction(scores.head[0], moves_advantages=scores.low < scores.high)
    if "reward" in curves.tracks:
        curves.tracks["earned"] = deepcopy(curves.tracks["reward"])
    if policy.shift is not None:
        fall = policy.shift.fall
        stage = Stage(policy.shift.since, fall.before, fall.after, reason=RESTORED_AS_LOW, may_be_a_dip=True)
        rows = [row for row in trail.scored if stage.since <= row.step <= curves.step]
        stage.rewards.record([row.step for row in rows], [row.reward for row in rows])
        curves.task.stage = stage
    return state
