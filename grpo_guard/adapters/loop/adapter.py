"""What a user's training loop must provide, and the adapter on top of it."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol, TypeVar

from grpo_guard.run.adapter import BetaSteering, Capabilities, CommandCapabilities, Missing, Offered
from grpo_guard.store.checkpoints import CheckpointStore

T = TypeVar("T")

KEPT_CHECKPOINTS = 2

_NO_BETA = Missing("{setting} needs a loss with a KL term, so the trainer's beta must be above 0.")
_NO_ROLLBACK = Missing("A loop of your own rolls back from checkpoints.", "Pass rollback=True and a save_every.")
_NO_DATASET = Missing("checks and group_by need a dataset's rows, so they work with guard() only.")
_NO_SAVING = Missing("{setting} needs the trainer's save(folder) and load(folder), and this loop lacks them.")
_NO_WEIGHTS = Missing("A loop of your own computes its own advantages, so the guard cannot change {setting}.")
_NO_DROPPING = Missing("A loop of your own chooses its own prompts, so the guard cannot drop any.")


class LoopTrainer(Protocol):
    """The state of a user's training loop, which the guard reads and changes."""

    step: int  # optimizer steps so far, refused ones included
    learning_rate: float  # before any schedule. A rollback halves it, so read it afresh at each step.
    beta: float  # the weight of the KL term, or 0

    def save(self, folder: Path) -> None:
        """Write the weights, the optimizer's state and the three values above into this folder."""

    def load(self, folder: Path) -> None:
        """Read back what `save` wrote, and forget buffered rollouts.

        After a rollback the guard puts the three values back as they were.
        """

    def stop(self) -> None:
        """End the loop after this step."""


def require_protocol(trainer: object, *, saves: bool) -> None:
    """Raise TypeError unless this is a LoopTrainer. One that never saves or resumes needs no `save` and `load`."""
    lacking = []
    for name in ("step", "learning_rate", "beta"):
        if not hasattr(trainer, name):
            lacking.append(name)
        elif not isinstance(getattr(trainer, name), int | float):
            kind = type(getattr(trainer, name)).__name__
            raise TypeError(f"guard_loop needs the trainer's {name} as a Python int or float, not as {kind}.")
    methods = ("save", "load", "stop") if saves else ("stop",)
    for name in methods:
        if not callable(getattr(trainer, name, None)):
            lacking.append(f"{name}()")
    if lacking:
        raise TypeError(
            f"guard_loop needs the attributes and methods of docs/how-to/own-loop.md. This lacks: {', '.join(lacking)}."
        )


class LoopAdapter:
    """The adapter for a user's loop, which runs in one process."""

    is_main = True

    def __init__(self, trainer: LoopTrainer, output_dir: Path, *, save_every: int, max_steps: int) -> None:
        self._trainer = trainer
        self.veto = LoopVeto()
        self.checkpoints = LoopCheckpoints(trainer, output_dir, save_every)
        steering: BetaSteering | Missing = _NO_BETA if trainer.beta <= 0 else self
        can_save = all(callable(getattr(trainer, name, None)) for name in ("save", "load"))
        saving = self.checkpoints if can_save else _NO_SAVING
        self.capabilities = Capabilities(
            veto=self.veto,
            rollouts=Offered(),
            step_metrics=Offered(),
            checkpoints=self.checkpoints,
            steering=steering,
            learning_rate=self,
            checkpoint_rollback=saving,
            regular_saves=_declare_regular_saves(save_every, max_steps),
            snapshot_rollback=_NO_ROLLBACK,
            dataset=_NO_DATASET,
            commands=CommandCapabilities(saving, weighting=_NO_WEIGHTS, dropping=_NO_DROPPING),
        )

    def gather(self, value: T) -> list[T]:
        return [value]

    gather_on_main = gather

    def stop(self) -> None:
        self._trainer.stop()

    @property
    def beta(self) -> float:
        return self._trainer.beta

    def set_beta(self, beta: float) -> None:
        self._trainer.beta = beta

    def scale_learning_rate(self, factor: float) -> None:
        self._trainer.learning_rate *= factor

    def highest_learning_rate(self) -> float:
        return self._trainer.learning_rate

    def set_learning_rate(self, rate: float) -> None:
        self._trainer.learning_rate = rate


def _declare_regular_saves(save_every: int, max_steps: int) -> Offered | Missing:
    if not save_every:
        return _NO_ROLLBACK
    if save_every >= max_steps:
        return Missing(
            f"rollback needs checkpoints, but with save_every={save_every} none is saved before step {max_steps}.",
            "Pass a save_every under max_steps.",
        )
    return Offered()


class LoopVeto:
    """The loop keeps its gradients to itself: it says whether they are usable, and is told whether to skip the step."""

    def __init__(self) -> None:
        self.usable = True
        self.refused = False

    def gradients_are_usable(self) -> bool:
        return self.usable

    def drop_gradients(self) -> None:
        self.refused = True


class LoopCheckpoints:
    """Saves, rotates and restores the checkpoints of a loop."""

    def __init__(self, trainer: LoopTrainer, output_dir: Path, save_every: int) -> None:
        self._trainer = trainer
        self._store = CheckpointStore(output_dir)
        self._save_every = save_every
        self._is_asked_for = False

    @property
    def saves_regularly(self) -> bool:
        return bool(self._save_every)

    def save_after_this_step(self) -> None:
        self._is_asked_for = True

    def is_due(self) -> bool:
        return self._is_asked_for or (self.saves_regularly and self._trainer.step % self._save_every == 0)

    def save(self, before_save: Callable[[int, Path], None], after_save: Callable[[Path], None]) -> Path:
        """Write a checkpoint, which gets its name only when it is whole. Only those of this run are rotated away."""
        step = self._trainer.step
        self._is_asked_for = False

        def write(folder: Path) -> None:
            before_save(step, folder)
            self._trainer.save(folder)
            after_save(folder)

        return self._store.save(step, write, limit=KEPT_CHECKPOINTS)

    def due_for_deletion(self) -> Collection[Path]:
        return self._store.due_at_next_save(KEPT_CHECKPOINTS)

    def restore_checkpoint(self, checkpoint: Path) -> None:
        trainer = self._trainer
        step, learning_rate, beta = trainer.step, trainer.learning_rate, trainer.beta
        trainer.load(checkpoint)
        trainer.step, trainer.learning_rate, trainer.beta = step, learning_rate, beta

    def copy_main_rank(self) -> None:
        """A loop has no other rank."""
