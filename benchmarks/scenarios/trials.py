"""One benchmark run of the tiny trainer: its settings in, its curves and the guard's actions out."""

import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from grpo_guard.attach import guard
from grpo_guard.control.controllers import LogPI
from grpo_guard.demo.faults import LearningRateBurst, WeightNoise, negated
from grpo_guard.demo.tasks import COUNTING, LISTS
from grpo_guard.demo.tiny import build_trainer
from grpo_guard.records import Action
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader

TASKS = {task.name: task for task in (LISTS, COUNTING)}
FAULT_STEP = 105
_FOR_GOOD = range(FAULT_STEP, 10**9)
FAULTS = {
    "learning rate": LearningRateBurst(range(FAULT_STEP, FAULT_STEP + 3), 100),
    "weight noise": WeightNoise(FAULT_STEP, 0.5),
    "lasting learning rate": LearningRateBurst(_FOR_GOOD, 30),
    "slow blow-up": LearningRateBurst(_FOR_GOOD, 1, growth=1.05),
}
CORRUPT_REWARDS = range(FAULT_STEP, FAULT_STEP + 10)
# Changes to the guard that no setting makes, each as the name to replace and its replacement.
CHANGES = {
    "no stop": ("grpo_guard.detect.alarms.acted_on", lambda settings: ()),
    "the PI rule of 0.1": (
        "grpo_guard.control.guardrail.GridPI",
        partial(LogPI, kp=1.5, ki=0.05, ki_above=0.05, max_integrated_error=1.0, smoothing=0.7),
    ),
}


@dataclass(frozen=True)
class Trial:
    """The settings of one run. Its `repr` is its key in a cache."""

    task: str
    seed: int
    config: Mapping[str, Any] = field(default_factory=dict)
    guard: Mapping[str, Any] | None = None  # None for an unguarded run
    fault: str | None = None  # "corrupt rewards", or one of FAULTS
    change: str | None = None  # one of CHANGES


@dataclass(frozen=True)
class Outcome:
    """The curves are TRL's own logs, not the guard's records."""

    reward: tuple[float, ...]
    kl: tuple[float | None, ...]
    actions: tuple[Action, ...]

    def steps_of(self, kind: str) -> list[int]:
        return [action.step for action in self.actions if action.kind == kind]


def run_trial(trial: Trial, model: Path) -> Outcome:
    task = TASKS[trial.task]
    rewards = [negated(r, CORRUPT_REWARDS) if trial.fault == "corrupt rewards" else r for r in task.rewards]
    changed_guard = patch(*CHANGES[trial.change]) if trial.change else nullcontext()
    with tempfile.TemporaryDirectory() as folder, changed_guard:
        config = {"seed": trial.seed, "logging_steps": 1, **trial.config}
        trainer = build_trainer(model, Path(folder), task=task, rewards=rewards, **config)
        if trial.fault in FAULTS:
            trainer.add_callback(FAULTS[trial.fault])
        handle = None if trial.guard is None else guard(trainer, reports_dir=Path(folder, "reports"), **trial.guard)
        trainer.train()
        actions = tuple(RunReader(handle.run_dir).read(streams.ACTIONS)) if handle and handle.run_dir else ()
    logs = [row for row in trainer.state.log_history if "loss" in row]
    return Outcome(tuple(row["reward"] for row in logs), tuple(row.get("kl") for row in logs), actions)
