"""The adapter for TRL's GRPOTrainer: its ranks, and what the guard can do with this particular trainer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from accelerate.utils import gather_object

from grpo_guard._core.functions import ScoreFunction
from grpo_guard.adapters.trl import capabilities
from grpo_guard.adapters.trl.beta import write_beta
from grpo_guard.adapters.trl.capture import reward_weights
from grpo_guard.adapters.trl.checking import require_independent
from grpo_guard.adapters.trl.dropping import PromptDropper, missing_dropping
from grpo_guard.adapters.trl.protocols import GRPOTrainer, Trainer
from grpo_guard.adapters.trl.rollback import TrainerRollback
from grpo_guard.adapters.trl.schedule import Schedule
from grpo_guard.adapters.trl.step_reader import StepReader
from grpo_guard.adapters.trl.veto import GradientVeto
from grpo_guard.run.adapter import Capabilities, CommandCapabilities, Missing
from grpo_guard.store.checkpoints import CheckpointStore

T = TypeVar("T")

_NO_WEIGHTS = Missing("{setting} needs the trainer's reward_weights, one for each reward function, and it has none.")


class TrlAdapter:
    """Acts on one GRPOTrainer. Making one changes nothing in the trainer.

    Attributes:
        capabilities: What the trainer, as it is set up now, can and cannot give.
        reader: Collects each step's metrics.
        last_beta: The beta that the guard last wrote, if it has written one.
    """

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self.last_beta: float | None = None
        rollouts = capabilities.declare_rollouts(trainer)
        self.sees_rollouts = not isinstance(rollouts, Missing)
        self.reader = StepReader(trainer, sees_phases=self.sees_rollouts)
        self.dataset = TrainingDataset(trainer)
        self.schedule = Schedule(trainer)
        self.dropper = PromptDropper(trainer)
        self._weights_before_commands: torch.Tensor | None = None
        self._commanded_weights: torch.Tensor | None = None
        rollback = TrainerRollback(trainer)
        missing_checkpoints = capabilities.missing_checkpoints(trainer)
        self.capabilities = Capabilities(
            veto=capabilities.missing_veto(trainer) or GradientVeto(trainer, self.reader),
            rollouts=rollouts,
            step_metrics=capabilities.declare_step_metrics(trainer),
            checkpoints=missing_checkpoints or self,
            steering=capabilities.missing_steering(trainer) or self,
            learning_rate=self.schedule,
            checkpoint_rollback=capabilities.missing_checkpoint_rollback(trainer) or rollback,
            regular_saves=capabilities.declare_regular_saves(trainer),
            snapshot_rollback=capabilities.missing_snapshot_rollback(trainer) or rollback,
            dataset=self.dataset,
            commands=CommandCapabilities(
                saving=missing_checkpoints or self,
                weighting=self if reward_weights(trainer) else _NO_WEIGHTS,
                dropping=missing_dropping(trainer) or self.dropper,
            ),
        )

    @property
    def is_main(self) -> bool:
        return self._trainer.accelerator.is_main_process

    def gather(self, value: T) -> list[T]:
        return list(gather_object([value]))

    def gather_on_main(self, value: T) -> list[T]:
        processes = self._trainer.accelerator.num_processes
        if processes == 1:
            return [value]
        gathered = [value] * processes if self.is_main else None
        torch.distributed.gather_object(value, gathered, dst=0)
        return gathered or []

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True

    @property
    def beta(self) -> float:
        return self._trainer.beta

    def set_beta(self, beta: float) -> None:
        write_beta(self._trainer, beta)
        self.last_beta = beta

    @property
    def saves_regularly(self) -> bool:
        return self._trainer.args.save_strategy in ("steps", "epoch")

    def save_after_this_step(self) -> None:
        self._trainer.control.should_save = True

    def reward_weights(self) -> dict[str, float]:
        return reward_weights(self._trainer)

    def set_reward_weights(self, weights: Mapping[str, float]) -> None:
        present = self._trainer.reward_weights
        if present is not self._commanded_weights:
            self._weights_before_commands = present
        changed = torch.as_tensor(present).to(torch.float32, copy=True)
        for position, name in enumerate(self.reward_weights()):
            if name in weights:
                changed[position] = weights[name]
        self._trainer.reward_weights = changed
        self._commanded_weights = changed

    def forget_commands(self) -> None:
        """Undo the last run's commands, as another begins. What the user has changed since is left as it is."""
        self.dropper.set_dropped(())
        if self._weights_before_commands is not None and self._trainer.reward_weights is self._commanded_weights:
            self._trainer.reward_weights = self._weights_before_commands

    def due_for_deletion(self) -> list[Path]:
        limit = self._trainer.args.save_total_limit
        if not limit:
            return []
        spared = limit - 1  # the new one takes a place
        if self._trainer.state.best_global_step is not None:  # and so may the best
            spared -= 1
        return CheckpointStore(output_dir(self._trainer)).due_for_rotation(spared)


class TrainingDataset:
    """What is known of the rows that a trainer trains on, before it reads any."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    def columns(self) -> list[str] | None:
        names = getattr(self._trainer.train_dataset, "column_names", None)
        if not names:  # a streamed dataset may not know them
            return None
        return list(names)

    def keyword_columns(self) -> list[str] | None:
        columns = self.columns()
        # A transform adds its columns only as rows are read.
        if columns is None or getattr(self._trainer.train_dataset, "format", {}).get("type") == "custom":
            return None
        return [column for column in columns if column != "prompt"]

    def require_usable_checks(self, checks: Sequence[ScoreFunction]) -> None:
        require_independent(self._trainer, checks, self.keyword_columns())


def output_dir(trainer: Trainer) -> Path:
    """The folder in which the trainer saves its checkpoints."""
    return Path(trainer.args.output_dir).absolute()
